"""A workload on LitServe."""

from typing import Any

import litserve

from benchmarks.peers.model import configured_model, setting


class Inference(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self._model, self._feed, self._fetch = configured_model(), setting("feed"), setting("fetch")

    def decode_request(self, request: dict[str, Any]) -> Any:
        return request["feed"][0][self._feed]

    def batch(self, inputs: list[Any]) -> list[Any]:
        return inputs

    def predict(self, x: Any) -> Any:
        return self._model(x) if self.max_batch_size > 1 else self._model([x])[0]

    def encode_response(self, output: Any) -> dict[str, Any]:
        return {"result": {self._fetch: [output.tolist()]}}


if __name__ == "__main__":
    batch = int(setting("batch"))
    server = litserve.LitServer(
        Inference(max_batch_size=batch, batch_timeout=0.001 if batch > 1 else 0),
        accelerator="cpu",
        workers_per_device=int(setting("workers")),
        fast_queue=setting("fast_queue") == "True",
    )
    server.run(host="127.0.0.1", port=int(setting("port")), log_level="error", generate_client_file=False)
