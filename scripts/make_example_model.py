"""Trains builtin:example, a logistic regression on the Iris data set.

The data: R. A. Fisher (1936), from measurements by Edgar Anderson. UCI Machine Learning Repository,
https://doi.org/10.24432/C56C76, CC BY 4.0; read from scikit-learn's copy.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

SHIPPED = Path(__file__).parents[1] / "server/opserve_server/builtin/example/model.onnx"


def build() -> onnx.ModelProto:
    iris = load_iris()
    fitted = LogisticRegression(max_iter=1000, tol=1e-8).fit(iris.data, iris.target)
    constants = {
        "weights": fitted.coef_.T.astype(np.float32),
        "bias": fitted.intercept_.astype(np.float32),
        "names": iris.target_names.astype(object),
    }
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["measurements", "weights", "bias"], ["scores"]),
            helper.make_node("Softmax", ["scores"], ["probabilities"], axis=1),
            helper.make_node("ArgMax", ["scores"], ["best"], axis=1, keepdims=0),
            helper.make_node("Gather", ["names", "best"], ["species"]),
        ],
        "iris",
        [helper.make_tensor_value_info("measurements", TensorProto.FLOAT, ["rows", 4])],
        [
            helper.make_tensor_value_info("species", TensorProto.STRING, ["rows"]),
            helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["rows", 3]),
        ],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)], doc_string=__doc__)


if __name__ == "__main__":
    onnx.save(build(), sys.argv[1] if len(sys.argv) > 1 else SHIPPED)
