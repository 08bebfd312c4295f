"""`kv_lookup` with a table in a file, and `opserve load-table`."""

import struct

import numpy as np
import pytest

from opserve_protos.errors import InvalidArgument
from opserve_server.base.errors import StartupError
from tests.support.models import assert_same, build, random, save
from tests.support.tables import KEYS, ROWS, expected_rows, load_table, lookup_model

IDS = np.array([[7, 7, 8, -1], [0, 2**63 - 1, 299, -2]])


@pytest.fixture
def table(tmp_path):
    assert load_table(tmp_path, tmp_path / "users.kv").output.startswith("Loaded 204 rows of 4 values")
    return tmp_path / "users.kv"


@pytest.fixture
def lookup(pipeline, tmp_path):
    return lambda: pipeline(**lookup_model(tmp_path, table="users.kv"))


def test_ids_give_their_rows_or_zeros_whatever_shares_the_batch(table, lookup):
    model = lookup()
    table.write_bytes(b"")
    feeds = [IDS, np.zeros((1, 2**20 + 1), np.int64), IDS[:1, ::-1], IDS[:, :0]]
    first, huge, last, empty = model.run_batch([{"user": ids} for ids in feeds])
    np.testing.assert_array_equal(first["y"], expected_rows(IDS))
    np.testing.assert_array_equal(last["y"], expected_rows(IDS[:1, ::-1]))
    assert empty["y"].shape == (2, 0, 4)
    assert isinstance(huge, InvalidArgument)
    assert "the limit is 1048576" in huge.message


def test_by_default_an_id_that_is_not_in_the_table_fails_its_request_alone(table, pipeline, tmp_path):
    model = pipeline(**lookup_model(tmp_path, table="users.kv", missing=None))
    unknown, known = model.run_batch([{"user": IDS}, {"user": IDS[:, :2]}])
    assert isinstance(unknown, InvalidArgument)
    assert 'input "user"[0][2] is the id 8, which is not in the table' in unknown.message
    np.testing.assert_array_equal(known["y"], expected_rows(IDS[:, :2]))


def test_rows_of_different_lengths_come_back_with_their_offsets(table, lookup):
    result = lookup()(**{"user": IDS[0], "user.lod": np.array([0, 1, 4])})
    assert_same(result, {"y": expected_rows(IDS)[0], "y.lod": [0, 1, 4]})


def test_8_bit_rows_are_within_half_a_step(tmp_path, lookup):
    rows = np.concatenate([random(50, 4), [[2.5] * 4, [-3e38, 3e38, 0, 1]]])
    load_table(tmp_path, tmp_path / "users.kv", "--bits", 8, rows=rows, keys=None)
    found = lookup()(user=np.arange(52)[np.newaxis])["y"][0]
    assert (abs(found - rows).max(1) <= np.ptp(rows, axis=1) / 510 * 1.001).all()
    assert (tmp_path / "users.kv").stat().st_size == 32 + 52 * (8 + 8 + 4)


def test_a_file_in_the_documented_format_is_read(tmp_path, lookup):
    header = b"OPSERVKV" + struct.pack("<HHIQQ", 1, 8, 4, 1, 0)
    (tmp_path / "users.kv").write_bytes(header + struct.pack("<Qff4B", 9, -1, 254, 0, 1, 2, 255))
    assert lookup()(user=np.array([[9]]))["y"].tolist() == [[[-1, 0, 1, 254]]]


@pytest.mark.parametrize("op", ["general_dist_kv_infer", "GeneralDistKVQuantInferOp"])
def test_paddles_op_looks_up_a_column_of_keys_and_runs_the_model(table, pipeline, tmp_path, op):
    text = "(float[N, 4] dense, float[N, 4] user) => (float[N, 4] y) { y = Add(dense, user) }"
    save(build(text), tmp_path / "ctr.onnx")
    reader = {"op": "GeneralReaderOp", "inputs": {"dense": None, "user": {"dtype": "uint64", "shape": [-1, 1]}}}
    model = pipeline(pipeline=[reader, {"op": op, "source": "ctr.onnx", "table": "users.kv", "ids": "user"}])
    assert_same(model(dense=ROWS[5:8], user=KEYS[:3, np.newaxis]), {"y": ROWS[5:8] + ROWS[:3]})
    assert_same(model(dense=ROWS[:1], user=np.uint64([[8]])), {"y": ROWS[:1]})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-1], "has 4927 bytes, but its 204 rows take 4928"),
        (lambda data: data[:8] + b"\2" + data[9:], "has table format 2, and this opserve reads 1"),
        (lambda data: b"", "is not an opserve table"),
    ],
)
def test_a_spoilt_table_is_refused(table, lookup, spoil, cause):
    table.write_bytes(spoil(table.read_bytes()))
    with pytest.raises(StartupError, match=cause):
        lookup()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"rows": ROWS[0]}, "expected numbers of shape [rows, width]"),
        ({"rows": np.array([[{}]])}, "is not a whole .npy file of numbers"),
        ({"rows": np.array([[1], [1e39]]), "keys": None}, "row 1 of"),
        ({"keys": KEYS.astype(float)}, "expected 204 integers"),
        ({"rows": ROWS[:3], "keys": [5, 6, 5]}, "has the key 5 at both [0] and [2]"),
    ],
)
def test_a_load_that_fails_says_why_and_leaves_the_old_table(table, tmp_path, source, cause):
    before = table.read_bytes()
    result = load_table(tmp_path, table, **source)
    assert result.exit_code == 1
    assert cause in result.output
    assert table.read_bytes() == before
    assert not list(tmp_path.glob(".*"))


def test_a_load_replaces_no_file_but_a_table(tmp_path):
    result = load_table(tmp_path, tmp_path / "keys.npy")
    assert "is not an opserve table, so it is not replaced" in result.output
    np.testing.assert_array_equal(np.load(tmp_path / "keys.npy"), KEYS)
