"""Models that generate, through the real commands."""

import json

import pytest

from opserve_client import DeadlineExceeded
from tests.support.docs import code_blocks, run_block
from tests.support.generators import END, decode, encode, save_decoder
from tests.support.openai_api import connect
from tests.support.searches import greedy
from tests.support.servers import FREE_PORTS, Server, write_config
from tests.support.translators import save_translator

pytestmark = pytest.mark.slow

LENGTH, TIMEOUT_S = 100_000, 2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generating")
    save_decoder(folder / "endless", end_bias=-100, length=LENGTH)
    twin = save_translator(folder / "repository/t5-small/1")
    endless = {"source": "endless", "max_num_seqs": 1, "timeout_s": TIMEOUT_S}
    config = write_config(folder, {"endless": endless}, model_repository="repository", max_batch_size=1024, thread=1)
    server = Server("serve", *FREE_PORTS, "--config", config, "--engine-worker-queue-port", "8002")
    server.twin = twin
    try:
        yield server.ready()
    finally:
        server.stop()


def test_a_version_folder_is_served_with_no_configuration(server):
    best = greedy(server.twin, [*encode("hi"), END], 128)
    assert server.predict("t5-small", {"words": "hi"}, "text").result == {"text": [decode(best)]}
    message = server.predict("t5-small", {"words": "x" * 200}).error(400)
    assert "201 tokens, and max_model_len is 128" in message
    reply = run_block(["sh", "-c"], code_blocks("docs/generation.md", "sh")[1], server)
    assert list(json.loads(reply)["result"]) == ["text"]


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_says_which_prompts_it_cut(server, stream):
    with connect(server) as api:
        options = {"stream": stream, "extra_body": {"truncate": True}}
        reply = api.completions.create(model="t5-small", prompt=["a", "x" * 200], **options)
        assert {tuple(part.truncated_rows) for part in (reply if stream else [reply])} == {(1,)}


def test_start_up_prints_each_cache_which_max_batch_size_does_not_size(server):
    assert "cache  8 MiB = 32 sequences (--max-num-seqs) x 128 tokens" in server.log
    assert "--engine-worker-queue-port has no effect" in server.log


def test_a_generation_outlasts_timeout_s_and_a_caller_that_leaves_frees_the_slot(server):
    with server.client("endless") as client:
        with pytest.raises(DeadlineExceeded, match=r"the request's timeout|eadline"):
            client.predict({"words": "a"}, timeout_s=TIMEOUT_S + 0.5)
        parts = client.stream({"words": "a"})
        assert next(parts)["finish_reason"][0] == ""
        parts.close()
        assert client.predict({"words": "a"}, parameters={"max_tokens": 3})["completion_tokens"][0] == 3
    assert "longer than the timeout_s" not in server.log


def test_check_prints_the_cache_and_refuses_one_that_cannot_fit(launch, tmp_path):
    save_decoder(tmp_path / "model")
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/model.safetensors").touch()
    models = {
        "fits": {"source": "model", "max_num_seqs": 40, "max_model_len": 128},
        "huge": {"source": "model", "max_num_seqs": 10**9, "max_model_len": 256, "optional": True},
        "unconverted": {"source": "weights", "optional": True},
    }
    check = launch("check", "--config", write_config(tmp_path, models))
    assert "found 2 faults" in check.failure()
    assert "cache     2 MiB = 40 sequences (--max-num-seqs) x 128 tokens (--max-model-len) x 512 bytes" in check.log
    assert "the cache needs 125000000 MiB" in check.log
    assert "It would fit with --max-num-seqs " in check.log
    assert f"opserve convert {tmp_path / 'weights'} OUT" in check.log
