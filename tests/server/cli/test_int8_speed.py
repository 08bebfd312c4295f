import re

import pytest

from opserve_server.cli.int8_speed import Cost, verdict
from tests.support.models import build, random, save


@pytest.mark.parametrize(
    ("int8", "key", "text"),
    [
        (Cost(3, 2), "speed", r"int8 is 2.0 times as fast .* 3 ms of CPU time against 5 ms, and 2 ms against 4 ms"),
        (Cost(3, 3.9), "warning", r"int8 is no faster .* 3.9 ms against 4 ms .* without --precision int8"),
        (Cost(9, 8), "warning", r"int8 is no faster .* 9 ms of CPU time against 5 ms"),
    ],
)
def test_the_verdict_follows_the_cost_under_load_and_gives_the_figures(int8, key, text):
    row = verdict(int8, Cost(5, 4))
    assert row[0] == key
    assert re.match(text, row[1])


def test_check_times_int8_against_fp32(launch, tmp_path):
    model = build("(float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=random(8, 8))
    file = save(model, tmp_path / "model/model.onnx")
    check = launch("check", "--model", file, "--precision", "int8", env={"XDG_CACHE_HOME": str(tmp_path)})
    assert check.process.wait(90) == 0
    assert re.search(r"fp32 on this machine: a request takes [\d.]+ ms of CPU time against [\d.]+ ms", check.log)
