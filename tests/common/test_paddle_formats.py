"""The parsers of array text and of .npy files, against NumPy's own writers and Python's own reader."""

import ast
import io
import json
import random as stdlib_random
import sys

import numpy as np
import pytest

from opserve_common.paddle import array_text
from opserve_common.paddle.npy import read_npy
from opserve_protos.errors import InvalidArgument
from tests.support.baidu_std import mutated
from tests.support.tensors import any_tensor

DTYPES = ["bool", "int8", "int64", "uint64", "float16", "float32", "float64", "string"]


def parse(text):
    return array_text.parse(text, "x")


def assert_equal(values, array):
    np.testing.assert_array_equal(np.array(values, array.dtype), array, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_numpy_and_we_write_is_read_back(dtype):
    random = np.random.default_rng(5)
    for _ in range(60):
        array = any_tensor(dtype, random, least_size=1)
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
            assert_equal(parse(repr(array)), array)
        assert_equal(parse(array_text.write(array)), array)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.0137, -0.1136", [0.0137, -0.1136]),
        (" 1,2, \r\n", [1, 2]),
        ("1,\N{NO-BREAK SPACE}2", [1, 2]),
        ("[[1 2]\n [3 4]]", [[1, 2], [3, 4]]),
        ("7", 7),
        ("[true, -Infinity]", [True, -np.inf]),
        ("array([], shape=(0, 3), dtype=float64)", []),
        ("array(['a, b', \"it's\"], dtype='<U4')", ["a, b", "it's"]),
        (str(2**63 - 1), 2**63 - 1),
    ],
)
def test_array_text_as_people_type_it(text, values):
    assert repr(parse(text)) == repr(values)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("1,,2", "from character 2"),
        ("[1, 2", "ends before its brackets close"),
        ("array([1]", "ends before its brackets close"),
        ("[1]]", "closes nothing"),
        ("1e999", "not a number that fits float64"),
        ("1_000", "from character 1"),
        (repr(np.arange(2000)), 'cut short by "..."'),
        ("[" * 10**6, "the limit is 32 levels"),
        ("array([1]) * 2", "cannot be read"),
        ("__import__('os').getpid()", "cannot be read"),
    ],
    ids=lambda value: value[:20],
)
def test_other_text_is_refused_with_the_cause(text, cause):
    with pytest.raises(InvalidArgument) as refusal:
        parse(text)
    assert cause in refusal.value.message


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_any_mutation_of_array_text_is_refused_or_read_as_python_reads_it():
    random, compared = stdlib_random.Random(6), 0
    seeds = [json.dumps([[1.5, -2e-3], [30, 4]]), repr(["a\n", "é'"]), repr(np.float32([[1, np.nan], [-2.5, 1e20]]))]
    for _ in range(10_000):
        text = mutated(random.choice(seeds).encode(), random, b"[](),.-+e019 '\"\\xu=\n\0\xff").decode(errors="replace")
        try:
            values = parse(text)
        except InvalidArgument:
            continue
        try:
            expected = ast.literal_eval(text)
        except (SyntaxError, ValueError):
            continue
        if isinstance(expected, list):
            assert values == expected, text
            compared += 1
    assert compared > 500


def saved(array):
    file = io.BytesIO()
    np.save(file, array, allow_pickle=True)
    return file.getvalue()


def test_what_numpy_saves_is_read_back():
    random = np.random.default_rng(7)
    arrays = [any_tensor(dtype, random) for dtype in [*DTYPES[:-1], "complex64"] for _ in range(20)]
    for array in [*arrays, np.asfortranarray(np.arange(6).reshape(2, 3))]:
        assert_equal(read_npy(saved(array)), array)
    assert_equal(read_npy(saved(np.array([1, 2], ">i4"))), np.int32([1, 2]))


def test_a_pickle_is_refused():
    with pytest.raises(ValueError, match="never unpickled"):
        read_npy(saved(np.array([{}], object)))


def test_any_mutation_of_a_npy_file_is_refused_or_has_the_values_that_it_holds():
    random, good, read = stdlib_random.Random(8), saved(np.arange(6, dtype=np.int16).reshape(2, 3)), 0
    for _ in range(3000):
        file = mutated(good, random, b"0123456789, ()'<>iO\n")
        try:
            array = read_npy(file)
        except ValueError:
            continue
        assert sorted(array.tobytes()) == sorted(file[len(file) - array.nbytes :])
        read += 1
    assert 100 < read < 2000
