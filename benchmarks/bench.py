"""Compares opserve with its peers in interleaved rounds, and writes the figures into docs/performance.md."""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from benchmarks import generation_parts, llama, serving_parts
from benchmarks.report import Results, publish
from benchmarks.rounds import Bench

# The blocks of figures in the docs, each with its parts.
_BLOCKS = {"serving": serving_parts.PARTS, "generation": generation_parts.PARTS}
_ROUNDS = {"serving": 5, "generation": 3}
_SECONDS = 3


def main() -> None:
    options, failed = _options(), False
    for block, parts in _BLOCKS.items():
        chosen = {name: part for name, part in parts.items() if not options.only or {block, name} & {*options.only}}
        if not chosen:
            continue
        rounds, results = options.rounds or _ROUNDS[block], Results(block)
        bench = Bench(rounds, options.seconds, options.llama_server.absolute(), results)
        ended = [_run(name, part, bench) for name, part in chosen.items()]
        failed |= not all(ended)
        print(results.markdown(), flush=True)
        if sum(ended) == len(parts) and rounds >= _ROUNDS[block] and options.seconds >= _SECONDS:
            publish(results)
    sys.exit("A part failed, so its block was not written into the docs." if failed else 0)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        choices=[name for block, parts in _BLOCKS.items() for name in (block, *parts)],
        action="append",
        help="run some blocks or parts; only a whole block, at full length, is written into the docs",
    )
    parser.add_argument("--rounds", type=int, help="5 for serving and 3 for generation, unless given")
    parser.add_argument("--seconds", type=int, default=_SECONDS, help="how long each run under wrk lasts")
    parser.add_argument("--llama-server", type=Path, default=llama.INSTALLED, help="another build of that program")
    return parser.parse_args()


def _run(name: str, part: Callable[[Bench, Path], None], bench: Bench) -> bool:
    """Whether it ended well. One that fails does not cost us the figures of the others."""
    began = time.monotonic()
    try:
        with tempfile.TemporaryDirectory() as folder, bench.part():
            part(bench, Path(folder))
    except Exception:
        traceback.print_exc()
        return False
    print(f"The {name} part took {time.monotonic() - began:.0f} s.\n", flush=True)
    return True


if __name__ == "__main__":
    main()
