import pytest
import yaml

from opserve_protos.errors import Internal, InvalidArgument
from opserve_server.base.errors import StartupError
from tests.support.models import assert_same, build, direct, house, random, save

X = random(2, 13)


@pytest.fixture
def steps(pipeline, tmp_path):
    save(house(), tmp_path / "house.onnx")
    save(house(seed=1), tmp_path / "other.onnx")
    save(build("(float[N, 1] price) => (float[N, 1] tax) { tax = Abs(price) }"), tmp_path / "tax.onnx")
    return lambda text: pipeline(source="house.onnx", pipeline=yaml.safe_load(text))


def test_a_users_op_runs_before_the_model(steps):
    model = steps("[{op: reader}, {op: 'sample_ops:Scale', factor: 2}, {op: infer}, {op: response}]")
    assert_same(model(x=X), direct(house(), {"x": X * 2}))


def test_a_signature_adds_to_the_outputs_and_the_response_narrows_them(steps):
    model = steps("[{op: infer}, {op: 'sample_ops:Total'}, {op: response, outputs: [total]}]")
    assert list(model.outputs) == ["total"]
    assert_same(model(x=X), {"total": direct(house(), {"x": X})["y"][:, 0]})


@pytest.mark.parametrize(("rows", "returned"), [(1, "only none"), (2, r"float32 \[2, 1\]")])
def test_an_op_is_held_to_its_signature(steps, rows, returned):
    with pytest.raises(Internal, match=f'step "Liar" declares "total" .* but returned {returned}'):
        steps("[{op: infer}, {op: 'sample_ops:Liar'}]")(x=X[:rows])


def test_models_chain_by_name(steps):
    model = steps("[{op: infer, rename: {y: price}}, {op: infer, source: tax.onnx}]")
    assert list(model.inputs) == ["x"]
    expected = direct(house(), {"x": X})
    assert_same(model(x=X), {"price": expected["y"], "z": expected["z"], "tax": abs(expected["y"])})


def test_a_graph_runs_branches_with_their_own_models(steps):
    model = steps("""
        - {op: infer, name: a}
        - {op: infer, name: b, after: reader, source: other.onnx, rename: {y: y2, z: z2}}
        - {op: response, after: [a, b], outputs: [y, y2]}
    """)
    assert_same(model(x=X), {"y": direct(house(), {"x": X})["y"], "y2": direct(house(seed=1), {"x": X})["y"]})


def test_a_branch_does_not_see_its_sibling(steps):
    model = steps("""
        - {op: 'sample_ops:Scale', factor: 0}
        - {op: infer, name: scaled, rename: {y: y0, z: z0}}
        - {op: infer, name: plain, after: reader}
    """)
    assert_same({"y": model(x=X)["y"]}, {"y": direct(house(), {"x": X})["y"]})


def test_a_bad_request_drops_out_of_its_batch_alone(steps):
    good, bad = steps("[{op: 'sample_ops:Scale', factor: 1}, {op: infer}]").run_batch([{"x": X}, {"x": X[:, 1:]}])
    assert_same(good, direct(house(), {"x": X}))
    assert isinstance(bad, InvalidArgument)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[{op: inferr}]", 'unknown op "inferr" (did you mean "infer"?)'),
        ("[{op: 'nowhere:Op'}]", 'cannot import "nowhere"'),
        ("[{op: 'sample_ops:Scal'}]", 'named "Scal" (did you mean "Scale"?)'),
        ("[{op: 'sample_ops:Scale'}]", 'step "Scale": it needs the option "factor"'),
        ("[{op: 'sample_ops:Scale', factor: 1, afer: x}]", 'unknown key "afer" (did you mean "after"?)'),
        ("[{op: infer, sorce: x}]", 'unknown key "sorce" (did you mean "source"?)'),
        ("[{op: 'sample_ops:Broken'}]", "RuntimeError: no licence ("),
        ("[{op: infer, after: nobody}]", 'step "infer" comes after "nobody"'),
        ("[{op: infer, name: a, after: b}, {op: infer, name: b}]", "the steps form a cycle"),
        ("[{op: infer, name: a}, {op: infer, name: a}]", 'two steps are named "a"'),
        ("[{op: infer}, {op: infer, after: reader}]", 'steps "infer" and "infer_2" both give "y", "z"'),
        ("[{op: infer}, {op: infer, source: tax.onnx}]", 'it takes "price", but the steps before it give'),
        (
            "[{op: infer, rename: {y: x}}, {op: infer}]",
            'it takes "x" (float32 [-1, 13]), but gets "x" (float32 [-1, 1])',
        ),
        ("[{op: infer, rename: {q: r}}]", 'rename has "q"'),
        ("[{op: infer}, {op: response, outputs: [q]}]", 'it offers "q"'),
        ("[{op: infer}, {op: reader}]", "one reader, as its first step"),
    ],
)
def test_a_faulty_pipeline_is_refused_at_start_up(steps, text, cause):
    with pytest.raises(StartupError) as fault:
        steps(text)
    assert cause in str(fault.value)
