"""`opserve convert` on real repositories. The other real tests serve the exports that tools.mk has it make."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from huggingface_hub import snapshot_download

from tests.support.servers import FREE_PORTS, ROOT, wait_until, write_config
from tests.support.texts import TEXTS

pytestmark = pytest.mark.real
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# Its window is shorter than the prompts that an export is compared on.
SAVE_MISTRAL = """
import sys, transformers
transformers.set_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
config = transformers.MistralConfig(**sizes, num_hidden_layers=2, sliding_window=8, initializer_range=0.1)
transformers.MistralForCausalLM(config).save_pretrained(sys.argv[1])
"""

SAVE_GPT2 = """
import sys, transformers
transformers.set_seed(0)
config = transformers.GPT2Config(n_embd=64, n_head=2, n_layer=2, initializer_range=0.2)
config.scale_attn_by_inverse_layer_idx = True
transformers.GPT2LMHeadModel(config).save_pretrained(sys.argv[1])
"""


@pytest.fixture
def original(tmp_path):
    """A folder as transformers saves one."""
    names = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    published = Path(snapshot_download(ENCODER, allow_patterns=names))
    (folder := tmp_path / "original").mkdir()
    for name in names:
        shutil.copyfile(published / name, folder / name)
    return folder


def amend(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def test_an_encoder_gives_the_vectors_of_sentence_transformers(launch, serve, reference, tmp_path):
    command = launch("convert", f"hf:{ENCODER}", tmp_path / "new/minilm")
    assert command.process.wait(170) == 0, command.log
    assert "Its outputs equal the original's" in command.log
    assert "Installing" not in command.log
    with serve("--no-proxy", "--model", tmp_path / "new/minilm").client() as client:
        vectors = client.predict({"words": TEXTS}, "pooled_output", parameters={"truncate": True})["pooled_output"]
    np.testing.assert_allclose(vectors, reference["vectors"], rtol=0, atol=1e-5)


@pytest.mark.release
@pytest.mark.parametrize("save", [SAVE_MISTRAL, SAVE_GPT2], ids=["sliding window", "learnt positions"])
def test_a_decoder_chooses_the_tokens_of_transformers(launch, original, tmp_path, save):
    subprocess.run([ROOT / ".venv-reference/bin/python", "-c", save, original], check=True)
    command = launch("convert", original, tmp_path / "out")
    assert command.process.wait(170) == 0, command.log
    assert "It chose the original's token at 32 of 32 steps" in command.log


def test_a_configured_repository_with_no_onnx_names_the_command(launch, tmp_path):
    repository = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    config = write_config(tmp_path, {"model": {"source": repository}})
    assert f"`opserve convert {repository} OUT`" in launch("serve", *FREE_PORTS, "--config", config).failure()


def test_a_refusal_downloads_only_the_config(launch, tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    message = launch("convert", "hf:facebook/wav2vec2-base-960h", tmp_path / "out", env=env).failure()
    assert '"Wav2Vec2ForCTC" is of type "wav2vec2"' in message
    assert [file.name for file in tmp_path.glob("hub/*/snapshots/*/*")] == ["config.json"]
    assert not {"opserve", "out"} & {path.name for path in tmp_path.iterdir()}


def test_a_cached_branch_stays_until_it_is_refreshed_and_a_commit_can_be_named(launch, tmp_path):
    cache, env, stale = tmp_path / "hub", {"HF_HUB_CACHE": str(tmp_path / "hub")}, "0" * 40
    snapshot = Path(snapshot_download(ENCODER, allow_patterns=["config.json", "vocab.txt"], cache_dir=cache))
    commit, branch = snapshot.name, snapshot.parents[1] / "refs/main"
    snapshot.rename(snapshot.with_name(stale))
    branch.write_text(stale)
    command = launch("refresh", f"hf:{ENCODER}", env=env)
    assert command.process.wait(60) == 0, command.log
    assert f"has moved from {stale}. To stay at this commit, name it as hf:{ENCODER}@{commit}" in command.log
    assert branch.read_text() == commit
    assert sorted(file.name for file in snapshot.iterdir()) == ["config.json", "vocab.txt"]
    pinned = f"hf:{ENCODER}@{commit}"
    command = launch("check", "--model", pinned, env=env | {"HF_HUB_OFFLINE": "1"})
    command.failure()
    assert f"{pinned} has no ONNX file" in command.log


def test_missing_weights_fail_the_export_and_leave_nothing(launch, original, tmp_path):
    amend(original / "config.json", architectures=["BertForSequenceClassification"])
    assert "lack 2 weights" in launch("convert", original, tmp_path / "out").failure()
    assert list(tmp_path.iterdir()) == [original]


def test_a_models_own_code_does_not_run(launch, original, tmp_path):
    (original / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    amend(original / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert "the exporter failed" in launch("convert", original, tmp_path / "out").failure()
    assert list(tmp_path.iterdir()) == [original]


def test_a_conversion_that_is_stopped_leaves_nothing(launch, original, tmp_path):
    command = launch("convert", original, tmp_path / "out")
    [exporter] = wait_until(lambda: command.children("hugging_face_process"))
    command.process.terminate()
    assert command.process.wait(90) == 1
    assert not psutil.pid_exists(exporter.pid)
    assert list(tmp_path.iterdir()) == [original]
