"""Ops as users write them, sound and faulty. Servers under test import a copy of this file."""

import ctypes
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from opserve_server.ops import Batching, InvalidArgument, Op, Signature, TensorSpec


class Scale(Op):
    def __init__(self, setup):
        self.factor = setup.options["factor"]

    def run(self, inputs, ctx):
        return {"x": inputs["x"] * self.factor}


class ScaleByFile(Scale):
    def __init__(self, setup):
        self.factor = float(setup.file("factor.txt").read_text())


class Total(Op):
    def signature(self, incoming):
        return Signature([TensorSpec("y", "float32", (-1, -1))], [TensorSpec("total", "float32", (-1,))])

    def run(self, inputs, ctx):
        return {"total": inputs["y"].sum(1)}


class Liar(Total):
    def run(self, inputs, ctx):
        return {"total": inputs["y"]} if len(inputs["y"]) > 1 else {}


class Evaluate(Op):
    """Returns what its option `returns` evaluates to."""

    def __init__(self, setup):
        self.code = setup.options["returns"]

    def run(self, inputs, ctx):
        return eval(self.code, {"np": np, "inputs": inputs})


class Reshape(Evaluate):
    changes_rows = True


class Echo(Op):
    """Gives back its inputs, each as out_NAME."""

    def signature(self, incoming):
        gives = [TensorSpec(f"out_{name}", spec.dtype, spec.shape, optional=True) for name, spec in incoming.items()]
        return Signature(gives=gives)

    def run(self, inputs, ctx):
        return {f"out_{name}": array for name, array in inputs.items()}


class Obey(Op):
    """Does what the request's parameters say."""

    def run(self, inputs, ctx):
        if started := ctx.parameters.get("started"):
            with Path(started).open("a") as file:
                file.write(ctx.request_id + "\n")
        while (gate := ctx.parameters.get("wait_for")) and not Path(gate).exists():
            time.sleep(0.005)
        return getattr(self, ctx.parameters.get("do", "nothing"))(inputs, ctx) or {}

    def nothing(self, inputs, ctx):
        pass

    def report(self, inputs, ctx):
        left = ctx.deadline and ctx.deadline - time.monotonic()
        return {"report": np.array([ctx.request_id, ",".join(ctx.fetch), str(left)])}

    def log(self, inputs, ctx):
        logging.info("from the root logger")
        logging.getLogger(__name__).info("from its own logger")
        logging.getLogger(__name__).debug("in detail")

    def refuse(self, inputs, ctx):
        raise InvalidArgument("x must be a house")

    def fail(self, inputs, ctx):
        Path("/var/secret/table.csv").read_text()

    def exit(self, inputs, ctx):
        sys.exit(3)

    def crash(self, inputs, ctx):
        ctypes.string_at(0)

    def hang(self, inputs, ctx):
        time.sleep(3600)

    def freeze(self, inputs, ctx):
        """Hangs with the GIL held, so that no other thread runs either."""
        ctypes.PyDLL(None).usleep(int(ctx.parameters.get("seconds", 3600) * 1e6))

    def nap(self, inputs, ctx):
        time.sleep(ctx.parameters["seconds"])

    def spawn(self, inputs, ctx):
        subprocess.Popen(["sleep", "600"])

    def scribble(self, inputs, ctx):
        inputs["x"][0] = 0

    def return_a_list(self, inputs, ctx):
        return [1]

    def return_an_object(self, inputs, ctx):
        return {"x": object()}


class Count(Obey):
    """Streams the numbers below `to`, obeying before each, or only before `at`. Touches `closed` as it ends."""

    def __init__(self, setup):
        self._parts = setup.metrics.counter("parts", "Parts streamed.")

    def run(self, inputs, ctx):
        return {"n": np.arange(ctx.parameters["to"])}

    def stream(self, inputs, ctx):
        told = ctx.parameters
        try:
            for n in range(told["to"]):
                if n == told.get("at") or "at" not in told:
                    super().run(inputs, ctx)
                self._parts.add()
                yield {"n": np.full(told.get("size", 1), n)}
        finally:
            if "closed" in told:
                Path(told["closed"]).write_text(str(n))


class Double(Op):
    def run(self, inputs, ctx):
        return {"n": 2 * inputs["n"]}


class Closing(Op):
    def __init__(self, setup):
        self.file = setup.model_dir / setup.options["file"]

    def run(self, inputs, ctx):
        return {}

    def close(self):
        self.file.touch()


class Broken(Op):
    def __init__(self, setup):
        raise RuntimeError("no licence")

    def run(self, inputs, ctx):
        return {}


class ObeyInTurn(Obey):
    """Like a model that generates one sequence at a time, it is full while cores are idle."""

    def describe_batching(self):
        return Batching(True, "it has one slot", slots=1)


class ObeyOnce(Obey):
    idempotent = False


class Fragile(Op):
    """Its worker dies soon after loading, for as long as the file `doom` exists. `stall` holds up its load."""

    def __init__(self, setup):
        if (setup.model_dir / "doom").exists():
            threading.Timer(0.3, os._exit, [7]).start()
        while (setup.model_dir / "stall").exists():
            time.sleep(0.01)

    def run(self, inputs, ctx):
        return {}
