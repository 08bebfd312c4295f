"""The check of a cache at load, and the fp16 cache that a GPU gets, both on the CPU."""

import numpy as np
import onnx
import pytest

from opserve_protos.errors import Internal
from opserve_server.base.errors import StartupError
from opserve_server.generation.half_attention import attend_at_half
from opserve_server.generation.kv_cache import Cache
from tests.support.generators import save_decoder
from tests.support.steppers import stepper_for, worst_error
from tests.support.translators import save_translator

both_kinds = pytest.mark.parametrize("save", [save_decoder, save_translator])


def bind_a_stale_copy(cache, binding, first, count):
    """As ONNX Runtime does when a node runs on another device than its input is on."""
    for plane, (past, present) in zip(cache._array, cache._planes, strict=True):
        binding.bind_cpu_input(past, plane[first : first + count].copy())
        binding.bind_output(present)


@both_kinds
@pytest.mark.parametrize(
    ("method", "broken", "slots"),
    [("bind", bind_a_stale_copy, 1), ("bind", bind_a_stale_copy, 2), ("copy", lambda *_: None, 2)],
    ids=["stale alone", "stale", "not moved"],
)
def test_a_model_whose_cache_is_broken_does_not_load(pipeline, tmp_path, monkeypatch, save, method, broken, slots):
    save(tmp_path / "model")
    monkeypatch.setattr(Cache, method, broken)
    with pytest.raises(StartupError, match=r"would generate wrong text on cpu: .* one pass with no cache by"):
        pipeline(source="model", max_num_seqs=slots)


def test_a_step_graph_that_disagrees_with_the_uncached_graph_does_not_load(tmp_path):
    save_translator(tmp_path)
    model = onnx.load(file := tmp_path / "decoder_with_past_model.onnx")
    [node] = [node for node in model.graph.node if "distances" in node.output]
    node.input[0] = "after"
    onnx.save(model, file)
    with pytest.raises(StartupError, match="would generate wrong text"):
        stepper_for(tmp_path)


@both_kinds
@pytest.mark.parametrize(("slots", "length"), [(1, 2), (2, 2), (2, 3), (2, 5)])
def test_the_check_fits_the_smallest_caches(tmp_path, save, slots, length):
    save(tmp_path)
    stepper_for(tmp_path, slots=slots, length=length)


def test_attention_at_fp16_takes_half_the_cache_and_stays_near_fp32(tmp_path):
    twin = save_decoder(tmp_path / "half")
    save_decoder(tmp_path / "whole")
    attend_at_half(model := onnx.load(tmp_path / "half/model.onnx"))
    onnx.save(model, tmp_path / "half/model.onnx")
    half, whole = stepper_for(tmp_path / "half"), stepper_for(tmp_path / "whole")
    assert 2 * half.token_bytes == whole.token_bytes
    assert worst_error(whole, twin, encodes=False) < 1e-4 < worst_error(half, twin, encodes=False) < 0.05


def test_logits_that_overflow_are_an_error_and_no_token(tmp_path):
    save_decoder(tmp_path)
    model = onnx.load(tmp_path / "model.onnx")
    [table] = [tensor for tensor in model.graph.initializer if tensor.name == "follows"]
    follows = onnx.numpy_helper.to_array(table).copy()
    follows[100, 5] = np.nan
    table.CopyFrom(onnx.numpy_helper.from_array(follows, "follows"))
    onnx.save(model, tmp_path / "model.onnx")
    runner = stepper_for(tmp_path)
    with pytest.raises(Internal, match="logits that are not finite"):
        runner.prefill(0, [100], 0)
