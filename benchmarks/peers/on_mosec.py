"""A workload on mosec, with orjson both ways."""

from typing import Any

import orjson
from mosec import Server, Worker

from benchmarks.peers.model import configured_model, setting


class Inference(Worker):
    def __init__(self) -> None:
        self._model, self._feed, self._fetch = configured_model(), setting("feed"), setting("fetch")

    def deserialize(self, data: bytes) -> Any:
        return orjson.loads(data)["feed"][0][self._feed]

    def forward(self, data: Any) -> Any:
        return list(self._model(data)) if self.max_batch_size > 1 else self._model([data])[0]

    def serialize(self, data: Any) -> bytes:
        return bytes(orjson.dumps({"result": {self._fetch: [data]}}, option=orjson.OPT_SERIALIZE_NUMPY))


if __name__ == "__main__":
    server = Server()
    server.append_worker(Inference, num=int(setting("workers")), max_batch_size=int(setting("batch")), max_wait_time=1)
    server.run()
