"""A model's labels, their file, and the bounds of a canary."""

from dataclasses import replace

import pytest

from opserve_protos.metadata import CanaryReport, Outcomes
from opserve_server.base.config.schema import ModelSettings
from opserve_server.base.errors import StartupError
from opserve_server.serving.rollouts.comparison import bound_passed
from opserve_server.serving.rollouts.label_file import change_labels, read_labels
from opserve_server.serving.rollouts.labels import Labels, Trial

# Never edit this: servers have such files on their disks.
FORMAT_1 = """{
  "format": 1,
  "revision": 7,
  "stable": 3,
  "earlier": [
    1
  ],
  "trial": {
    "version": 4,
    "canary_percent": 12.5,
    "shadow_percent": null
  },
  "withdrawn": {
    "2": "it was rolled back"
  }
}
"""


@pytest.mark.parametrize(
    ("labels", "stored", "canary"),
    [
        (Labels(), [1, 2], None),
        (Labels(stable=1), [1], None),
        (Labels(stable=1), [1, 2, 3], 3),
        (Labels(stable=1), [2, 3], None),
        (Labels(stable=3), [1, 3], None),
        (Labels(stable=1, withdrawn={3: "slow"}), [1, 2, 3], None),
        (Labels(stable=1, withdrawn={2: "slow"}), [1, 2, 3], 3),
        (Labels(stable=2, trial=Trial(version=1)), [1, 2, 3], 1),
        (Labels(stable=2, trial=Trial(version=1)), [2, 3], 3),
        (Labels(stable=2).promoting(1, 2), [1, 2], None),
        (Labels(stable=2).rolling_back(1, 2), [1, 2], None),
        (Labels(stable=1, withdrawn={2: "slow"}).trying(Trial(version=2), 1), [1, 2], 2),
        (Labels(stable=1, trial=Trial(version=2)).promoting(2, 1), [1, 2], None),
        (Labels(stable=1, trial=Trial(version=2)).withdrawing(2, "slow"), [1, 2], None),
    ],
)
def test_which_version_is_the_canary(labels, stored, canary):
    assert labels.canary_among(stored) == canary


@pytest.mark.parametrize(
    ("labels", "stored", "fallback"),
    [
        (Labels(), [3], None),
        (Labels(), [1, 2, 3, 4], 2),
        (Labels(earlier=(2, 1)), [1, 2, 3], 1),
        (Labels(earlier=(4,)), [1, 3, 4], 4),
        (Labels(earlier=(1,)), [2, 3], 2),
        (Labels(earlier=(1, 2), withdrawn={2: "slow"}), [1, 2, 3], 1),
        (Labels(withdrawn={2: "slow"}), [2, 3], None),
    ],
)
def test_what_a_rollback_from_version_3_returns_to(labels, stored, fallback):
    assert labels.fallback_among(stored, 3) == fallback


def test_rollbacks_retrace_the_promotions():
    labels = Labels().promoting(1, None).promoting(3, 1).promoting(4, 3)
    for stable, expected in [(4, 3), (3, 1)]:
        labels = labels.rolling_back(labels.fallback_among([1, 2, 3, 4], stable), stable)
        assert labels.stable == expected
    assert (labels.revision, labels.earlier, [*labels.withdrawn]) == (5, (), [4, 3])


def test_a_stored_file_opens_and_is_written_the_same(tmp_path):
    (file := tmp_path / "m.json").write_text(FORMAT_1)
    trial, withdrawn = Trial(version=4, canary_percent=12.5), {2: "it was rolled back"}
    labels = Labels(revision=7, stable=3, earlier=(1,), trial=trial, withdrawn=withdrawn)
    assert read_labels(file) == labels
    change_labels(tmp_path / "new/m.json", labels, replace)
    assert (tmp_path / "new/m.json").read_text() == FORMAT_1


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "cannot read"),
        ("[]", "cannot read"),
        ('{"format": 1, "stable": "a"}', "stable"),
        ('{"format": 2}', "format 2"),
    ],
)
def test_a_file_that_is_not_ours_is_refused(tmp_path, text, complaint):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(StartupError, match=complaint):
        read_labels(tmp_path / "m.json")


def test_servers_that_change_the_labels_at_once_lose_none_of_the_changes(tmp_path, background):
    def withdraw(version):
        change_labels(tmp_path / "m.json", Labels(), lambda labels: labels.withdrawing(version, "slow"))

    for server in [background(withdraw, version) for version in range(8)]:
        server.result()
    assert sorted(read_labels(tmp_path / "m.json").withdrawn) == [*range(8)]


@pytest.mark.parametrize(
    ("stable", "canary", "bound"),
    [
        ((1000, 0, 1), (19, 19, 1), None),
        ((1000, 0, 1), (20, 2, 1), None),
        ((1000, 0, 1), (20, 3, 1), "error_percent"),
        ((1000, 0, 1), (1000, 50, 1), None),
        ((1000, 0, 1), (1000, 51, 1), "error_percent"),
        ((0, 0, 0), (20, 20, 0), "error_percent"),
        # A sound canary has 4 such failures in 20 requests one time in eight.
        ((1000, 100, 1), (20, 4, 1), None),
        ((1000, 100, 1), (20, 10, 1), "error_percent"),
        ((1000, 100, 1), (1000, 160, 1), "error_percent"),
        ((20, 0, 1), (20, 0, 5), None),
        ((20, 0, 10), (20, 0, 21), "latency_ratio"),
        ((19, 0, 10), (20, 0, 21), None),
    ],
)
def test_when_a_canary_is_withdrawn(stable, canary, bound):
    shadows = {"shadow_percent": 0, "compared": 0, "mean_distance": 0, "dropped_shadows": 0}
    report = CanaryReport(canary_percent=10, stable=Outcomes(*stable), canary=Outcomes(*canary), **shadows)
    why = bound_passed(report, ModelSettings())
    assert f"canary_max_{bound} is" in why if bound else not why
