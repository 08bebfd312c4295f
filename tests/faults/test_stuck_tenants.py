"""Models that hang in the shared worker while no caller is waiting on them there."""

import asyncio
import os

import numpy as np
import psutil
import pytest

from opserve_protos.messages import Request
from opserve_server.base.config.schema import Config, ModelConfig, ModelSettings, ServerSettings, StepConfig
from opserve_server.base.processes import Child
from opserve_server.cli.wiring import open_manager
from opserve_server.serving.workers import shared_process, supervisor
from tests.support import models

X = models.random(1, 13)
STUCK = """
import sys, time
from pathlib import Path
from opserve_server.ops import Op

class Stuck(Op):
    shares_process = True

    def __init__(self, setup):
        if setup.settings.name == "loading" and sys.argv[0].endswith("shared.py"):
            time.sleep(600)

    def run(self, inputs, ctx):
        if started := ctx.parameters.get("started"):
            Path(started).touch()
            time.sleep(600)
        return {}
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "stuck-1.dist-info").mkdir()
    (tmp_path / "stuck-1.dist-info/entry_points.txt").write_text("[opserve.ops]\nstuck = stuck:Stuck\n")
    (tmp_path / "stuck.py").write_text(STUCK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    source = str(models.save(models.house(), tmp_path / "model.onnx"))
    steps = StepConfig(op="stuck"), StepConfig(op="infer")
    names = "running", "loading"
    stuck = tuple(ModelConfig(name=name, base_dir=tmp_path, source=source, pipeline=steps) for name in names)
    return Config(
        server=ServerSettings(memory_budget=2**34, state_dir=str(tmp_path)), models=stuck, shared=ModelSettings()
    )


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def test_a_model_that_hangs_cannot_stay_in_the_shared_worker(config, tmp_path, monkeypatch):
    async def main():
        async with open_manager(config) as manager:
            await manager.loader.load()
            [shared] = (psutil.Process(pid) for pid, module in Child.running.items() if module.endswith("shared"))
            hang = Request("running", inputs={"x": X}, parameters={"started": str(tmp_path / "started")})
            caller = asyncio.create_task(manager.predict(hang))
            await until((tmp_path / "started").exists)
            caller.cancel()
            manager.loader.drop("running")
            await until(lambda: not shared.is_running())

            monkeypatch.setattr(supervisor, "_SHARED_LOAD_S", 2)
            answer = await manager.predict(Request("loading", inputs={"x": X}))
            np.testing.assert_allclose(answer.outputs["y"], models.direct(models.house(), {"x": X})["y"], rtol=1e-4)

    monkeypatch.setattr(shared_process, "_LINGER_S", 0.1)
    asyncio.run(asyncio.wait_for(main(), 90))
