"""What keys per team cost, on the workload where the server's own work weighs most."""

import dataclasses
import functools
import json
from pathlib import Path

import numpy as np

from benchmarks import measures, workloads
from benchmarks.contenders import ours
from benchmarks.rounds import Bench, Row
from opserve_common.api_keys import key_hash

_TEAMS = 100
_TARGET = 0.97


def bench_keys(bench: Bench, folder: Path) -> None:
    # Single runs differ by far more than the aim allows, so it takes many short rounds.
    work, bench = workloads.tiny(folder), dataclasses.replace(bench, rounds=8 * bench.rounds)
    expected = measures.direct_model(work, 1)(work.samples)
    # The limit is counted, and never reached.
    rights = {"models": ["other-*", work.name], "rate_limit": "10000000/s"}
    teams = {f"team{number}": {"keys": [key_hash(f"key{number}")], **rights} for number in range(_TEAMS)}
    (file := folder / "keys.yaml").write_text(json.dumps({"format": 1, "teams": teams}))
    keyed = dataclasses.replace(bench.start(ours(work, "--keys-file", file)), api_key="key7")
    for name, server in {"keys on": keyed, "no keys": bench.start(ours(work))}.items():
        with server.server.resumed():
            np.testing.assert_allclose(server.answers(), expected, atol=1e-4)
            server.load(1)
        bench.add(name, functools.partial(server.load, 1), server.server)
    bench.compare(Row("Tiny, JSON, keys per team", "keys on", "no keys", _TARGET))
