"""The flags that FastDeploy's documentation gives its server."""

import pytest

from opserve_server.base.errors import StartupError
from opserve_server.cli.paddle_flags import translate


def test_a_name_is_honoured_and_what_is_always_on_is_noted():
    arguments, [note] = translate(["--served-model-name", "default", "--enable-logprob", "--max-num-seqs", "32"])
    assert arguments == ["--name", "default", "--max-num-seqs", "32"]
    assert note.startswith("--enable-logprob has no effect")


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ("--quantization wint4", "opserve convert --quantize"),
        ("--enable-expert-parallel", "--tensor-parallel-size"),
        ("--data-parallel-size=2", "--replicas"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_what_to_use(arguments, cure):
    with pytest.raises(StartupError, match=cure):
        translate(arguments.split())
