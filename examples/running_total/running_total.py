from opserve_server.ops import Context, Op, Tensors


class RunningTotal(Op):
    stateful = True

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        ctx.state["total"] = ctx.state.get("total", 0) + inputs["amount"]
        return {"total": ctx.state["total"]}
