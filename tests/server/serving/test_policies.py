"""The decisions that are plain functions."""

from pathlib import Path

import pytest

from opserve_protos.errors import Overloaded, SendAlone
from opserve_server.base.config.schema import ModelConfig, VersionPolicy
from opserve_server.base.worker_protocol import Capacity
from opserve_server.serving.models.version_policy import default_version, versions_to_keep
from opserve_server.serving.scheduling import retry_policy
from opserve_server.serving.scheduling.queue import Job, Queue, batch_size
from opserve_server.serving.scheduling.retry_policy import Attempt, Failure, Isolation
from opserve_server.serving.workers.worker_handle import ExitReason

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
    jobs = [Job([], "", None, size=1, arrived_at=0) for _ in range(count)]
    for job in jobs:
        queue.admit(job)
    return queue, jobs


def test_once_a_wait_runs_out_the_queue_takes_only_what_fits_in_one():
    queue, jobs = queue_of(4)
    queue.take(3)
    queue.admit(Job([], "", None, size=1, arrived_at=20))
    assert [job for job, _ in queue.expire(now=30)] == jobs[3:]
    for _ in range(2):
        queue.admit(Job([], "", None, size=1, arrived_at=30))
    with pytest.raises(Overloaded, match="more waiting than it can run in 30 s"):
        queue.admit(Job([], "", None, size=1, arrived_at=30))


def test_faults_restart_a_wait_but_not_for_ever():
    queue, _ = queue_of(1)
    for now in range(1, 30):
        queue.restart_waits(now)
    assert (len(queue.expire(now=35)), len(queue.expire(now=36))) == (0, 1)


def test_a_retry_goes_first_and_by_itself():
    queue, jobs = queue_of(4)
    for job in queue.take(2):
        queue.retry(job, Isolation.WORKER)
    assert [queue.take(9) for _ in range(3)] == [jobs[:1], jobs[1:2], jobs[2:]]


def test_a_group_goes_alone_if_the_bytes_of_only_some_members_fit():
    queue, _ = queue_of(1, max_queue_bytes=10)
    with pytest.raises(SendAlone):
        queue.admit(Job([], "", None, 0, size=12, members=4))
    with pytest.raises(Overloaded):
        queue.admit(Job([], "", None, 0, size=40, members=4))


def test_each_member_of_a_group_counts_against_the_queues_size():
    queue, _ = queue_of(1, max_queue_size=4)
    with pytest.raises(SendAlone):
        queue.admit(Job([], "", None, 0, members=4))
    queue.admit(Job([], "", None, 0, members=3))
    assert len(queue) == 4
    with pytest.raises(Overloaded):
        queue.admit(Job([], "", None, 0, members=2))


@pytest.mark.parametrize(
    ("waiting", "idle", "seconds", "size"),
    [(9, 2, None, 1), (1, 8, 0.01, 1), (9, 2, 0.01, 5), (9, 2, 1e-5, 9), (99, 1, 0.02, 5), (9, 1, 5, 1)],
)
def test_a_free_slot_takes_its_share_of_what_waits(waiting, idle, seconds, size):
    assert batch_size(waiting, idle, seconds) == size


ALONE = {"isolation": Isolation.WORKER}


@pytest.mark.parametrize(
    ("reason", "attempt", "verdict"),
    [
        ("CRASHED", Attempt(exits=1, **ALONE), Isolation.WORKER),
        ("CRASHED", Attempt(exits=2), Isolation.WORKER),
        ("CRASHED", Attempt(exits=2, **ALONE), Failure.CRASHES_WORKER),
        ("DEVICE_LOST", Attempt(exits=2, **ALONE), Failure.CRASHES_WORKER),
        ("OUT_OF_MEMORY", Attempt(exits=2, **ALONE), Failure.OUT_OF_MEMORY),
        ("KILLED", Attempt(exits=2, **ALONE), Isolation.WORKER),
        ("KILLED", Attempt(exits=3, **ALONE), Failure.CRASHES_WORKER),
        ("KILLED", Attempt(exits=1, overdue=True, **ALONE), Failure.TIMED_OUT),
        ("KILLED", Attempt(exits=1, overdue=True), Isolation.WORKER),
        ("NODE_LOST", Attempt(exits=1, overdue=True, **ALONE), Isolation.BATCH),
        ("NODE_LOST", Attempt(exits=2, **ALONE), Isolation.WORKER),
        ("NODE_LOST", Attempt(exits=1, begun=True), Failure.STREAM_BROKEN),
        ("CRASHED", Attempt(exits=1, idempotent=False), Failure.NOT_IDEMPOTENT),
    ],
)
def test_what_follows_a_workers_exit(reason, attempt, verdict):
    assert retry_policy.after_exit(ExitReason[reason], attempt) is verdict


@pytest.mark.parametrize(
    ("attempt", "promptly", "verdict"),
    [
        (Attempt(), True, Isolation.BATCH),
        (Attempt(isolation=Isolation.BATCH), True, Failure.TIMED_OUT),
        (Attempt(isolation=Isolation.BATCH), False, Isolation.WORKER),
        (Attempt(isolation=Isolation.BATCH, idempotent=False), False, Failure.TIMED_OUT),
        (Attempt(**ALONE), False, Failure.TIMED_OUT),
    ],
)
def test_what_follows_a_timeout(attempt, promptly, verdict):
    assert retry_policy.after_timeout(attempt, acknowledged_promptly=promptly) is verdict


@pytest.mark.parametrize(
    ("slots", "cores", "running", "idle_cores", "free"),
    [(4, 4, 0, 4, 4), (4, 4, 1, 2, 2), (4, 4, 1, 0, 0), (4, 4, 0, 0, 1), (32, 1, 0, 0, 1), (32, 1, 1, 0, 31)],
)
def test_how_many_slots_a_worker_has_free(slots, cores, running, idle_cores, free):
    assert Capacity(slots, cores, True).free_slots(running, idle_cores) == free
