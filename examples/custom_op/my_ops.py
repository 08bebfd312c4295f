from opserve_server.ops import Context, InvalidArgument, Op, Setup, Tensors


class Scale(Op):
    def __init__(self, setup: Setup) -> None:
        self.factor = setup.options["factor"]

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        if (inputs["measurements"] < 0).any():
            raise InvalidArgument("measurements cannot be negative")
        return {"measurements": inputs["measurements"] * self.factor}
