"""Tiny mixtures of experts, from `opserve convert` to the `openai` package, against transformers.

Two experts of each layer hold NaN and are never chosen, so each answer also shows that they were left out.
"""

import contextlib
import functools
import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

from tests.support import generators
from tests.support.namespaces import loopback_namespace
from tests.support.openai_api import connect, refusal
from tests.support.servers import FREE_PORTS, OPSERVE, ROOT, Server, wait_until

pytestmark = [
    pytest.mark.real,
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]
release = pytest.mark.release

ERNIE, QWEN2, QWEN3 = "ernie4_5_moe", "qwen2_moe", "qwen3_moe"
MESSAGES = [{"role": "user", "content": "Who chooses?"}]
# The last is read in two chunks, and is long enough for the prefix cache.
PROMPTS = [generators.chat_ids(MESSAGES), [7], generators.encode("Only the chosen experts run. " * 3)]
LENGTH = 10
GREEDY = {"model": "default", "temperature": 0, "max_tokens": LENGTH, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Gives a model's folder, and transformers' answer to each prompt."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("original")
        command = [ROOT / ".venv-reference/bin/python", Path(__file__).with_name("reference_moe.py")]
        printed = subprocess.check_output(command, input=json.dumps([str(folder), name, PROMPTS, LENGTH]), text=True)
        generators.save_tokenizer(folder)
        tokenizer = {"tokenizer_class": "TokenizersBackend", "eos_token": generators.SPECIALS[generators.END]}
        generators.write_json(folder, tokenizer_config=tokenizer)
        (folder / "chat_template.jinja").write_text(generators.TEMPLATE)
        return folder, json.loads(printed)

    return save


@pytest.fixture(scope="module")
def exported(original, tmp_path_factory):
    @functools.cache
    def export(name, *flags):
        done = convert(original(name)[0], out := tmp_path_factory.mktemp("export") / "moe", *flags)
        assert done.returncode == 0, done.stdout
        return out

    return export


def convert(*arguments):
    return subprocess.run(
        [*OPSERVE, "convert", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@contextlib.contextmanager
def served(folder, ranks):
    """By FastDeploy's flags, in a network namespace with no route out."""
    flags = ["--tensor-parallel-size", ranks, "--max-model-len", 128, "--max-num-seqs", 4]
    flags += ["--served-model-name", "default", "--enable-prefix-caching", "--engine-worker-queue-port", 8182]
    with loopback_namespace() as namespace:
        command = namespace.command(ROOT / ".tools/extras-3.11/bin/opserve", "serve", *FREE_PORTS)
        server = Server("--model", folder, *flags, command=command)
        try:
            yield server, namespace
        finally:
            server.stop()


def complete(server, namespace, prompt):
    with namespace.entered(), connect(server) as api:
        return api.completions.create(prompt=prompt, logprobs=0, **GREEDY)


def assert_equal(reply, expected):
    [choice] = reply.choices
    assert choice.text == generators.decode(expected["tokens"])
    np.testing.assert_allclose(choice.logprobs.token_logprobs, expected["logprobs"], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        pytest.param(name, ranks, marks=() if (name, ranks) == (ERNIE, 2) else release)
        for name in (ERNIE, QWEN2, QWEN3)
        for ranks in (1, 2, 4)
    ]
    + [pytest.param("ernie4_5", 2, marks=release)],
)
def test_callers_get_transformers_tokens(original, exported, name, ranks):
    _, expected = original(name)
    with served(exported(name), ranks) as (server, namespace):
        ask = functools.partial(complete, server.ready(), namespace)
        with ThreadPoolExecutor(len(PROMPTS)) as callers:
            for reply, answer in zip(callers.map(ask, PROMPTS), expected, strict=True):
                assert_equal(reply, answer)
        assert_equal(again := ask(PROMPTS[-1]), expected[-1])
        assert again.usage.prompt_tokens_details.cached_tokens

        with namespace.entered(), connect(server) as api:
            chunks = api.chat.completions.create(messages=MESSAGES, stream=True, **GREEDY)
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            assert text == generators.decode(expected[0]["tokens"])
            unsupported = {"model": "default", "messages": MESSAGES, "extra_body": {"reasoning_max_tokens": 8}}
            error = refusal(openai.BadRequestError, api.chat.completions.create, **unsupported)
            assert error["param"] == "reasoning_max_tokens"


@release
def test_a_count_that_does_not_divide_is_refused_with_those_that_would(exported):
    with served(exported(QWEN3), 3) as (server, _):
        assert "4 key-value heads and 8 experts of width 128" in server.failure()
        assert "the sizes that would work are 1, 2 and 4" in server.failure()


@release
@pytest.mark.parametrize(
    ("name", "flags", "ranks", "tolerance"),
    [
        (QWEN2, "--quantize int8", 4, 0.1),
        (QWEN3, "--quantize int4", 2, 0.6),
        (QWEN3, "--precision fp16", 2, 0.02),
        (ERNIE, "--precision fp16 --quantize int8", 2, 0.1),
    ],
)
def test_a_smaller_export_stays_close_whole_and_sharded(original, exported, name, flags, ranks, tolerance):
    """Rounding can swap two close tokens, so only the first is compared."""
    folder, first = exported(name, *flags.split()), [answer["logprobs"][0] for answer in original(name)[1]]
    assert (folder / "model.onnx.data").stat().st_size < 0.6 * (exported(name) / "model.onnx.data").stat().st_size
    for size in (1, ranks):
        with served(folder, size) as (server, namespace):
            reply = complete(server.ready(), namespace, PROMPTS)
        found = [choice.logprobs.token_logprobs[0] for choice in reply.choices]
        np.testing.assert_allclose(found, first, atol=tolerance)


def exporters_peak_bytes(folder, out):
    command, peaks = Server("convert", folder, out), []

    def has_ended():
        for child in command.children("hugging_face_process"):
            with contextlib.suppress(OSError):
                peaks.extend(map(int, re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())))
        return command.process.poll() is not None

    try:
        wait_until(has_ended, 500)
        assert command.process.returncode == 0, command.log
    finally:
        command.stop()
    return max(peaks) * 1024


@release
def test_the_exporter_never_holds_the_checkpoint(original, tmp_path):
    small, large = original(QWEN3)[0], original("qwen3_moe.large")[0]
    more = exporters_peak_bytes(large, tmp_path / "large") - exporters_peak_bytes(small, tmp_path / "small")
    assert more < (large / "model.safetensors").stat().st_size / 4


@release
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_act": "gelu"}, 'its hidden_act is "gelu"'),
        ({"moe_intermediate_size": 64}, "experts.0.gate_proj.weight has shape [128, 128]; expected one of shape [64,"),
        ({"mlp_only_layers": []}, "model.layers.1.mlp.gate.weight is not in the model's files"),
    ],
)
def test_a_checkpoint_that_cannot_be_exported_is_refused_with_the_cause(original, tmp_path, change, cause):
    folder = shutil.copytree(original(QWEN2)[0], tmp_path / "changed")
    generators.write_json(folder, config=json.loads((folder / "config.json").read_text()) | change)
    done = convert(folder, tmp_path / "out")
    assert done.returncode
    assert cause in done.stdout
    assert not (tmp_path / "out").exists()
