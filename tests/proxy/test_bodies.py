"""A body's objects are counted before any is built."""

import json
import tracemalloc

import pytest

from opserve_protos.errors import InvalidArgument
from opserve_proxy.bodies import parse_object


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_too_many_samples_are_refused_in_memory_near_the_bodys_size(encoding):
    body = json.dumps({"note": "\\", "feed": [{"x": [1, 2, 3, 4]}] * 200_000}).encode(encoding)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidArgument, match=r"has 200001 JSON objects.* 65536 rows"):
            parse_object(body, "")
        assert tracemalloc.get_traced_memory()[1] < 3 * len(body)
    finally:
        tracemalloc.stop()


def test_braces_in_text_are_not_objects():
    document = {"feed": {"words": ["\\", '"{' * 300_000]}}
    assert parse_object(json.dumps(document).encode(), "") == document
