"""What `opserve convert` decides, refuses and checks, none of which needs the exporters."""

import asyncio
import sys

import numpy as np
import pytest

from opserve_server.base.errors import StartupError
from opserve_server.cli.compare_export import compare, compare_tensors
from opserve_server.convert import progress
from opserve_server.convert.architectures import plan_export
from opserve_server.convert.hugging_face import read_plan
from opserve_server.convert.staging import staged
from tests.support.generators import encode, save_decoder, write_json


def config(model_type, architecture, **more):
    return {"model_type": model_type, "architectures": architecture and [architecture], **more}


@pytest.mark.parametrize(
    ("stated", "kind", "task"),
    [
        (config("bert", "BertForMaskedLM"), "text", "feature-extraction"),
        (config("xlm-roberta", None), "text", "feature-extraction"),
        (config("bart", "BartForSequenceClassification"), "text", "text-classification"),
        (config("dinov2", "Dinov2Model"), "image", "feature-extraction"),
        (config("gpt2", "GPT2LMHeadModel"), "decoder", "text-generation"),
        (config("detr", "DetrForObjectDetection"), "image", "object-detection"),
        ({"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": {}}, "timm", "image-classification"),
        (config("t5", "T5WithLMHeadModel"), "encoder-decoder", "text2text-generation-with-past"),
        (config("ernie4_5_moe", "Ernie4_5_MoeForCausalLM", moe_num_experts=64), "decoder", "text-generation"),
        (config("phi3", "Phi3ForCausalLM", auto_map={"AutoModel": "a.B"}, num_experts=1), "decoder", "text-generation"),
    ],
)
def test_the_config_chooses_the_export(stated, kind, task):
    plan = plan_export(stated)
    assert (plan.kind, plan.task) == (kind, task)


@pytest.mark.parametrize(
    ("stated", "reason"),
    [
        (config("mixtral", "MixtralForCausalLM", num_local_experts=8), "mixture of 8 experts"),
        (config("ernie4_5_moe_vl", "Ernie4_5_VLMoeForCausalLM", moe_num_experts=64), "mixture of 64 experts"),
        (config("deepseek_v3", "DeepseekV3ForCausalLM", n_routed_experts=256), "mixture of 256 experts"),
        (config("llama4", "Llama4ForConditionalGeneration", text_config={"num_local_experts": 16}), "mixture of 16"),
        (config("bloom", "BloomForCausalLM"), "the types that opserve exports are albert, "),
        (config("modernbert", "ModernBertForQuestionAnswering"), "names that end in ForSequenceClassification"),
        (config("t5", "T5EncoderModel"), "names that end in ForConditionalGeneration"),
        (config("bert", "JinaBertForMaskedLM", auto_map={"AutoModel": "a.B"}), "code from its repository"),
        (config("llama", "LlamaForCausalLM", quantization_config={"bits": 4}), "already quantised"),
        (config(None, "Mystery"), "no model_type"),
    ],
)
def test_an_architecture_is_refused_by_name(stated, reason):
    with pytest.raises(StartupError, match=reason) as refusal:
        plan_export(stated)
    assert stated["architectures"][0] in str(refusal.value)


@pytest.mark.parametrize(
    ("stated", "arguments", "reason"),
    [
        (config("mixtral", "MixtralForCausalLM", num_local_experts=8), "model out", '"MixtralForCausalLM" is a mix'),
        (config("bert", "BertModel"), "model out --quantize int4", "serve it with --precision int8"),
        (config("bert", "BertModel"), "model out --precision fp16", "serve it with --precision fp16"),
        (config("bert", "BertModel"), "model model", "is not empty"),
        ({}, "https://huggingface.co/google-t5/t5-small out", "write hf:google-t5/t5-small"),
    ],
)
def test_a_refusal_comes_before_anything_is_installed_or_written(launch, tmp_path, stated, arguments, reason):
    write_json(tmp_path / "model", config=stated)
    (tmp_path / "model/model.safetensors").touch()
    (tmp_path / "model/vocab.txt").touch()
    command = launch("convert", *arguments.split(), cwd=tmp_path, env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert reason in command.failure()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("stated", "files", "reason"),
    [
        (config("bert", "BertModel"), ["model.safetensors"], "it has no tokenizer"),
        (config("bert", "BertModel"), ["tf_model.h5", "vocab.txt"], "it has no model.safetensors"),
        (config("vit", "ViTModel"), ["model.safetensors"], "it has no image processor"),
    ],
)
def test_a_missing_file_is_noticed_from_the_list_of_files(tmp_path, stated, files, reason):
    write_json(tmp_path, config=stated)
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(StartupError, match=reason):
        read_plan(str(tmp_path), None, "fp32")


@pytest.mark.parametrize("exists", [False, True], ids=["new", "empty"])
def test_out_is_whole_or_as_it_was(tmp_path, exists):
    out = tmp_path / "name/1"
    if exists:
        out.mkdir(parents=True)
    before = set(tmp_path.rglob("*"))

    def write(interruption=None):
        with staged(out) as folder:
            write_json(folder, config={})
            assert not (out / "config.json").exists()
            if interruption:
                raise interruption

    with pytest.raises(KeyboardInterrupt):
        write(KeyboardInterrupt)
    assert set(tmp_path.rglob("*")) == before
    write()
    assert set(tmp_path.rglob("*")) == {out.parent, out, out / "config.json"}


def test_whoever_may_read_a_new_file_may_read_converted_weights(tmp_path):
    (tmp_path / "plain").touch()
    with staged(tmp_path / "out") as folder:
        folder.mkdir()
        (folder / "model.onnx.data").touch(0o400)
    assert (tmp_path / "out/model.onnx.data").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_program_that_fails_is_quoted():
    program = "import os; print('\\x1b[31mno room', flush=True); os.kill(os.getpid(), 9)"
    with pytest.raises(StartupError, match=r"^the exporter failed: it was killed by SIGKILL\n  \[31mno room$"):
        progress.run([sys.executable, "-c", program], "the exporter failed")


@pytest.mark.parametrize(
    ("served", "reason"),
    [([[1, 2.1]], "out by 0.05"), ([[1, np.nan]], "out by nan"), ([1, 2], r"shape \[2\], and the original's \[1, 2\]")],
)
def test_other_tensors_than_the_originals_are_refused(served, reason):
    original = [{"logits": np.float32([[1, 2]])}]
    assert "to within 0e+00" in compare_tensors(original, original)
    with pytest.raises(StartupError, match=reason):
        compare_tensors([{"logits": np.float32(served)}], original)


def test_a_decoder_passes_against_its_own_original_and_no_other(tmp_path):
    def compared_with(original):
        tokens, steps = [], []
        for _ in range(6):
            logits = original(encode("hello"), tokens)
            steps.append(logits - np.log(np.exp(logits).sum()))
            tokens.append(logits.argmax())
        np.savez(tmp_path / "answers.npz", **{"0/input/words": ["hello"], "0/output/logprobs": steps})
        return asyncio.run(compare(tmp_path / "export", tmp_path / "answers.npz", generates=True, quantised=False))

    twin = save_decoder(tmp_path / "export")
    write_json(tmp_path / "export", generation_config={"eos_token_id": 2, "no_repeat_ngram_size": 1, "max_time": 5})
    assert "the original's token at 6 of 6 steps" in compared_with(twin)
    with pytest.raises(StartupError, match=r"on average; the limit is 0\.01"):
        compared_with(save_decoder(tmp_path / "other", seed=1))
