"""Which requests the proxy refuses unread."""

import pytest

from opserve_proxy.floods import Floods, Refusal

REFUSAL = Refusal(covers=lambda body: body == b"alike", repeat=None)


@pytest.fixture
def floods():
    floods = Floods()
    with floods.answering("/full"):
        yield floods


def refuse(floods, times, every_s=0):
    for number in range(times):
        floods.note("/full", REFUSAL, number * every_s)


def outcomes(floods, count, path="/full", body=b"alike", now=0):
    """An x for each request that is refused, and a dot for each that is let in."""
    return "".join("x" if floods.refusal_for(path, body, now) else "." for _ in range(count))


@pytest.mark.parametrize(
    ("refusals", "expected"), [(15, "." * 20), (16, "xxxxxxx............."), (100, "xxxxxxx.xxxxxxx.xxxx")]
)
def test_only_a_flood_is_refused_and_never_all_of_it(floods, refusals, expected):
    refuse(floods, refusals)
    assert outcomes(floods, 20) == expected


def test_refusals_far_apart_are_no_flood(floods):
    refuse(floods, 100, every_s=0.5)
    assert outcomes(floods, 3, now=49.5) == "..."


@pytest.mark.parametrize("difference", [{"path": "/other"}, {"body": b"another version"}, {"now": 0.5}])
def test_a_flood_spares_other_requests(floods, difference):
    refuse(floods, 100)
    assert (outcomes(floods, 3, **difference), outcomes(floods, 3)) == ("...", "xxx")


def test_a_flood_is_over_when_no_request_is_left_to_wait_for():
    floods = Floods()
    with floods.answering("/full"):
        with floods.answering("/full"):
            refuse(floods, 100)
        assert outcomes(floods, 1) == "x"
    assert outcomes(floods, 1) == "."
