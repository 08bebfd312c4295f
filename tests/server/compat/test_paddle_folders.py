"""Paddle Serving's folders, flags and chains, as far as they need no converter."""

import shlex
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from opserve_server.base.cache import CacheEntry
from opserve_server.base.config.schema import TensorConfig
from opserve_server.base.errors import StartupError
from opserve_server.cli import launcher
from opserve_server.cli.main import main
from opserve_server.compat.formats import FORMATS
from opserve_server.runtime.files import LocalModel
from opserve_server.runtime.signature import tensor_settings
from tests.support.models import assert_same, build, direct, house, random, save
from tests.support.servers import ROOT

CONF = """# From save_model.
feed_var {
  name: "x"
  alias_name: "特征"
  is_lod_tensor: false
  feed_type: 1
  shape: 13
}
fetch_var { name: "fc_0.tmp_1" alias_name: "price" fetch_type: 1 shape: 1 }
"""
DIFFERENCE = "(float[N, 1] {0}, float[N, 1] {1}) => (float[N, 1] out) {{ out = Sub({0}, {1}) }}"


def save_folder(folder, conf, model=None):
    file = save(model or house(), folder / "model.onnx")
    (folder / "serving_server_conf.prototxt").write_bytes(conf if isinstance(conf, bytes) else conf.encode())
    return file


@pytest.mark.parametrize("conf", [CONF, "\ufeff" + CONF.replace("\n", "\r\n")])
def test_the_prototxt_names_inputs_by_name_and_outputs_by_position(pipeline, tmp_path, conf):
    save_folder(tmp_path / "m", conf)
    x = random(2, 13)
    expected = direct(house(), {"x": x})
    assert_same(pipeline(source="m")(特征=x), {"price": expected["y"], "z": expected["z"]})


def test_the_configuration_overrides_the_prototxt_key_by_key(pipeline, tmp_path):
    save_folder(tmp_path / "m", CONF)
    model = pipeline(source="m", inputs={"x": {"check_ids": False}}, outputs={"y": {"alias": "cost"}})
    assert (list(model.inputs), list(model.outputs)) == (["特征"], ["cost", "z"])


@pytest.mark.parametrize(
    ("declared", "stated", "settings"),
    [
        ("N, 3, H, W", "shape: [3, 8, 8]", {"shape": (-1, 3, 8, 8)}),
        ("N, 3, H, W", "shape: 3", {}),
        ("1, 13", "shape: [1, 13]", {"shape": (1, 13)}),
        ("N, 13", "shape: 12", {}),
        ("N, 1", "shape: -1 is_lod_tensor: true", {}),
    ],
)
def test_a_prototxt_shape_fixes_only_what_it_can(tmp_path, caplog, declared, stated, settings):
    model = build(f"(float[{declared}] x) => (float[{declared}] y) {{ y = Neg(x) }}")
    file = save_folder(tmp_path, f'feed_var {{ name: "x" alias_name: "a" {stated} }} fetch_var {{}}', model)
    assert tensor_settings(LocalModel(file, tmp_path, tmp_path, FORMATS), "input", {}) == {
        "x": TensorConfig(alias="a", **settings)
    }
    assert ("using the model's" in caplog.text) == (stated == "shape: 12")


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        (CONF.replace("alias_name", "alias", 1), r'prototxt, at line 4:.*no field named "alias"'),
        (CONF.replace('"x"', '"image"'), r'feeds "image", but the model\'s inputs are "x"'),
        (CONF + "fetch_var {} fetch_var {}", "fetches 3 outputs, but the model has 2"),
        (CONF.replace("fc_0.tmp_1", "z"), 'fetches "z", but outputs are matched by position'),
        (CONF + 'feed_var { name: "x" }', "feeds an input twice"),
        ("", "needs a feed_var and a fetch_var"),
        (CONF.encode("utf-16"), "is not UTF-8 text"),
    ],
)
def test_a_faulty_prototxt_is_named(pipeline, tmp_path, conf, message):
    save_folder(tmp_path / "m", conf)
    with pytest.raises(StartupError, match=message):
        pipeline(source="m")


@pytest.mark.parametrize(
    ("inputs", "sign"), [(("a", "b"), 1), (("z", "b"), -1), (("a", "price"), -1), (("z", "y"), -1)]
)
def test_a_chain_links_by_name_and_then_by_position(pipeline, tmp_path, inputs, sign):
    save_folder(tmp_path / "first", CONF)
    save(build(DIFFERENCE.format(*inputs)), tmp_path / "next.onnx")
    x = random(2, 13)
    first = direct(house(), {"x": x})
    assert_same(pipeline(source="first", chain=["next.onnx"])(特征=x), {"out": sign * (first["y"] - first["z"])})


def test_a_model_can_follow_itself(pipeline, tmp_path):
    save(build("(float[N, 2] x) => (float[N, 2] y) { y = Add(x, x) }"), tmp_path / "twice.onnx")
    x = random(3, 2)
    assert_same(pipeline(source="twice.onnx", chain=["twice.onnx"] * 2)(x=x), {"y": 8 * x})


@pytest.mark.parametrize("takes", ["float[N, 1] x", "float[N, 2] z", "int64[N, 1] z"])
def test_models_that_do_not_fit_are_not_chained(pipeline, tmp_path, takes):
    save(house(), tmp_path / "a.onnx")
    save(build(f"({takes}) => (int64[2] size) {{ size = Shape({takes[-1]}) }}"), tmp_path / "b.onnx")
    with pytest.raises(StartupError, match=r'chain b.onnx after a.onnx: it takes .*, but gets "y" .* its own --model'):
        pipeline(source="a.onnx", chain=["b.onnx"])


@pytest.fixture
def command(monkeypatch):
    """What `opserve serve ARGUMENTS` prints, and the configuration that it would serve, or None."""

    def run(arguments):
        served = [None]

        async def serve(config):
            served.append(config)

        monkeypatch.setattr(launcher, "serve", serve)
        return CliRunner().invoke(main, ["serve", *shlex.split(arguments)], catch_exceptions=False).output, served[-1]

    return run


def test_several_values_chain_and_a_repeated_flag_does_not(command):
    _, config = command("start --model a 'b c' --port 1 --model=d e f --model g")
    assert [(model.name, model.chain) for model in config.models] == [("a", ("b c",)), ("d", ("e", "f")), ("g", ())]


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--max_body_size 536870912", "max_body_size", 2**29),
        ("--batch_infer_size=8", "max_batch_size", 8),
        ("--gpu_ids 1", "device", "gpu:1"),
        ("--device gpu --gpu_ids 2,2", "device", "gpu:2"),
        ("--gpu_ids -1", "device", "cpu"),
        ("--gpu_ids ''", "device", "cpu"),
        ("--op GeneralInferOp --thread 4", "thread", 4),
    ],
)
def test_paddle_flags_are_honoured(command, flags, key, value):
    printed, config = command(f"{flags} --model m")
    assert (printed, (vars(config.server) | vars(config.models[0]))[key]) == ("", value)


def test_each_flag_that_the_migration_page_says_has_no_effect_says_so_and_has_none(command):
    rows = [row.split("|")[1] for row in (ROOT / "docs/paddle.md").read_text().splitlines() if "| No effect" in row]
    flags = [flag.strip(" `") for row in rows for flag in row.split(",")]
    assert len(flags) > 20
    for arguments in (" ".join(flags), " True ".join(flags)):
        printed, config = command(f"--model m {arguments}")
        assert [line.partition(" has no effect here: ")[0] for line in printed.splitlines()] == [
            f"Note: {flag}" for flag in flags
        ]
        assert config == command("--model m")[1]


def test_further_gpus_are_said_to_have_no_effect(command):
    printed, config = command("--model m --gpu_ids 1,2 3")
    assert "no effect past its first GPU, 1" in printed
    assert config.models[0].device == "gpu:1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use_encryption_model", "--use_encryption_model is not supported"),
        ("--dist_nranks=2", "--dist_nranks is not supported"),
        ("--op GeneralDetectionOp GeneralInferOp", '--op "GeneralDetectionOp" is not supported'),
        ("--device cpu --gpu_ids 0", "give one of them"),
        ("--gpu_ids first", "expected numbers"),
        ("--precision bf16", "expected one of"),
        ("--use_mlk", "No such option"),
        ("stop", "SIGTERM"),
    ],
)
def test_flags_that_cannot_be_ignored_are_refused(command, flags, message):
    printed, config = command(f"{flags} --model m")
    assert message in printed
    assert config is None


class TestCache:
    @pytest.fixture(autouse=True)
    def _own_cache(self, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        self.folder = tmp_path

    def entry(self, weights, converter="c-1.0"):
        (self.folder / "weights").write_text(weights)
        return CacheEntry(converter, [self.folder / "weights"], max_bytes=8)

    def store(self, weights):
        (self.folder / "result").mkdir(exist_ok=True)
        (self.folder / "result/model.onnx").write_text(weights * 4)
        self.entry(weights).store(self.folder / "result")

    def restored(self, *key):
        into = self.folder / f"restored-{len(list(self.folder.iterdir()))}"
        found = self.entry(*key).restore(into)
        assert into.exists() == found
        return (into / "model.onnx").read_text() if found else None

    def test_an_entry_is_for_one_content_and_one_converter(self):
        self.store("a")
        assert [self.restored("a"), self.restored("b"), self.restored("a", "c-1.0.1")] == ["aaaa", None, None]

    def test_a_damaged_entry_is_replaced(self):
        self.store("a")
        next(self.folder.glob("cache/**/model.onnx")).write_text("aaab")
        assert self.restored("a") is None
        self.store("a")
        assert self.restored("a") == "aaaa"

    def test_it_keeps_to_its_size(self):
        for weights in "abc":
            self.store(weights)
        assert len(list(self.folder.glob("cache/**/model.onnx"))) == 2
        assert self.restored("c") == "cccc"

    def test_one_that_cannot_be_written_only_warns(self, caplog):
        (self.folder / "cache").touch()
        self.store("a")
        assert "cannot cache" in caplog.text
        assert self.restored("a") is None


def test_a_conversion_cannot_connect():
    code = """
import socket, sys
from opserve_server.convert.offline import leave_the_network
address = "127.0.0.1", int(sys.argv[1])
socket.socket().connect(address)
print("connected")
leave_the_network()
socket.socket().connect(address)
"""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        child = subprocess.run([sys.executable, "-c", code, port], capture_output=True, text=True)
    assert child.stdout == "connected\n"
    assert "a conversion has no network" in child.stderr
