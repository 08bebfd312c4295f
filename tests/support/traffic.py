"""Callers that keep a server busy, and a model that obeys them."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.models import assert_same, direct, house, random, save
from tests.support.servers import wait_until, write_config


def obedient_config(folder, op="Obey", server=None, others=None, **settings):
    """The model `house`, followed by one of the `sample_ops`."""
    save(house(), folder / "house.onnx")
    model = {"source": "house.onnx", "pipeline": [{"op": "infer"}, {"op": f"sample_ops:{op}"}], **settings}
    return write_config(folder, {"house": model, **(others or {})}, **{"thread": 2, **(server or {})})


def ask(server, seed=0, headers=None, **parameters):
    return server.predict("house", {"x": random(1, 13, seed=seed)}, headers=headers, parameters=parameters)


def assert_right(reply, seed=0, model_seed=0):
    assert_same(reply.result, direct(house(model_seed), {"x": random(1, 13, seed=seed)}))


def runs(started):
    """The request ids that `Obey` has noted in the file `started`."""
    return started.read_text().split() if started.exists() else []


class Traffic:
    """Calls `call(seed)` from several threads until the block ends, and then raises any failure."""

    def __init__(self, call, callers=6):
        self._call, self._callers = call, callers
        self._seeds, self._stop = itertools.count(), threading.Event()
        self.answered = 0

    def __enter__(self):
        self._threads = ThreadPoolExecutor(self._callers)
        self._loops = [self._threads.submit(self._loop) for _ in range(self._callers)]
        self.flow()
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self.flow()
        finally:
            self._stop.set()
            self._threads.shutdown()
        for loop in self._loops:
            loop.result()

    def flow(self):
        """Wait for more answers than can have been on their way."""
        target = self.answered + 3 * self._callers
        wait_until(lambda: self.answered >= target or any(loop.done() for loop in self._loops))

    def _loop(self):
        while not self._stop.wait(0.01):
            self._call(next(self._seeds))
            self.answered += 1


def good_traffic(server):
    return Traffic(lambda seed: assert_right(ask(server, seed, do="nap", seconds=0.003), seed))
