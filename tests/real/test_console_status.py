"""The console while servers hang, stop, restart and change their versions."""

import contextlib
import json
import re
import shutil

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

from opserve_client import Tls
from opserve_protos.errors import InvalidArgument
from tests.support.browsers import copied_results, field, figure, output, press, unlock
from tests.support.certificates import Authority
from tests.support.models import direct, house, save
from tests.support.servers import free_port, write_config

pytestmark = pytest.mark.real

ROW = list(range(13))
STATUS = "**/v1/console/status"
NO_FIGURE, SOME = "\N{EN DASH}", re.compile("[1-9]")


@contextlib.contextmanager
def suspended(*processes):
    for process in processes:
        psutil.Process(process.pid).suspend()
    try:
        yield
    finally:
        for process in processes:
            psutil.Process(process.pid).resume()


def price(version):
    return direct(house(seed=version), {"x": np.float32([ROW])})["y"]


def expect_outage(page, cause):
    expect(page.locator("#outage")).to_have_text(re.compile(f"^Not up to date: .*{cause}"))
    expect(page.locator(".badge")).to_have_text(["no answer", "unknown"])
    expect(page.locator(".ready")).to_have_count(0)
    expect(figure(page, "Requests")).to_have_text(NO_FIGURE)


@pytest.mark.release
def test_under_tls_behind_a_proxy_it_counts_every_server_and_names_those_that_hang(visit, serve, launch, tmp_path):
    file = save(house(seed=1), tmp_path / "house.onnx")
    first, second = (serve("--no-proxy", "--model", file) for _ in range(2))
    tls = Authority(tmp_path).issue("127.0.0.1")
    flags = ("--upstream", f"{first.grpc},{second.grpc}", "--tls-cert", tls.cert, "--tls-key", tls.key)
    proxy = launch("proxy", "--port", 0, "--proxy-processes", 1, *flags, tls=Tls(tls.ca)).ready()
    page = visit(f"https://{proxy.http}/")
    expect(figure(page, "Requests")).to_have_text("0")
    with first.client("house") as client:
        client.predict({"x": ROW})
    expect(figure(page, "Batch size")).to_have_text("1")
    with second.client("house") as client, pytest.raises(InvalidArgument):
        client.predict({"x": ROW}, fetch=["unheard_of"])
    expect(figure(page, "Errors")).to_have_text(SOME)
    memory = re.search(r"Worker memory\s*([\d.]+) MiB", page.locator(".facts").inner_text())[1]
    assert float(memory) == pytest.approx(proxy.metric("worker_memory_bytes") / 2**20, rel=0.2)
    field(page, "x").fill(str(ROW))
    press(page, "Run")
    np.testing.assert_allclose(json.loads(output(page, "y").inner_text()), price(1), rtol=1e-5)
    copied = copied_results(page, SSL_CERT_FILE=str(tls.ca), CURL_CA_BUNDLE=str(tls.ca))
    np.testing.assert_allclose(copied["y"], price(1), rtol=1e-5)

    with suspended(second.process):
        expect(page.locator(".badge")).to_have_text(["1 of 2 ready", "ready"])
        expect(page.locator("#outage")).to_contain_text(f"{second.grpc} gave no answer")
        with suspended(first.process):
            expect_outage(page, f"{first.grpc} gave no answer")
    expect(page.locator(".badge")).to_have_text(["ready", "ready"])
    expect(page.locator("#outage")).to_be_hidden()


@pytest.mark.release
def test_an_outage_leaves_a_gap_and_a_restart_leaves_the_figures_true(visit, launch, tmp_path):
    save(house(), tmp_path / "house.onnx")
    models = {"house": {"source": "house.onnx", "pipeline": [{"op": "infer"}, {"op": "sample_ops:Obey"}]}}
    config, port = write_config(tmp_path, models, api_key="sesame"), free_port()

    def start():
        return launch("serve", "--port", port, "--grpc-port", 0, "--config", config, api_key="sesame").ready()

    def load(server, seconds):
        """The counts are the same each time, so that none falls to show the restart."""
        assert server.predict("house", {"x": ROW}, parameters={"do": "nap", "seconds": seconds}).result
        server.predict("house", {"x": [1]}).error(400)

    server = start()
    page, locked = (visit(f"http://{server.http}/") for _ in range(2))
    unlock(locked, "guess")
    expect(field(locked, "API key")).to_have_accessible_description(re.compile("refused"))
    unlock(page, "sesame")
    expect(figure(page, "Requests")).to_have_text("0")
    load(server, 0.05)
    expect(figure(page, "Errors")).to_have_text(SOME)

    server.stop()
    expect_outage(page, "cannot reach the server")
    unlock(locked, "sesame")
    expect(field(locked, "API key")).to_have_accessible_description(re.compile("unreachable"))

    page.route(STATUS, lambda route: route.abort())
    server = start()
    load(server, 0.2)
    page.unroute(STATUS)
    expect(locked.get_by_role("heading", level=1)).to_have_text("house")
    expect(figure(page, "Errors")).to_have_text(SOME)
    step = page.get_by_role("listitem").filter(has_text="Obey").locator("strong").inner_text()
    seconds = float(step.split()[0]) / (1000 if step.endswith("ms") else 1)
    assert seconds == pytest.approx(server.metric("step_seconds_sum", step="Obey"), rel=0.05)
    assert field(page, "Requests").locator(".line").get_attribute("d").count("M") >= 2


@pytest.mark.release
def test_it_follows_a_repository_says_which_copy_serves_and_notices_a_proxy_that_hangs(visit, serve, tmp_path):
    folder = tmp_path / "models/house"
    save(house(seed=1), folder / "1/model.onnx")
    save(house(seed=2), tmp_path / "next/model.onnx")
    server = serve("--model-repository", folder.parent, "--reload-interval", 0.2)
    page = visit(f"http://{server.http}/")
    notes = page.locator(".faults")
    field(page, "x").fill(str(ROW))
    (tmp_path / "next").rename(folder / "2")
    expect(field(page, "Versions")).to_have_text("Version 2")
    expect(notes).to_contain_text(re.compile("--version-policy .*version 1"))
    expect(field(page, "x")).to_be_focused()

    shutil.copytree(folder / "2", folder / "v6")
    (folder / "2/model.onnx").write_bytes(b"not a model")
    (folder / "3").mkdir()
    expect(page.locator(".title .badge")).to_have_text("earlier copy")
    for cause in ("v6", "Version 2: .*still serves", "Version 3: "):
        expect(notes).to_contain_text(re.compile(cause))
    np.testing.assert_allclose(copied_results(page)["y"], price(2), rtol=1e-5)
    page.goto(f"http://{server.http}/#model=house&version=1")
    expect(notes).to_contain_text("Version 1 is not loaded")

    page.get_by_role("link", name="Version 2").click()
    with suspended(*server.children("opserve_proxy")):
        expect_outage(page, "gave no answer in 5 s")
    for version in ("1", "2"):
        shutil.rmtree(folder / version)
    expect(notes).to_contain_text("Version 2: its folder is gone")
    shutil.rmtree(folder)
    expect(notes).to_contain_text("has no NAME/VERSION folder; what is loaded keeps serving")
