"""Models for Triton's Python backend, written as its users write them."""

import textwrap

from tests.support.triton import add_model, tensors

HEAD = """
import asyncio, json, os, threading, time
import c_python_backend_utils as c_utils
import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def read(request: c_utils.InferenceRequest, name="x"):
    return pb_utils.get_input_tensor_by_name(request, name).as_numpy()

def reply(array):
    return pb_utils.InferenceResponse(output_tensors=[pb_utils.Tensor("y", np.asarray(array))])

class TritonPythonModel:
"""
DECOUPLED = "model_transaction_policy { decoupled: true }\n"


def ends(given="INT32", made=None, dims="[-1]"):
    return tensors("input", given, dims, "x") + tensors("output", made or given, dims, "y")


def add_python(repository, name, methods, config=None, **files):
    """`methods` are the body of its class. With `config` False it has no config.pbtxt."""
    config = None if config is False else f'backend: "python"\n{config or ends()}'
    folder = add_model(repository, name, config)
    (folder / "1/model.py").write_text(HEAD + textwrap.indent(textwrap.dedent(methods), "    "))
    for file, text in files.items():
        (folder / "1" / f"{file}.py").write_text(textwrap.dedent(text))
    return folder
