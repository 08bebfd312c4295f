"""Models that keep a running total for each sequence."""

from tests.support.models import build
from tests.support.triton import add_model, tensors

# SEEN shows the controls as the model got them.
ACCUMULATOR = build(
    """(int32[N, 1] INPUT, int32[N, 1] TOTAL_IN, int32[N, 1] START, float[N, 1] END, bool[N, 1] READY, uint64[N, 1] ID)
        => (int32[N, 1] OUTPUT, int32[N, 1] TOTAL_OUT, int32[N, 4] SEEN) {
        TOTAL_OUT = Add(INPUT, TOTAL_IN)
        OUTPUT = Identity(TOTAL_OUT)
        end = Cast<to = 6>(END)
        ready = Cast<to = 6>(READY)
        id = Cast<to = 6>(ID)
        SEEN = Concat<axis = 1>(START, end, ready, id)
    }"""
)
CONTROLS = """control_input [
    { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [ 5, 7 ] } },
    { name: "END" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [ 0, 1 ] } },
    { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [ false, true ] } },
    { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
]"""
ENDS = tensors("input", "INT32", "[1]", "INPUT") + tensors("output", "INT32", "[1]", "OUTPUT")


def add_accumulator(repository, name="total", first="", more="max_sequence_idle_microseconds: 600000000"):
    state = f'state {{ input_name: "TOTAL_IN" output_name: "TOTAL_OUT" data_type: TYPE_INT32 dims: [ -1 ] {first} }}'
    config = f"max_batch_size: 8\n{ENDS}{tensors('output', 'INT32', '[4]', 'SEEN')}"
    return add_model(repository, name, f"{config}sequence_batching {{ {more} {CONTROLS} {state} }}", ACCUMULATOR)


OPS = """
import os
import pathlib
import time

from opserve_server.ops import InvalidArgument, Op


class Total(Op):
    stateful = True

    def run(self, inputs, ctx):
        ctx.state["total"] = ctx.state.get("total", 0) + inputs["x"]
        if ctx.parameters.get("fail"):
            raise InvalidArgument("told to fail")
        if ctx.parameters.get("crash"):
            os._exit(1)
        return {"x": ctx.state["total"]}


class Gate(Op):
    # Answers with how many requests ran before. One with the parameter "gate" waits for that file to go.
    idempotent = False
    count = 0

    def run(self, inputs, ctx):
        if gate := ctx.parameters.get("gate"):
            pathlib.Path(gate).touch()
            while os.path.exists(gate):
                time.sleep(0.01)
        self.count += 1
        return {"x": inputs["x"] * 0 + self.count}
"""


def pipeline_of(*ops):
    reader = {"op": "reader", "inputs": {"x": {"dtype": "int64", "shape": [-1]}}}
    return [reader, *({"op": f"stateful_ops:{op}", "name": f"{op}{n}"} for n, op in enumerate(ops))]
