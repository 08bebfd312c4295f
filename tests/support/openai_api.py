"""The `openai` package, pointed at a server under test."""

import openai
import pytest


def connect(server, api_key="none"):
    """It tries nothing twice."""
    return openai.OpenAI(
        base_url=f"http://{server.http}/v1",
        api_key=api_key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def refusal(kind, call, **arguments):
    """The error object of a call that must raise `kind`."""
    with pytest.raises(kind) as caught:
        call(**arguments)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert caught.value.request_id
    return caught.value.body
