"""The op that lets the soak test misbehave inside a worker."""

import ctypes
import time

from opserve_server.ops import Context, Op, Tensors


class Mischief(Op):
    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        match ctx.parameters.get("do"):
            case "raise":
                raise RuntimeError("as asked")
            case "crash":
                ctypes.string_at(0)
            case "hang":
                time.sleep(3600)
            case "work":
                until = time.thread_time() + 0.01
                while time.thread_time() < until:
                    pass
        return {}
