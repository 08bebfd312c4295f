"""Which inputs read None as a missing value."""

from types import SimpleNamespace

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from opserve_client.feed import feed_to_tensors
from opserve_protos.errors import InvalidArgument
from opserve_server.base.errors import StartupError
from tests.support.models import build, random, save

IMPUTE = "ai.onnx.ml.Imputer<imputed_value_floats = [7.0], replaced_value_float = {}>"
# Gives 1 where x <= 0, and otherwise 2.
TREE = """y = ai.onnx.ml.TreeEnsembleRegressor<
    n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
    nodes_falsenodeids = [2, 0, 0], nodes_missing_value_tracks_true = [{}, 0, 0],
    target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [1.0, 2.0]>(x)"""


@pytest.fixture
def column(pipeline, tmp_path):
    def make(nodes, element="float", **settings):
        save(build(f"({element}[N, 1] x) => ({element}[N, 1] y) {{ {nodes} }}"), tmp_path / "model.onnx")
        return pipeline(source="model.onnx", **settings)

    return make


def call(model, **feed):
    [answer] = model(**feed_to_tensors(feed, SimpleNamespace(name="model", inputs=model.inputs))).values()
    return answer.ravel()


def test_none_gives_what_scikit_learn_gives_for_nan(pipeline, tmp_path):
    rows = random(20, 2)
    fitted = make_pipeline(StandardScaler(), SimpleImputer(), LinearRegression()).fit(rows, rows @ [2, 3])
    save(to_onnx(fitted, rows[:1]), tmp_path / "model.onnx")
    model, expected = pipeline(source="model.onnx"), fitted.predict([[np.nan, 1], [2, 3]])
    np.testing.assert_allclose(call(model, X=[[None, 1], [2, 3]]), expected, rtol=1e-5)
    np.testing.assert_allclose(call(model, X=np.ma.masked_equal([[9, 1], [2, 3]], 9)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("nodes", "settings", "expected"),
    [
        (TREE.format(1), {}, [1, 2]),
        ("gap = IsNaN(x)  fill = Constant<value_float = 7.0>()  y = Where(gap, fill, x)", {}, [7, 3]),
        ("y = Neg(x)", {"inputs": {"x": {"optional": True}}}, [np.nan, -3]),
    ],
)
def test_none_is_missing_where_the_graph_or_the_configuration_says_so(column, nodes, settings, expected):
    np.testing.assert_array_equal(call(column(nodes, **settings), x=[None, 3]), expected)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Neg(x)",
        TREE.format(0),
        f"y = {IMPUTE.format(-1.0)}(x)",
        f"filled = {IMPUTE.format('nan')}(x)  y = Add(filled, x)",
        f"sign = Sign(x)  y = {IMPUTE.format('nan')}(sign)",
        "gap = IsNaN(x)  fill = Constant<value_float = 7.0>()  y = Where(gap, x, fill)",
    ],
)
def test_none_is_refused_where_a_nan_could_reach_the_answer(column, nodes):
    with pytest.raises(InvalidArgument, match=r"feed.x\[0\] is null; .* takes no missing values"):
        call(column(nodes), x=[None, 3])


def test_only_a_float_can_be_marked_optional(column):
    with pytest.raises(StartupError, match="only a float can be missing"):
        column("y = Neg(x)", "int64", inputs={"x": {"optional": True}})
