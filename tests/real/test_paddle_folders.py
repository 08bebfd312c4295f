"""Real Paddle models, through the real converters, against what Paddle itself computes."""

import json
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from opserve_server.base.errors import StartupError
from opserve_server.compat.paddle.format.export import pack
from tests.support.docs import code_blocks, run_block
from tests.support.fit_a_line import CONVERTERS, HOUSE, PRICE
from tests.support.models import VOCABULARY, assert_same
from tests.support.servers import FREE_PORTS, ROOT, Server, wait_until, write_config

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]
LAYOUTS = ("fit_a_line", "packed", "pair_pdmodel", "pair_json", "bert_seq20_model", "per_word")


@pytest.fixture(scope="module")
def exports(fit_a_line, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    script = Path(__file__).with_name("paddle_exports.py")
    for environment in ("paddle-2", "extras-3.11"):
        subprocess.run([ROOT / ".tools" / environment / "bin/python", script, folder], check=True)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY))
    shutil.copytree(fit_a_line, folder / "fit_a_line")
    (folder / "packed").mkdir()
    shutil.copy(folder / "pair_pdmodel/inference.pdmodel", folder / "packed/__model__")
    shutil.copy(folder / "pair_pdmodel/inference.pdiparams", folder / "packed/__params__")
    return folder


@pytest.fixture(scope="module", params=["3.12", pytest.param("3.11", marks=pytest.mark.release)])
def server(request, exports):
    """Every export, each under its folder's name, on one converter. `server.options` start another on its cache."""
    models = {name: {"source": name, "optional": True} for name in (*LAYOUTS, "gamma_pdmodel", "gamma_json")}
    models["probabilities"] = {"source": "probabilities", "pipeline": [{"op": "infer"}, {"op": "classify"}]}
    env = {"XDG_CACHE_HOME": str(exports / f"cache-{request.param}")}
    command = CONVERTERS[request.param]
    server = Server("serve", *FREE_PORTS, "--config", write_config(exports, models), command=command, env=env)
    server.python, server.options = request.param, {"command": command, "env": env}
    try:
        server.ready(360)
        wait_until(lambda: all(status.state != "loading" for status in server.statuses().values()), 200)
        yield server
    finally:
        server.stop()


@pytest.fixture
def quick(tmp_path):
    """Options for `serve` and `launch`: the converter that starts quickly, and an empty cache."""
    return {"command": CONVERTERS["3.12"], "env": {"XDG_CACHE_HOME": str(tmp_path / "cache")}}


def paddles_own(exports, name):
    record = json.loads((exports / f"{name}.expected").read_text())
    return record["feed"], record["outputs"]


def price(server, name="uci_housing_model"):
    [[value]] = server.predict(name, [{"x": HOUSE}], ["price"]).result["price"]
    return value


def raise_prices_by_100(folder):
    file = folder / "fc_0.b_0"
    [before] = struct.unpack("<f", file.read_bytes()[-4:])
    file.write_bytes(file.read_bytes()[:-4] + struct.pack("<f", before + 100))


def test_the_migration_pages_first_example_gives_the_published_price(server, launch, fit_a_line):
    commands, curl = code_blocks("docs/paddle.md", "sh")[:2]
    arguments = commands.splitlines()[-1].split()[1:]
    uci = launch(*arguments, *FREE_PORTS, cwd=fit_a_line.parent, **server.options).ready()
    assert json.loads(run_block(["sh", "-c"], curl, uci)) == {"result": {"price": [[PRICE]]}}
    assert "converting" in server.log
    assert "converting" not in uci.log


@pytest.mark.parametrize("name", ["pair_pdmodel", "packed"])
def test_a_transformer_with_two_inputs_matches_paddle(server, exports, name):
    feed, outputs = paddles_own(exports, "pair_pdmodel")
    # Both converters keep the program's names and order.
    assert_same(server.predict(name, feed).result, {"save_infer_model/scale_0.tmp_0": outputs["logits"]})
    with server.client(name) as client:
        assert list(client.metadata().inputs) == ["input_ids", "token_type_ids"]


def test_a_paddle_3_export_matches_paddle_or_says_where_to_convert_it(server, exports):
    feed, outputs = paddles_own(exports, "pair_json")
    reply = server.predict("pair_json", feed)
    if server.python == "3.11":
        assert_same(reply.result, {"fetch_name_0": outputs["logits"]})
        assert '2 operators that it uses: "digamma", "lgamma"' in server.predict("gamma_json", feed).error(503)
    else:
        assert "extra on Python 3.11, run `opserve convert" in reply.error(503)


def test_bert_matches_paddle_from_raw_words_and_from_flat_tensors(server, serve, exports):
    feed, outputs = paddles_own(exports, "bert_seq20_model")
    flags = "--model bert_seq20_model --thread 4 --name bert --tokenizer vocab.txt"
    bert = serve(*flags.split(), cwd=exports, **server.options)
    assert_same(bert.predict("bert", [{"words": "Hello worlds!"}, {"words": "你好"}]).result, outputs)
    flat = [{name: np.ravel(rows[row]) for name, rows in feed.items()} for row in (0, 1)]
    assert_same(bert.predict("bert", flat).result, outputs)
    assert_same(server.predict("bert_seq20_model", flat).result, outputs)
    flat[1]["input_ids"][3] = 40
    assert "an id from 0 to 39" in bert.predict("bert", flat).error(400)


def test_a_lod_input_takes_its_steps_as_rows_with_or_without_offsets(server, exports):
    feed, outputs = paddles_own(exports, "per_word")
    assert_same(server.predict("per_word", feed).result, outputs)
    joined = {"words": np.ravel(feed["words"]), "words.lod": [0, 1, 3]}
    for rows in (joined, [{"words": [4]}, {"words": [7, 9]}]):
        assert_same(server.predict("per_word", rows).result, outputs | {"scores.lod": [0, 1, 3]})


def test_classify_adds_no_softmax_to_a_models_own(server, exports):
    feed, outputs = paddles_own(exports, "probabilities")
    assert_same(
        server.predict("probabilities", feed, "scores").result, {"scores": np.max(outputs["score"], 1, keepdims=True)}
    )


def test_two_serving_folders_chain(server, serve, exports):
    chain = serve("--model", "per_word", "probabilities", cwd=exports, **server.options)
    feed, outputs = paddles_own(exports, "per_word")[0], paddles_own(exports, "probabilities")[1]
    assert_same(chain.predict("per_word", feed).result, outputs)
    joined = {"words": np.ravel(feed["words"]), "words.lod": [0, 1, 3]}
    assert_same(chain.predict("per_word", joined).result, outputs | {"score.lod": [0, 1, 3]})


def test_an_operator_that_cannot_be_converted_is_named(server):
    assert '2 operators that it uses: "digamma", "lgamma"' in server.predict("gamma_pdmodel", {"x": [1]}).error(503)


def test_a_converted_folder_needs_no_converter_and_a_paddle_one_says_what_it_needs(
    serve, launch, fit_a_line, fit_a_line_converted
):
    assert not {"__model__", "fc_0.w_0"} & {file.name for file in fit_a_line_converted.iterdir()}
    assert price(serve("--model", fit_a_line_converted)) == PRICE
    assert 'install opserve with its "paddle" extra' in launch("serve", *FREE_PORTS, "--model", fit_a_line).failure()


def test_convert_overwrites_nothing(launch, quick, fit_a_line, fit_a_line_converted, tmp_path):
    assert "is not empty" in launch("convert", fit_a_line, fit_a_line_converted, **quick).failure()
    assert "nothing to convert" in launch("convert", fit_a_line_converted, tmp_path / "out", **quick).failure()


@pytest.mark.release
def test_on_python_3_13_the_extra_installs_and_the_message_says_how_to_convert(
    serve, launch, fit_a_line, fit_a_line_converted, tmp_path
):
    uv, environment = [ROOT / ".venv/bin/uv", "--quiet"], tmp_path / "environment"
    subprocess.run([*uv, "venv", "--python", ROOT / ".tools/3.13/bin/python", environment], check=True)
    subprocess.run([*uv, "pip", "install", "--python", environment, f"{ROOT}[paddle]"], check=True)
    command = [environment / "bin/opserve"]
    message = launch("serve", *FREE_PORTS, "--model", fit_a_line, command=command).failure()
    assert f"on Python 3.11 or 3.12, run `opserve convert {fit_a_line} OUT`" in message
    assert price(serve("--model", fit_a_line_converted, command=command)) == PRICE


@pytest.mark.release
def test_new_weights_wait_for_fluid_time_file(serve, quick, fit_a_line, tmp_path):
    waiting, watched = (shutil.copytree(fit_a_line, tmp_path / name) for name in ("waiting", "watched"))
    (watched / "fluid_time_file").unlink()
    server = serve("--model", waiting, "--model", watched, "--reload-interval", "0.1", **quick)
    new, newer = (pytest.approx(PRICE + rise, abs=1e-4) for rise in (100, 200))
    raise_prices_by_100(waiting)
    raise_prices_by_100(watched)
    wait_until(lambda: price(server, "watched") == new)
    assert price(server, "waiting") == PRICE
    (waiting / "fluid_time_file").touch()
    wait_until(lambda: price(server, "waiting") == new)

    # A folder that was touched too early is tried again as its files arrive.
    weight = (waiting / "fc_0.w_0").rename(tmp_path / "weight")
    raise_prices_by_100(waiting)
    (waiting / "fluid_time_file").touch()
    wait_until(lambda: 'the weight "fc_0.w_0" is missing' in server.log)
    assert price(server, "waiting") == new
    weight.rename(waiting / "fc_0.w_0")
    wait_until(lambda: price(server, "waiting") == newer)


def test_a_restarted_worker_needs_neither_the_folder_nor_the_cache(serve, quick, fit_a_line, tmp_path):
    folder = shutil.copytree(fit_a_line, tmp_path / "models/uci_housing_model/1")
    server = serve("--model-repository", tmp_path / "models", "--reload-interval", "0", **quick)
    wait_until(lambda: "is ready" in server.log.replace("opserve is ready", ""))
    shutil.rmtree(folder)
    shutil.rmtree(tmp_path / "cache")
    [worker] = server.workers()
    worker.kill()
    wait_until(lambda: server.metric("worker_restarts_total"))
    assert price(server) == PRICE


@pytest.mark.parametrize(
    ("model", "file", "damage", "message"),
    [
        (
            "fit_a_line",
            "fc_0.w_0",
            lambda data: data[:-1],
            r"fc_0.w_0 \(77 bytes\) is not a whole file of Paddle weights",
        ),
        ("fit_a_line", "fc_0.w_0", lambda data: b"", r"fc_0.w_0 \(0 bytes\) is not a whole file"),
        (
            "fit_a_line",
            "fc_0.w_0",
            lambda data: data.replace(b"\x10\x0d\x10\x01", b"\x10\x01\x10\x0d"),
            r"\[1, 13\].*needs \[13, 1\]",
        ),
        ("fit_a_line", "__model__", lambda data: data[:3000], "is not a whole Paddle inference program"),
        ("fit_a_line", "__model__", lambda data: data.replace(b"fc_0.b_0", b"../a.b_0"), "lies outside its folder"),
        ("packed", "__params__", lambda data: data * 2, "needs 37 weights, but there are 74"),
        ("packed", "__params__", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("pair_json", "inference.pdiparams", lambda data: data[:-4], "is not a whole file of Paddle weights"),
    ],
)
def test_damaged_files_are_named_before_the_converter_sees_them(exports, tmp_path, model, file, damage, message):
    folder = shutil.copytree(exports / model, tmp_path / model)
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(StartupError, match=message):
        pack(folder / ("inference.json" if model == "pair_json" else "__model__"), tmp_path, lambda path: None)


def test_a_simple_server_application_matches_paddle_from_raw_text(serve, exports, quick, tmp_path):
    shutil.copytree(exports / "pair_pdmodel", tmp_path / "export")
    shutil.copy(exports / "vocab.txt", tmp_path / "export")
    (tmp_path / "server.py").write_text(code_blocks("docs/simple-server.md", "python")[0])
    app = serve("--app", "server:app", cwd=tmp_path, **quick)
    # The second row of the recorded feed.
    body = {"data": {"text": ["你"], "text_pair": ["cafe"]}, "parameters": {"prob_limit": 0}}
    scores = 1 / (1 + np.exp(-np.array(paddles_own(exports, "pair_pdmodel")[1]["logits"][1:])))
    result = app.request("POST", "/models/cls_hierarchical", json.dumps(body)).result
    assert_same(result, {"label": [[0, 1, 2]], "confidence": scores})
