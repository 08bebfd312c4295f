"""A workload on MLServer."""

import asyncio
from typing import Any

from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

from benchmarks.peers.model import configured_model, setting


class Inference(MLModel):
    async def load(self) -> bool:
        self._model = configured_model()
        return True

    async def predict(self, payload: Any) -> Any:
        rows = self._model(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", rows)])


async def main() -> None:
    settings = Settings(
        host="127.0.0.1",
        http_port=int(setting("port")),
        grpc_port=int(setting("grpc_port")),
        debug=False,
        metrics_endpoint=None,
        parallel_workers=int(setting("workers")),
    )
    batch = int(setting("batch"))
    model = ModelSettings(
        name="model",
        implementation="benchmarks.peers.on_mlserver.Inference",
        max_batch_size=batch,
        max_batch_time=0.001 if batch > 1 else 0,
    )
    await MLServer(settings).start([model])


if __name__ == "__main__":
    import uvloop

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(main())
