"""The decisions that are plain functions."""

from pathlib import Path

import pytest

from opserve_protos.errors import Overloaded
from opserve_server.base.config.schema import ModelConfig, VersionPolicy
from opserve_server.serving.models.version_policy import default_version, versions_to_keep
from opserve_server.serving.scheduling.queue import Isolation, Job, Queue

LATEST, LATEST_2, ALL = VersionPolicy(latest=1), VersionPolicy(latest=2), VersionPolicy()


@pytest.mark.parametrize(
    ("policy", "stored", "states", "kept"),
    [
        (LATEST, [1, 2, 10], {}, {10}),
        (LATEST, [1, 2], {1: "ready"}, {1, 2}),
        (LATEST, [1, 2], {1: "ready", 2: "loading"}, {1, 2}),
        (LATEST, [1, 2], {1: "ready", 2: "ready"}, {2}),
        (LATEST, [1, 2], {2: "failed"}, {1, 2}),
        (LATEST, [1, 2, 3], {1: "ready", 2: "loading"}, {1, 3}),
        (LATEST, [1, 2, 3], {1: "ready", 2: "failed", 3: "ready"}, {3}),
        (LATEST, [2], {1: "ready", 2: "failed"}, {1, 2}),
        (LATEST, [1], {2: "ready"}, {1, 2}),
        (LATEST, [], {2: "ready"}, set()),
        (LATEST_2, [1, 2, 3], {3: "failed"}, {1, 2, 3}),
        (LATEST_2, [1, 2], {1: "failed", 2: "ready"}, {1, 2}),
        (ALL, [1, 3], {1: "ready", 2: "ready", 3: "ready"}, {1, 3}),
        (VersionPolicy(listed=(1, 5)), [1, 2], {}, {1}),
        (VersionPolicy(listed=(1,)), [2], {1: "ready"}, set()),
    ],
)
def test_which_versions_are_kept(policy, stored, states, kept):
    assert versions_to_keep(policy, stored, states) == kept


@pytest.mark.parametrize(
    ("current", "serving", "stored", "compatible", "default"),
    [
        (None, [], [1], [], None),
        (None, [1, 2], [1, 2], [], 2),
        (1, [1, 2], [1, 2], [2], 2),
        (1, [1, 2], [1, 2], [], 1),
        (1, [1, 2, 3], [1, 2, 3], [2], 2),
        (1, [1, 2], [2], [], 2),
        (2, [1, 2], [1], [], 1),
        (2, [2], [1], [], 2),
    ],
)
def test_which_version_is_the_default(current, serving, stored, compatible, default):
    assert default_version(current, serving, stored, compatible.__contains__) == default


def test_the_default_is_kept_beside_a_newer_version_that_did_not_replace_it():
    assert versions_to_keep(LATEST, [1, 2], {1: "ready", 2: "ready"}, default=1) == {1, 2}


def queue_of(count, **settings):
    queue = Queue(ModelConfig(name="m", base_dir=Path(), **settings))
    jobs = [Job(None, None, 1, arrived_at=0) for _ in range(count)]
    for job in jobs:
        queue.admit(job)
    return queue, jobs


def test_once_a_wait_runs_out_the_queue_takes_only_what_fits_in_one():
    queue, jobs = queue_of(4)
    queue.take(3)
    queue.admit(Job(None, None, 1, arrived_at=20))
    assert [job for job, _ in queue.expire(now=30)] == jobs[3:]
    for _ in range(2):
        queue.admit(Job(None, None, 1, arrived_at=30))
    with pytest.raises(Overloaded, match="more waiting than it can run in 30 s"):
        queue.admit(Job(None, None, 1, arrived_at=30))


def test_faults_restart_a_wait_but_not_for_ever():
    queue, _ = queue_of(1)
    for now in range(1, 30):
        queue.excuse_waits(now)
    assert (len(queue.expire(now=35)), len(queue.expire(now=36))) == (0, 1)


def test_a_rerun_goes_first_and_by_itself():
    queue, jobs = queue_of(4)
    for job in queue.take(2):
        queue.rerun(job, Isolation.NOTHING)
    assert [queue.take(9) for _ in range(3)] == [jobs[:1], jobs[1:2], jobs[2:]]
