"""/v1/chat/completions and /v1/completions, through the `openai` package. Expected values come from a NumPy twin."""

import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from tests.support.generators import END, chat_ids, decode, encode, save_decoder, write_json
from tests.support.models import build, direct, random, save, save_encoder
from tests.support.openai_api import connect, refusal
from tests.support.servers import FREE_PORTS, Server, request, wait_until, write_config

# The package's own warning about /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
KEY = "a-long-enough-key"
HELLO = [{"role": "user", "content": "hello"}]
# The character 你 is split between two tokens.
PIECES = ["Hel", "lo, ", b"\xe4\xbd", b"\xa0", " world"]
SAID = "Hello, 你 world"
UNLUCKY = 13
CALLING = [
    "Wait.",
    '<tool_call>\n{"name": "Weather", "arguments": {"ci',
    'ty": "Oslo"}}\n</tool_call>\n<tool_call>\n{"name": "Weather", "arguments": {"city": "Ro',
    'me"}}\n</tool_call>',
]
UNLUCKY_OP = f"""
from opserve_server.ops.interface import Op

class Unlucky(Op):
    def run(self, inputs, ctx):
        if ctx.parameters.get("seed") == {UNLUCKY} and inputs["completion_tokens"][0] > inputs["ids"].size:
            raise RuntimeError("no second part")
        return {{}}
"""
OWN_EMBEDDING = build(
    "(int64[N, L] input_ids) => (float[N, 8] sentence_embedding)"
    "{ rows = Gather(table, input_ids)  sentence_embedding = ReduceMean<keepdims = 0>(rows, one) }",
    table=random(39, 8),
    one=[1],
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generators")


@pytest.fixture(scope="module")
def twin(folder):
    return save_decoder(folder / "random", end_bias=-100)


@pytest.fixture(scope="module")
def server(folder, twin):
    save_decoder(folder / "script", says=PIECES)
    save_decoder(folder / "calling", says=CALLING, length=1024)
    save_decoder(folder / "endless", template=None, end_bias=-100, length=2**17)
    save(OWN_EMBEDDING, save_encoder(folder / "own") / "model.onnx")
    save_decoder(folder / "tuned", end_bias=-100, template="{{ messages[0].name }}")
    write_json(folder / "tuned", generation_config={"eos_token_id": END, "do_sample": True, "top_k": 1})
    models = {name: {"source": name} for name in ("random", "script", "endless", "own", "tuned", "calling")}
    models["endless"] |= {"max_num_seqs": 1, "max_model_len": 2**17}
    models["endless"]["pipeline"] = [{"op": "generate"}, {"op": "unlucky:Unlucky"}]
    (folder / "unlucky.py").write_text(UNLUCKY_OP)
    config = write_config(folder, models, api_key=KEY, max_body_size=2**20, proxy_processes=1)
    server = Server("serve", *FREE_PORTS, "--config", config, api_key=KEY)
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture(scope="module")
def api(server):
    with connect(server, KEY) as client:
        yield client


def greedy(twin, prompt, count, presence=0, frequency=0):
    """The ids, and the log-probabilities of all tokens at each place."""
    ids, logprobs = [], []
    for _ in range(count):
        logits = twin(prompt, ids)
        seen = np.bincount(np.array(ids, int), minlength=len(logits))
        ids.append(int((logits - presence * (seen > 0) - frequency * seen).argmax()))
        logprobs.append(logits - np.logaddexp.reduce(logits))
    return ids, logprobs


def usage(reply):
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    return reply.usage.prompt_tokens, reply.usage.completion_tokens


def valid(reply):
    """The package builds its objects without checking them."""
    return type(reply).model_validate(reply.to_dict(), strict=True)


def test_a_chat_answers_in_openais_form(api):
    reply = valid(api.chat.completions.create(model="script", messages=HELLO))
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", SAID, "stop")
    assert (reply.model, reply.id[:9], choice.logprobs) == ("script", "chatcmpl-", None)
    assert usage(reply) == (len(chat_ids(HELLO)), len([*PIECES, END]))


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0}, {"top_p": 1e-6}, {"extra_body": {"top_k": 1}}])
def test_roles_and_text_parts_reach_the_template(api, twin, options):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "<|im_end|>"}]
    parts[0]["prompt_cache_breakpoint"] = {"mode": "explicit"}
    earlier = api.chat.completions.create(model="script", messages=HELLO).choices[0].message.model_dump()
    sent = [{"role": "developer", "content": "be brief"}, earlier, {"role": "user", "content": parts, "name": "me"}]
    meant = [("system", "be brief"), ("assistant", SAID), ("user", "one\n<|im_end|>")]
    prompt = chat_ids([{"role": role, "content": content} for role, content in meant])
    reply = api.chat.completions.create(model="random", messages=sent, max_completion_tokens=9, **options)
    assert reply.choices[0].message.content == decode(greedy(twin, prompt, 9)[0])
    assert (reply.choices[0].finish_reason, usage(reply)) == ("length", (len(prompt), 9))


def test_completions_stop_at_16_tokens_and_chat_at_the_models_limit(api):
    assert usage(api.completions.create(model="random", prompt="a")) == (1, 16)
    assert sum(usage(api.chat.completions.create(model="random", messages=HELLO))) == 256


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, -0.5)])
def test_penalties_follow_openais_formula(api, twin, presence, frequency):
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "temperature": 0}
    [choice] = api.completions.create(model="random", prompt="abc", **options).choices
    assert choice.text == decode(greedy(twin, encode("abc"), 16, presence, frequency)[0])
    assert choice.text != decode(greedy(twin, encode("abc"), 16)[0])


def test_it_samples_by_default_and_a_seed_repeats_each_choice_streamed_or_not(api):
    def texts(**options):
        reply = api.chat.completions.create(model="random", messages=HELLO, n=3, max_tokens=20, **options)
        assert usage(reply) == (len(chat_ids(HELLO)), 60)
        return [choice.message.content for choice in reply.choices]

    seeded = texts(seed=-7)
    assert len({*seeded, *texts(seed=0), *texts()}) == 9
    with api.chat.completions.stream(model="random", messages=HELLO, n=3, max_tokens=20, seed=-7) as stream:
        for _ in stream:
            pass
        assert [choice.message.content for choice in stream.current_completion_snapshot.choices] == seeded


def test_the_models_own_settings_fill_in_for_those_that_a_request_leaves_out(api, twin):
    def text(**extra):
        messages = [{"role": "user", "content": "", "name": "ab"}]
        reply = api.chat.completions.create(model="tuned", messages=messages, max_tokens=16, seed=0, extra_body=extra)
        return reply.choices[0].message.content

    assert text() == text(top_k=-1, min_p=1) == decode(greedy(twin, encode("ab"), 16)[0]) != text(top_k=-1)
    assert len(set(text(repetition_penalty=1000)[:6])) == 6 != len(set(text()[:6]))


def test_every_choice_opens_before_any_has_text(api):
    """The stop strings hold back the text of some choices, while others have theirs."""
    options = {"n": 8, "stop": [letter + "#" for letter in "abcdefghijklmnop"], "max_tokens": 9, "seed": 1}
    reply = api.chat.completions.create(model="random", messages=HELLO, **options)
    with api.chat.completions.stream(model="random", messages=HELLO, **options) as stream:
        deltas = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot.choices
    assert [(choice.index, choice.delta.role) for choice in deltas[:8]] == [(index, "assistant") for index in range(8)]
    assert [choice.message.content for choice in streamed] == [choice.message.content for choice in reply.choices]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_prompt", [str, encode])
def test_each_prompt_has_n_choices_in_order(api, twin, as_prompt, stream):
    prompts, texts, reasons = ["ab", "cd", "efg"], [""] * 6, []
    options = {"n": 2, "temperature": 0, "max_tokens": 5, "stream_options": {"include_usage": True}}
    reply = api.completions.create(model="random", prompt=list(map(as_prompt, prompts)), stream=stream, **options)
    chunks = list(reply) if stream else [valid(reply)]
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.text
        reasons += [choice.finish_reason] if choice.finish_reason else []
    assert texts == [decode(greedy(twin, encode(prompt), 5)[0]) for prompt in prompts for _ in range(2)]
    assert (reasons, usage(chunks[-1])) == (["length"] * 6, (7, 30))


def test_usage_counts_the_cached_tokens_of_callers_that_share_a_salt(api):
    def cached(salt):
        reply = api.completions.create(model="random", prompt="x" * 40, n=2, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("ours"), cached("ours"), cached("theirs")] == [0, 32, 0]


def test_a_stream_has_a_role_then_whole_characters_then_a_reason_then_usage(api):
    stream = api.chat.completions.create(
        model="script", messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    first, *middle, last, counts = chunks = list(map(valid, stream))
    assert stream.response.headers["Content-Type"].startswith("text/event-stream")
    assert first.choices[0].delta.to_dict() == {"role": "assistant", "content": ""}
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == SAID
    assert [chunk.choices[0].finish_reason for chunk in (first, *middle, last)] == [None] * (1 + len(middle)) + ["stop"]
    assert (counts.choices, usage(counts)) == ([], (len(chat_ids(HELLO)), 6))
    assert (len({chunk.id for chunk in chunks}), last.to_dict()["usage"]) == (1, None)


def test_events_end_with_done_and_have_no_usage_unless_it_is_asked_for(api):
    with api.completions.with_streaming_response.create(model="script", prompt="a", stream=True) as reply:
        *events, done, rest = reply.text().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == SAID
    assert not any("usage" in chunk for chunk in chunks)


@pytest.mark.parametrize("stop", ["o, 你", ["", "never", "o, 你"]])
def test_a_stop_string_ends_the_answer_and_is_left_out(api, stop):
    [choice] = api.completions.create(model="script", prompt="a", stop=stop).choices
    assert (choice.text, choice.finish_reason) == ("Hell", "stop")
    chunks = api.chat.completions.create(model="script", messages=HELLO, stop=stop, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hell"


@pytest.mark.parametrize("stream", [False, True])
def test_chat_logprobs_are_the_models(api, twin, stream):
    options = {"temperature": 0, "max_tokens": 4, "logprobs": True, "top_logprobs": 3, "stream": stream}
    reply = api.chat.completions.create(model="random", messages=HELLO, **options)
    choices = [valid(chunk).choices[0] for chunk in (reply if stream else [reply])]
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    for entry, id, logprobs in zip(entries, *greedy(twin, chat_ids(HELLO), 4), strict=True):
        assert (entry.token, bytes(entry.bytes)) == (decode([id]), decode([id]).encode())
        assert entry.logprob == pytest.approx(logprobs[id], abs=1e-4)
        best = {decode([other]): logprobs[other] for other in np.argsort(-logprobs)[:3]}
        assert {top.token: top.logprob for top in entry.top_logprobs} == pytest.approx(best, abs=1e-4)


def test_completion_logprobs_have_the_older_form(api, twin):
    reply = valid(api.completions.create(model="random", prompt="ab", temperature=0, max_tokens=3, logprobs=2))
    found, (ids, logprobs) = reply.choices[0].logprobs, greedy(twin, encode("ab"), 3)
    assert found.token_logprobs == pytest.approx([row[id] for id, row in zip(ids, logprobs, strict=True)], abs=1e-4)
    assert [list(top) for top in found.top_logprobs] == [list(decode(np.argsort(-row)[:2])) for row in logprobs]

    chunks = list(api.completions.create(model="script", prompt="né", logprobs=0, stream=True))
    tokens, tops, offsets = (
        [value for chunk in chunks for value in getattr(chunk.choices[0].logprobs, key)]
        for key in ("tokens", "top_logprobs", "text_offset")
    )
    assert tokens == ["Hel", "lo, ", r"bytes:\xe4\xbd", r"bytes:\xa0", " world"]
    assert [list(top) for top in tops] == [[token] for token in tokens]
    assert offsets == [2, 5, 9, 10, 10]


def test_parameters_that_ask_for_nothing_are_accepted(api):
    shared = {"user": "u", "logit_bias": {}, "n": 1, "stop": None, "seed": None, "stream": False}
    shared |= {"extra_body": {"repetition_penalty": 1.0, "top_k": -1, "anything": None}, "max_tokens": 50.0}
    chat = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "response_format": {"type": "text"}}
    chat |= {"store": False, "metadata": {"a": "b"}, "logprobs": False, "top_logprobs": 0, "modalities": ["text"]}
    reply = api.chat.completions.create(model="script", messages=HELLO, **shared, **chat)
    assert reply.choices[0].message.content == SAID
    reply = api.completions.create(model="script", prompt=["a"], best_of=1, echo=False, suffix="", **shared)
    assert reply.choices[0].text == SAID


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


TOOLS = [openai.pydantic_function_tool(Weather), {"type": "function", "function": {"name": "now"}}]


def bound_by(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_the_client_parses_each_choice_and_learns_of_one_that_was_cut(api):
    options = {"model": "random", "messages": HELLO, "response_format": Weather}
    reply = api.chat.completions.parse(**options, n=16, seed=0, temperature=2)
    assert {type(choice.message.parsed) for choice in reply.choices} == {Weather}
    with pytest.raises(openai.LengthFinishReasonError):
        api.chat.completions.parse(**options, max_tokens=5)
    as_object = {"response_format": {"type": "json_object"}}
    [choice] = api.completions.create(
        model="random", prompt="a", logit_bias={encode("}")[0]: 100}, extra_body=as_object
    ).choices
    assert (choice.text, choice.finish_reason) == ("{}", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_gets_calls_and_sends_them_back_with_their_results(api, stream):
    options = {"model": "calling", "messages": HELLO, "tools": TOOLS[:1], "parallel_tool_calls": True}
    if stream:
        with api.chat.completions.stream(**options) as events:
            assert [valid(event.chunk) for event in events if event.type == "chunk"]
            [choice] = events.get_final_completion().choices
    else:
        [choice] = valid(api.chat.completions.create(**options)).choices
    calls = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason, len({call.id for call in calls})) == (
        "Wait.",
        "tool_calls",
        2,
    )
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("Weather", {"city": city}) for city in ("Oslo", "Rome")
    ]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "mild"} for call in calls]
    options |= {"messages": [*HELLO, choice.message, *results], "tool_choice": "none", "max_tokens": 1}
    reply = api.chat.completions.create(**options)
    answered = {"role": "user", "content": "\n".join(["<tool_response>\nmild\n</tool_response>"] * 2)}
    assert usage(reply)[0] == len(chat_ids([*HELLO, {"role": "assistant", "content": "".join(CALLING)}, answered]))
    assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == ("Wait.", None)


NOW = {"type": "function", "function": {"name": "now"}}


@pytest.mark.parametrize(
    "choice", [NOW, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NOW]}}]
)
def test_the_chosen_tool_is_called_though_the_model_would_call_another(api, choice):
    reply = api.chat.completions.create(model="calling", messages=HELLO, tools=TOOLS, tool_choice=choice, temperature=0)
    message = reply.choices[0].message
    assert (message.content, message.tool_calls[0].function.to_dict()) == (None, {"name": "now", "arguments": "{}"})


def said(role="user", **message):
    return {"messages": [*HELLO, {"role": role, **message}]}


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"functions": [{"name": "f"}]}, "functions", 'does not support the parameter "functions", except as []'),
        ({"tools": [{"type": "custom"}]}, "tools[0].type", 'is "custom"'),
        ({"tools": [{"function": {"name": "a b"}}]}, None, "tools[0].name"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, None, 'names "f"'),
        ({"tool_choice": "required"}, None, "no tool to call"),
        ({"response_format": {"type": "json"}}, "response_format.type", '"json_object"'),
        ({"response_format": bound_by(None)}, "response_format.json_schema.schema", "is missing"),
        ({"response_format": bound_by({"uniqueItems": True})}, None, 'the keyword "uniqueItems"'),
        ({"logit_bias": {"5": 101}}, "logit_bias.5", "from -100 to 100"),
        ({"logit_bias": {"hello": 1}}, "logit_bias", "token ids"),
        ({"audio": {}}, "audio", "does not support"),
        ({"temprature": 0}, "temprature", 'did you mean "temperature"'),
        ({"stream_options": {"usage": True}}, "stream_options.usage", "does not support"),
        ({"temperature": 2.5}, "temperature", "temperature is 2.5; expected a number from 0 to 2"),
        ({"temperature": True}, "temperature", "expected a number"),
        ({"max_tokens": 0}, "max_tokens", "from 1 to"),
        ({"n": 1.5}, "n", "a whole number from 1 to 128"),
        ({"stream": "true"}, "stream", "true or false"),
        ({"stop": [1]}, "stop", "a text"),
        ({"top_logprobs": 2}, "top_logprobs", '"logprobs": true'),
        ({"messages": []}, "messages", "is empty"),
        ({"messages": ["hello"]}, "messages[0]", "expected an object"),
        (said(), "messages[1].content", "is missing"),
        (said("tool", content="4", tool_call_id="a"), "messages[1].tool_call_id", "a call in an earlier message"),
        (said("assistant", tool_calls=[{}]), "messages[1].tool_calls[0].id", "is missing"),
        (said(tool_calls=[{}]), "messages[1].tool_calls", "does not support"),
        (said(content=[{"type": "image_url"}]), "messages[1].content[0].type", 'is "image_url"'),
        ({"model": "endless"}, "model", "has no chat template; use /v1/completions"),
        ({"model": "own"}, "model", "does not generate text"),
        ({"prompt": "a", "echo": True}, "echo", "does not support"),
        ({"prompt": "a", "best_of": 3}, "best_of", "except as 1"),
        ({"prompt": "a", "logprobs": 21}, "logprobs", "from 0 to 20"),
        ({"prompt": ["a"] * 17, "n": 128}, "n", "the limit is 2048"),
        ({"prompt": [5, 999]}, None, "999"),
        ({"prompt": "a" * 300}, None, "it has 300 tokens, and max_model_len is 256"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_plain_400_that_names_its_parameter(api, body, param, cause, stream):
    call, usual = (api.completions, {"prompt": ""}) if "prompt" in body else (api.chat.completions, {"messages": HELLO})
    error = refusal(openai.BadRequestError, call.create, model="script", stream=stream, extra_body=body, **usual)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert (error["code"] == "unsupported_parameter") == ("does not support the parameter" in error["message"])
    assert (error["code"] == "context_length_exceeded") == ("max_model_len" in cause)
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("route", "parameters"), [("chat/completions", openai.types.chat), ("completions", openai.types)]
)
def test_a_senseless_value_for_any_of_the_clients_parameters_is_refused_unless_it_is_a_hint(server, route, parameters):
    usual = {"model": "script"} | ({"prompt": "a"} if route == "completions" else {"messages": HELLO})
    hints = {"user", "metadata", "safety_identifier"}
    for key in parameters.completion_create_params.CompletionCreateParamsStreaming.__annotations__:
        body = json.dumps(usual | {key: [{"odd": 1}]}).encode()
        reply = request(server.http, "POST", f"/v1/{route}", body, {"Authorization": f"Bearer {KEY}"})
        if key in hints or key.startswith("prompt_cache_"):
            assert reply.status == 200
        else:
            assert (reply.status, reply.json["error"]["param"][: len(key)]) == (400, key)


def test_n_cannot_multiply_a_prompt_past_the_limit_on_bytes(api):
    error = refusal(openai.APIStatusError, api.completions.create, model="script", prompt="a" * 2**14, n=128)
    assert (error["code"], "n times each" in error["message"]) == ("too_large", True)


def test_any_prompt_that_is_too_long_is_refused_before_the_stream_begins(api):
    with pytest.raises(openai.BadRequestError, match=r"row 1 .* it has 300 tokens, and max_model_len is 256"):
        api.completions.create(model="script", prompt=[[5], [5] * 300], stream=True)


def test_an_error_after_the_first_part_is_an_event(api):
    chunks = api.completions.create(model="endless", prompt="a", max_tokens=2**17, seed=UNLUCKY, stream=True)
    with pytest.raises(openai.APIError, match="no second part") as caught:
        list(chunks)
    assert (type(caught.value), caught.value.code) == (openai.APIError, "internal")


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_that_leaves_frees_the_only_slot(server, api, stream):
    """Left to run, the first request would hold it for many minutes."""

    def cancelled():
        return server.metric("requests_total", model="endless", code="CANCELLED")

    def has_left():
        options = {"model": "endless", "prompt": "a", "max_tokens": 2**17}
        if stream:
            with api.completions.create(**options, stream=True) as chunks:
                assert next(chunks).choices[0].finish_reason is None
        else:
            with pytest.raises(openai.APITimeoutError):
                api.completions.create(**options, timeout=0.2)
        assert usage(api.completions.create(model="endless", prompt="a", timeout=30)) == (1, 16)
        # On a slow machine, a caller can give up before its request reaches the model.
        return cancelled() > before

    before = cancelled()
    wait_until(has_left, 60)


def test_a_wrong_or_missing_key_is_openais_401(server):
    with connect(server, "another-long-key") as stranger:
        assert refusal(openai.AuthenticationError, stranger.models.list)["code"] == "invalid_api_key"
    for path in ("/v1/chat/completions", "/v1/nothing"):
        reply = request(server.http, "POST", path, b"{}")
        assert (reply.status, reply.json["error"]["code"]) == (401, "invalid_api_key")


def test_a_model_that_pools_for_itself_and_has_no_mask_gives_embeddings_and_usage(api):
    reply = api.embeddings.create(model="own", input=["hello", "hello world"])
    expected = [
        direct(OWN_EMBEDDING, {"input_ids": [ids]})["sentence_embedding"][0] for ids in ([2, 5, 3], [2, 5, 6, 3])
    ]
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-6)
    assert reply.usage.prompt_tokens == 7
