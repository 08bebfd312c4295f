"""sequence_batching, priorities and several repositories, from the files to a pipeline in the test's own process."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from opserve.testing import LocalPipeline
from opserve_protos.errors import Internal, InvalidArgument, Overloaded, PermissionDenied, SequenceLost
from opserve_protos.v1.open_inference_pb2 import ControlRequest
from opserve_server.base.config.loading import load_config
from opserve_server.base.config.schema import QueuePolicy
from opserve_server.base.errors import StartupError
from opserve_server.compat.formats import FORMATS
from opserve_server.compat.triton.servicer.load_request import LoadRequest
from opserve_server.ops import Op, SequenceStep
from opserve_server.serving.models.discovery import find_models
from tests.support.python_models import add_python, ends
from tests.support.stateful import add_accumulator
from tests.support.triton import TWICE, add_house, add_model, add_simple, ensemble, step


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def find(name, *repositories):
    config = load_config(None, (), (), {"model_repository": tuple(map(str, repositories))})
    return find_models(config, FORMATS).models[name]


def load(name, *repositories):
    if (found := find(name, *repositories)).fault:
        raise StartupError(found.fault)
    return LocalPipeline(found.versions[1])


def test_the_state_starts_from_its_file_is_hidden_and_is_kept_whatever_is_fetched(tmp_path):
    first = 'initial_state { name: "first" data_type: TYPE_INT32 dims: [ 1 ] data_file: "hundred" }'
    (folder := add_accumulator(tmp_path, first=first) / "initial_state").mkdir()
    (folder / "hundred").write_bytes(np.int32([100, 9]).tobytes())
    with load("total", tmp_path) as model:
        assert (list(model.metadata.inputs), list(model.metadata.outputs)) == (["INPUT"], ["OUTPUT", "SEEN"])
        seen = model.predict({"INPUT": [1]}, "SEEN", sequence=SequenceStep(9, start=True))["SEEN"]
        assert seen.tolist() == [[7, 0, 1, 9]]
        last = model.predict({"INPUT": [2]}, sequence=SequenceStep(9, end=True))
        assert (last["OUTPUT"].tolist(), last["SEEN"].tolist()) == ([[103]], [[5, 1, 1, 9]])
        with pytest.raises(SequenceLost):
            model.predict({"INPUT": [2]}, sequence=SequenceStep(9))
        with pytest.raises(InvalidArgument, match="takes a whole number"):
            model.predict({"INPUT": [2]}, sequence=SequenceStep("nine", start=True))
        with pytest.raises(InvalidArgument, match="takes at most 1"):
            model.predict({"INPUT": [[1], [2]]}, sequence=SequenceStep(9, start=True))


def test_each_step_of_an_ensemble_has_its_own_state_even_from_another_repository(tmp_path):
    add_accumulator(tmp_path / "a")
    steps = step("total", {"INPUT": "START"}, {"OUTPUT": "sum"}), step("total", {"INPUT": "sum"}, {"OUTPUT": "y"})
    add_model(tmp_path / "b", "both", ensemble(["START"], ["y"], *steps, dims="[1]"))
    with load("both", tmp_path / "a", tmp_path / "b") as model:
        answers = [model.predict({"START": [x]}, sequence=SequenceStep(1, start=x == 1)) for x in (1, 2, 3)]
    assert [answer["y"].item() for answer in answers] == [1, 1 + 3, 1 + 3 + 6]
    assert find("both", tmp_path / "a", tmp_path / "b").versions[1].max_sequence_idle_s == 600


def test_a_python_model_keeps_implicit_state_and_a_step_that_raises_does_not_run_again(tmp_path):
    methods = """
        calls = 0

        def execute(self, requests):
            self.calls += 1
            total = read(requests[0]) + read(requests[0], "before")
            assert total[0] >= 0
            outputs = [pb_utils.Tensor("after", total), pb_utils.Tensor("y", np.int32([total[0], self.calls]))]
            return [pb_utils.InferenceResponse(outputs)]
    """
    state = 'state { input_name: "before" output_name: "after" data_type: TYPE_INT32 dims: 1 }'
    add_python(
        tmp_path, "code", methods, f"{ends()} sequence_batching {{ oldest {{ max_candidate_sequences: 4 }} {state} }}"
    )
    assert find("code", tmp_path).versions[1].max_open_sequences == 4
    with load("code", tmp_path) as model:
        model.predict({"x": [3]}, sequence=SequenceStep(1, start=True))
        with pytest.raises(Internal):
            model.predict({"x": [-1]}, sequence=SequenceStep(2, start=True))
        assert {
            name: array.tolist() for name, array in model.predict({"x": [4]}, sequence=SequenceStep(1)).items()
        } == {"y": [7, 3]}


def test_under_direct_a_sequence_keeps_its_instance_and_its_slot_in_the_batch(tmp_path):
    methods = """
        def initialize(self, args):
            self.totals = [0, 0]

        def execute(self, requests):
            for slot, request in enumerate(requests):
                if read(request, "READY")[0][0]:
                    before = 0 if read(request, "START")[0][0] else self.totals[slot]
                    self.totals[slot] = before + read(request)[0][0]
            return [reply(np.int32([[total]])) for total in self.totals[: len(requests)]]
    """
    controls = ", ".join(
        f'{{ name: "{kind}" control {{ kind: CONTROL_SEQUENCE_{kind} fp32_false_true: [ 0, 1 ] }} }}'
        for kind in ("START", "READY")
    )
    batching = f"sequence_batching {{ direct {{}} control_input [ {controls} ] }}"
    add_python(tmp_path, "code", methods, f"max_batch_size: 2 instance_group {{ count: 2 }} {ends()} {batching}")
    found = find("code", tmp_path)
    assert (found.versions[1].max_open_sequences, found.warning) == (4, "")
    with load("code", tmp_path) as model:

        def add(id, **flags):
            return model.predict({"x": [[id]]}, sequence=SequenceStep(id, **flags))["y"].item()

        assert [add(id, start=True) for id in (1, 10, 100, 1000)] == [1, 10, 100, 1000]
        with pytest.raises(Overloaded, match="all 4 slots"):
            add(7, start=True)
        assert [add(1000), add(1, end=True), add(7, start=True), add(100), add(10)] == [2000, 2, 7, 200, 20]
        assert [add(id, end=True) for id in (7, 10, 100, 1000)] == [14, 30, 300, 3000]


@pytest.mark.parametrize("stored", ['backend: "python"', ""])
def test_a_load_request_cannot_steer_a_python_model_unless_uploads_are_allowed(tmp_path, stored):
    folder = add_python(tmp_path, "code", "pass")
    (folder / "config.pbtxt").write_text(stored)

    def fill(config, allow_uploads=False):
        request = LoadRequest({"config": ControlRequest.Value(string_param=config)}, allow_uploads=allow_uploads)
        request.fill(Path(tempfile.mkdtemp(dir=tmp_path)), folder)

    fill('{"backend": "python", "platform": "python", "max_batch_size": 2}')
    for config, key in [
        ('{"parameters": {"weights": {"string_value": "other"}}}', "parameters"),
        ('{"default_model_filename": "other.py"}', "default_model_filename"),
    ]:
        with pytest.raises(PermissionDenied, match=f"may not change {key}"):
            fill(config)
        fill(config, allow_uploads=True)


def test_a_users_ops_do_not_share_their_state():
    class Count(Op):
        stateful = True

        def run(self, inputs, ctx):
            ctx.state["count"] = ctx.state.get("count", 0) + 1
            return {"x": inputs["x"] * 10 + ctx.state["count"]}

    reader = {"op": "reader", "inputs": {"x": {"dtype": "int64", "shape": [-1]}}}
    with LocalPipeline(pipeline=[reader, {"op": Count}, {"op": Count, "name": "again"}]) as model:
        steps = [SequenceStep("a", start=True), SequenceStep("a"), SequenceStep("a", start=True)]
        assert [model.predict({"x": 0}, sequence=each)["x"].item() for each in steps] == [11, 22, 11]
        assert (model.metadata.stateful, model.metadata.idempotent) == (True, False)
        with pytest.raises(InvalidArgument, match="must be a step of a sequence"):
            model.predict({"x": 0})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"more": "iterative_sequence: true"}, "iterative_sequence is not supported"),
        ({"more": 'control_input { name: "GO" control { int32_false_true: [ 1 ] } }'}, '"GO" needs two values'),
        ({"more": 'control_input { name: "GO" control { int32_false_true: [ 0, 1 ] } }'}, 'SEQUENCE_START" twice'),
        ({"more": 'state { input_name: "INPUT" output_name: "o" data_type: TYPE_INT32 dims: 1 }'}, "callers send"),
        ({"more": 'state { input_name: "i" output_name: "o" data_type: TYPE_INT32 dims: 1 }'}, 'no input "i"'),
        ({"first": "initial_state { data_type: TYPE_INT32 dims: -1 zero_data: true }"}, "real sizes"),
        ({"first": 'initial_state { data_type: TYPE_INT32 dims: 1 data_file: "../config.pbtxt" }'}, "within the"),
    ],
)
def test_unsound_sequence_batching_is_refused(tmp_path, options, cause):
    add_accumulator(tmp_path, **options)
    with pytest.raises(StartupError, match=cause):
        load("total", tmp_path)


def test_priorities_and_their_policies(tmp_path):
    queue = """dynamic_batching { priority_levels: 3 default_priority_level: %d
        default_queue_policy { max_queue_size: 7 }
        priority_queue_policy { key: 3 value { timeout_action: DELAY default_timeout_microseconds: 500000 } } }"""
    add_house(tmp_path, queue % 2)
    found = find("house", tmp_path)
    assert (found.warning, found.model.priority_levels, found.model.default_priority_level) == ("", 3, 2)
    delay = QueuePolicy(level=3, timeout_s=0.5, timeout_action="delay")
    assert found.versions[1].queue_policies == (QueuePolicy(max_queue_size=7), delay)
    add_house(tmp_path, queue % 4)
    assert "default_priority_level is 4, but priority_levels is 3" in find("house", tmp_path).fault


def test_a_name_in_two_repositories_is_an_error_for_that_model_and_its_ensembles(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    add_simple(first), add_simple(second), add_house(second, None), add_model(first, "twice", TWICE)
    for name in ("simple", "twice"):
        assert (
            f"more than one repository has a model of this name ({first} and {second})"
            in find(name, first, second).fault
        )
    assert find("house", first, second).versions
    assert find("simple", first, first).versions
