"""A mistake in a user's op is a 500 that names it, and never an answer or the caller's 400."""

import numpy as np
import pytest

from opserve_protos.errors import Internal, InvalidArgument
from tests.support.models import assert_same, build, direct, house, random, save
from tests.support.servers import write_config

X = random(2, 13)
INFER = {"op": "infer"}


def returning(code, kind="Evaluate", name="mine"):
    return {"op": f"sample_ops:{kind}", "name": name, "returns": code}


@pytest.fixture
def steps(pipeline, tmp_path):
    save(house(), tmp_path / "house.onnx")
    return lambda *steps: pipeline(source="house.onnx", pipeline=list(steps))


@pytest.mark.parametrize(
    ("pipeline_steps", "cause"),
    [
        ([returning("{'x': inputs['x'][:1]}"), INFER], 'got 2 rows, but returned 1 row as "x"'),
        ([INFER, returning("{'y': inputs['y'][:1]}")], 'got 2 rows, but returned 1 row as "y"'),
        ([INFER, returning("{'best': inputs['y'].argmax()}")], 'got 2 rows, but returned a scalar as "best"'),
        ([returning("{'xx': inputs['x']}"), INFER], 'returned "xx" (did you mean "x"?), which no later step'),
        ([returning("{'other': inputs['x']}"), INFER], 'returned "other", which no later step'),
        ([returning("{'xx': inputs['x']}"), INFER, returning("{'y': inputs['y']}", name="last")], 'returned "xx"'),
        ([INFER, returning("{'yy': inputs['y']}"), {"op": "response", "outputs": ["y"]}], '(did you mean "y"?)'),
        ([returning("{'x': inputs['x'][:, 1:]}"), INFER], "but got shape [2, 12]"),
        ([returning("{'x': inputs['x'].astype(float) * 1e300}"), INFER], "cannot hold"),
    ],
)
def test_a_wrong_result_names_the_op_and_is_logged(steps, caplog, pipeline_steps, cause):
    with pytest.raises(Internal) as failure:
        steps(*pipeline_steps)(x=X)
    assert failure.value.message.startswith('step "mine"')
    assert cause in failure.value.message
    assert failure.value.message in caplog.text


def test_an_op_may_declare_that_it_changes_rows(steps):
    model = steps(returning("{'x': inputs['x'][:1]}", "Reshape"), INFER)
    assert_same(model(x=X), direct(house(), {"x": X[:1]}))


@pytest.mark.parametrize("read", ["inputs['xx']", "inputs.get('xx')", "{**inputs}['xx']", "dict(inputs.items())['xx']"])
def test_a_tensor_that_only_a_later_op_reads_is_used(steps, read):
    model = steps(returning("{'xx': inputs['x']}"), INFER, returning(f"{{'kept': {read}}}", name="last"))
    assert_same({"x": model(x=X)["kept"]}, {"x": X})


def test_a_bad_id_is_the_fault_of_whoever_made_it(pipeline, tmp_path):
    save(build("(int64[N] ids) => (float[N] y) { y = Gather(table, ids) }", table=random(5)), tmp_path / "ids.onnx")
    model = pipeline(source="ids.onnx", pipeline=[returning("{'ids': inputs['ids'] + 1}"), INFER])
    with pytest.raises(Internal, match=r'step "mine" .* from 0 to 4, but got 5'):
        model(ids=np.array([4]))
    with pytest.raises(InvalidArgument, match="from 0 to 4, but got 9"):
        model(ids=np.array([9]))


def test_check_fails_on_an_op_that_fails_and_not_on_one_that_refuses(launch, tmp_path):
    save(house(), tmp_path / "house.onnx")
    refuse = "(_ for _ in ()).throw(__import__('sample_ops').InvalidArgument('not a house'))"
    models = {
        name: {"source": "house.onnx", "pipeline": [returning(code), INFER]}
        for name, code in {"broken": "inputs['missing']", "picky": refuse}.items()
    }
    check = launch("check", "--config", write_config(tmp_path, models))
    assert check.process.wait(90) == 1
    assert "fault     a made-up request failed: step \"mine\" failed: KeyError: 'missing'" in check.log
    assert "request   a made-up one was refused: not a house" in check.log
    assert "found 1 fault" in check.log
