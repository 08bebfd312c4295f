"""Holds the servers of one part of the benchmark, and times them in turn."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from benchmarks.contenders import Sample
from benchmarks.processes import Running
from benchmarks.report import Comparison, Results

Settings = Mapping[str, object]


class _Started(Protocol):
    @property
    def server(self) -> Running: ...


_Server = TypeVar("_Server", bound=_Started)


class Row(NamedTuple):
    """Names the two runs of a Comparison."""

    title: str
    own: str
    other: str
    target: float | None = None
    caveat: str = ""
    by_first_token: bool = False


@dataclass
class Bench:
    """All servers are paused except the one being timed."""

    rounds: int
    seconds: int
    llama_server: Path
    results: Results
    _stack: ExitStack = field(default_factory=ExitStack)
    _runs: dict[str, Callable[[], Sample]] = field(default_factory=dict)
    _memory_mb: dict[str, float] = field(default_factory=dict)

    @contextlib.contextmanager
    def part(self) -> Iterator[None]:
        self._runs, self._memory_mb = {}, {}
        with self._stack:
            yield

    def start(self, starting: AbstractContextManager[_Server]) -> _Server:
        """It stays, paused, until the part ends."""
        return _start(self._stack, starting)

    def start_best(
        self,
        title: str,
        trials: Sequence[Settings],
        starting: Callable[[Settings], AbstractContextManager[_Server]],
        score: Callable[[_Server], float],
    ) -> _Server:
        """Start a peer with each of the settings, and keep the one that scores highest."""
        tried = []
        for settings in trials:
            stack = self._stack.enter_context(ExitStack())
            peer = _start(stack, starting(settings))
            with peer.server.resumed():
                tried.append((score(peer) if len(trials) > 1 else 0, settings, peer, stack))
        *losers, (_, settings, best, _) = sorted(tried, key=lambda trial: trial[0])
        for *_, stack in losers:
            stack.close()
        self.results.facts[f"Best settings of {title}"] = ", ".join(f"{key} {value}" for key, value in settings.items())
        return best

    def add(self, name: str, run: Callable[[], Sample], server: Running | None = None) -> None:
        """`compare` calls `run` once in each round."""

        def timed() -> Sample:
            if server is None:
                return run()
            with server.resumed():
                sample = run()
            self._memory_mb[name] = server.memory_mb()
            return sample

        self._runs[name] = timed

    def compare(self, *rows: Row) -> dict[str, list[Sample]]:
        samples: dict[str, list[Sample]] = {name: [] for name in self._runs}
        for number in range(self.rounds):
            # Every other round runs backwards, so that a drift in the machine favours nobody.
            for name in list(self._runs)[:: -1 if number % 2 else 1]:
                samples[name].append(self._runs[name]())
        for title, own, other, target, caveat, by_first_token in rows:
            memory = self._memory_mb.get(own), self._memory_mb.get(other)
            sides = samples[own], samples[other]
            self.results.add(Comparison(title, other, *sides, memory, target, caveat, by_first_token))
        return samples


def _start(stack: ExitStack, starting: AbstractContextManager[_Server]) -> _Server:
    started = stack.enter_context(starting)
    stack.callback(started.server.resume)
    started.server.pause()
    return started
