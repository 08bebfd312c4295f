import numpy as np
import onnx
import pytest

from opserve_server.base.op_metrics import Gauge
from opserve_server.generation.kv_cache import Cache
from tests.support.generating import Model
from tests.support.generators import PAD
from tests.support.steppers import stepper_for, worst_error
from tests.support.translators import save_translator


def store_in_blocks(folder, edit=lambda weights: None):
    """As `opserve convert --quantize int8` does, in MatMulNBits' format: blocks of a column around 128."""
    for file in folder.glob("*.onnx"):
        model = onnx.load(file)
        weights = {tensor.name: onnx.numpy_helper.to_array(tensor).copy() for tensor in model.graph.initializer}
        edit(weights)
        for node in model.graph.node:
            if node.op_type == "MatMul" and (name := node.input[1]) in weights:
                rows, columns = weights[name].shape
                blocks = weights.pop(name).T.reshape(columns, -1, 16)
                weights[f"{name}_scales"] = scales = abs(blocks).max(2) / 127 + 1e-20
                weights[name] = (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8)
                form = {"K": rows, "N": columns, "bits": 8, "block_size": 16, "domain": "com.microsoft"}
                node.CopyFrom(
                    onnx.helper.make_node("MatMulNBits", [*node.input, f"{name}_scales"], node.output, **form)
                )
        del model.graph.initializer[:]
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
        model.opset_import.add(domain="com.microsoft", version=1)
        onnx.save(model, file, save_as_external_data=True, location=f"{file.name}.data")


def test_an_int8_export_is_near_the_original_and_no_row_depends_on_its_neighbours(tmp_path, caplog):
    twin = save_translator(tmp_path)
    store_in_blocks(tmp_path)
    runner = stepper_for(tmp_path)
    assert "slower than usual" not in caplog.text
    assert 1e-3 < worst_error(runner, twin, encodes=True) < 0.5
    for slot, source in enumerate([[5, 6, 7], [8] * 40, [9]]):
        runner.prefill(slot, source, 0)
    assert np.array_equal(runner.step([PAD], [3])[0], runner.step([PAD] * 3, [3, 40, 1])[0])


def test_an_int8_export_reports_its_precision_and_room_for_both_source_and_output(tmp_path, monkeypatch):
    levels = []
    monkeypatch.setattr(Gauge, "set", lambda _, value: levels.append(value))
    model = Model(tmp_path, lambda f: (save_translator(f), store_in_blocks(f)), max_num_seqs=1, max_model_len=20)
    assert model.local.metadata.precision == "int8"
    model({"input_ids": [[5] * 20]}, ignore_eos=True)
    capacity, *use = levels
    assert 20 < max(use) <= capacity == 40


def test_an_int8_export_that_cannot_share_a_scale_over_a_row_runs_as_it_was_stored(tmp_path, caplog):
    def add_a_huge_feature_that_nothing_reads(weights):
        for name, array in weights.items():
            if name == "position_table":
                array[:, 0] = 1e5
            elif name == "head" or name.startswith(("decoder_", "encoder_")):
                array[0] = 0

    save_translator(tmp_path)
    store_in_blocks(tmp_path, add_a_huge_feature_that_nothing_reads)
    runner = stepper_for(tmp_path)
    assert "slower than usual" in caplog.text
    runner.prefill(0, [5, 6], 0)
    assert runner.step([PAD], [2]).std() > 0.1


@pytest.mark.parametrize(("same_source", "copied"), [(True, [(3, 4)]), (False, [(0, 2), (0, 4)])])
def test_a_beam_copies_only_what_its_new_slot_lacks(tmp_path, monkeypatch, same_source, copied):
    twin, source = save_translator(tmp_path), [5, 6]
    runner = stepper_for(tmp_path)
    runner.prefill(0, source, 0)
    runner.move(0, 1, 2) if same_source else runner.prefill(1, [7, 8], 0)
    for length, tokens in enumerate([[PAD, PAD], [10, 10], [11, 11], [12, 13]], 2):
        runner.step(tokens, [length] * 2)
    spans, copy = [], Cache.copy
    monkeypatch.setattr(Cache, "copy", lambda *arguments: (spans.append(arguments[3:]), copy(*arguments)))
    runner.move(0, 1, 6)
    assert spans == copied
    np.testing.assert_allclose(runner.step([14, 15], [6, 6])[1], twin(source, [10, 11, 12, 15]), atol=1e-3)
