"""Loads tables with the real command, and builds a model that looks rows up in one."""

import numpy as np
from click.testing import CliRunner

from opserve_server.cli.main import main
from tests.support.models import build, random, save

KEYS = np.array([2**64 - 1, 7, 0, 2**63 - 1, *range(100, 300)], np.uint64)
ROWS = random(len(KEYS), 4)


def load_table(folder, table, *options, rows=ROWS, keys=KEYS):
    np.save(folder / "rows.npy", rows)
    if keys is not None:
        np.save(folder / "keys.npy", keys)
        options += ("--keys", folder / "keys.npy")
    arguments = ["load-table", folder / "rows.npy", table, *options]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def lookup_model(folder, **options):
    """Gives the rows of the ids `user` back as `y`."""
    save(build("(float[N, K, 4] user) => (float[N, K, 4] y) { y = Identity(user) }"), folder / "model.onnx")
    step = {"op": "kv_lookup", "ids": ["user"], "missing": "zeros", **options}
    return {"source": "model.onnx", "pipeline": [step, {"op": "infer"}]}


def expected_rows(ids, rows=ROWS):
    table = dict(zip(KEYS.tolist(), rows, strict=True))
    return np.array([[table.get(key % 2**64, np.zeros(4)) for key in row] for row in np.asarray(ids).tolist()])
