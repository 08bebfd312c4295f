"""The keys file, the command that adds to it, and the rate limit."""

import hashlib

import pytest
from click.testing import CliRunner

from opserve_server.base.config.access import check_access
from opserve_server.base.config.keys_file import Rate, Team, read_teams
from opserve_server.base.config.schema import ServerSettings
from opserve_server.base.errors import StartupError
from opserve_server.cli.main import main
from opserve_server.serving.callers.rate_limit import TokenBucket

HASH = "sha256:" + "ab" * 32
PLAIN = f"format: 1\nteams:\n  a:\n    keys:\n    - {HASH}  # Ann's\n    models: [m]\n"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.yaml"


@pytest.mark.parametrize(
    "contents",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("ab", "AB").rstrip().encode(),
        f"format: 1\nteams: {{a: {{keys: {HASH}, models: m}}}}".encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(file, contents):
    file.write_bytes(contents)
    assert read_teams(file) == [Team("a", (HASH,), ("m",))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must start with `format: 1`"),
        ("format: 2", "this opserve reads 1"),
        (PLAIN.replace(HASH, "SECRET"), r'teams.a.keys\[0\] is not "sha256:"'),
        ("format: 1\nteams: {a: SECRET}", "must have `keys` and `models`"),
        (PLAIN.replace("models", "model"), 'did you mean "models"'),
        (PLAIN.replace("    models: [m]\n", ""), 'lacks the key "models"'),
        (PLAIN + "    rate_limit: 100", "such as 100/s"),
        (PLAIN + "    rate_limit: 0/s", "such as 100/s"),
        (PLAIN + "    burst: 5", "needs a rate_limit"),
        (PLAIN + f"  b: {{keys: {HASH}, models: m}}", "have the same key"),
        (PLAIN + "  a: {keys: [], models: m}", "given twice"),
        (PLAIN.replace("a:", "a b:"), "a team is named"),
        (PLAIN.replace("[m]", "m, n"), "expected a list"),
        (PLAIN.replace("[m]", "[\u201cm*\u201d]"), "with plain quotes"),
        (PLAIN.replace("[m]", "*"), "in quotes"),
        (PLAIN + f"    opserve_{'SECRET':x<43}: Ann", "unknown key"),
    ],
)
def test_a_fault_is_named_and_shows_no_key(file, text, message):
    file.write_text(text, "utf-8")
    with pytest.raises(StartupError, match=message) as fault:
        read_teams(file)
    assert "SECRET" not in str(fault.value)


def test_only_a_star_is_special_in_a_models_name():
    team = Team("a", (), ("bert", "re*", "a[1]?"))
    assert list(filter(team.may_call, ["bert", "bert2", "Bert", "rerank", "are", "a1x", "a[1]?"])) == [
        "bert",
        "rerank",
        "a[1]?",
    ]
    assert not Team("a", (), ()).may_call("")


@pytest.mark.parametrize("setting", [{"brpc_port": 0}, {"remote_admin": True}])
def test_a_setting_that_would_get_round_the_keys_is_refused(file, setting):
    file.write_text(PLAIN)
    with pytest.raises(StartupError, match="cannot go with --keys-file"):
        check_access(ServerSettings(keys_file=str(file), **setting))


def new_key(*arguments):
    result = CliRunner().invoke(main, ["new-key", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return f"sha256:{hashlib.sha256(result.stdout.strip().encode()).hexdigest()}", result.stderr


def test_the_command_prints_a_key_and_an_entry_that_is_a_whole_file(file):
    hashed, entry = new_key("no", "--model", "*", "--admin", "--rate-limit", "600/min", "--burst", 9)
    file.write_text(entry)
    assert read_teams(file) == [Team("no", (hashed,), ("*",), True, Rate(600, 60), 9)]


@pytest.mark.parametrize("keys", [f"\n    - {HASH}", f" ['{HASH}']", f" {HASH}", " []", ""])
def test_the_command_adds_teams_and_keys_and_keeps_comments(file, keys):
    file.write_text(f"# Ours\nformat: 1\nteams:\n  a:\n    keys:{keys}\n    models: [m]")
    (second, _), (other, _) = new_key("a", "--keys-file", file), new_key("b", "--model", "n", "--keys-file", file)
    assert read_teams(file) == [
        Team("a", (second, HASH) if HASH in keys else (second,), ("m",)),
        Team("b", (other,), ("n",)),
    ]
    assert file.read_text().startswith("# Ours\n")


def test_the_command_fills_an_empty_file_and_keeps_its_mode(file):
    file.touch(0o600)
    hashed, _ = new_key("a", "--model", "m", "--keys-file", file)
    assert read_teams(file) == [Team("a", (hashed,), ("m",))]
    assert file.stat().st_mode & 0o777 == 0o600


def test_the_bucket_refills_up_to_its_burst():
    bucket = TokenBucket(Rate(120, 60), 4, 0)
    # The count, the time, and the wait.
    for count, now, wait_s in [
        (3, 0, 0),
        (2, 0, 0.5),
        (1, 0, 0),
        (1, 0.25, 0.25),
        (1, 0.5, 0),
        (4, 99, 0),
        (1, 99, 0.5),
    ]:
        assert bucket.take(count, now) == wait_s
