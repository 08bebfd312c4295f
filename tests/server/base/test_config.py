from pathlib import Path

import pytest

from opserve_server.base.config.loading import load_config
from opserve_server.base.errors import StartupError
from opserve_server.base.machine import granted_cores

CLEAN = "format: 1\nserver:\n  port: 8000\nmodels:\n  maison_é:\n    source: model.onnx\n    max_length: 64\n"


@pytest.fixture
def load(tmp_path):
    def from_text(text, **flags):
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "config.yaml", (), (), flags)

    return from_text


def test_flags_override_variables_which_override_the_file(load, monkeypatch):
    assert load(CLEAN).server.port == 8000
    monkeypatch.setenv("OPSERVE_PORT", "8001")
    monkeypatch.setenv("OPSERVE_MAX_LENGTH", "32")
    assert (load(CLEAN).server.port, load(CLEAN).models[0].max_length) == (8001, 32)
    assert load(CLEAN, port="8002").server.port == 8002


def test_a_model_inherits_from_the_server_section_unless_it_has_its_own(load):
    config = load("server: {device: auto}\nmodels: {a: {source: a}, b: {source: b, device: CPU}}")
    assert [model.device for model in config.models] == ["auto", "cpu"]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("8000", '"8000"').replace("format: 1", "format: 1.0"),
        f"---\n{CLEAN}    device:\n# the end",
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(("written", "size"), [("1000", 1000), ("64MiB", 2**26), ("1.5 GB", 1_500_000_000)])
def test_sizes_have_units(load, written, size):
    assert load(CLEAN, max_body_size=written).server.max_body_size == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", 'nothing under "models"'),
        ("- a", "the file is a list"),
        ("format: 2\nfuture: 1", "has format 2; this opserve reads format 1"),
        ("model: {}", 'unknown key "model" (did you mean "models"?)'),
        ("server: {prot: 1}", 'unknown key "prot" in server (did you mean "port"?)'),
        ("server: {port: 70000}", "server.port is 70000"),
        ("server: {device: tpu}", "expected cpu, gpu, gpu:N or auto"),
        ("models:\n\ta: 1", "indented with spaces"),
        ("format:\N{NO-BREAK SPACE}1\nmodels: {}", "line 1 has a no-break space"),
        ("models: {a: {source: a}, a: {source: b}}", '"a" is given twice'),
        ("models: {a: {}}", 'needs a "source"'),
        ("models: {a: {pipeline: [{name: x}]}}", 'models.a.pipeline[0] lacks the key "op"'),
        ("models: {health: {source: a}}", 'cannot be named "health"'),
        ("models: {a/../b: {source: a}}", "not a path in a URL"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_faulty_file_names_the_cause(load, text, cause):
    with pytest.raises(StartupError) as fault:
        load(text)
    assert cause in str(fault.value)


@pytest.mark.parametrize(
    ("source", "name"),
    [("a/b.v2.onnx", "b.v2"), ("a/b/", "b"), ("hf:owner/repo@main/x.onnx", "repo"), ("builtin:example", "example")],
)
def test_a_model_is_named_after_what_the_user_gave(source, name):
    assert load_config(None, [source], (), {}).models[0].name == name


def test_two_models_cannot_share_a_name():
    with pytest.raises(StartupError, match="its own --name"):
        load_config(None, ["a/model.onnx", "b/model.onnx"], (), {})


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "100000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}),
    ],
)
def test_the_default_threads_respect_the_cgroup_quota(tmp_path, cgroup, files):
    contents = {Path("sys/fs/cgroup", name): text for name, text in files.items()} | {"proc/self/cgroup": cgroup}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert granted_cores(tmp_path) == 1
