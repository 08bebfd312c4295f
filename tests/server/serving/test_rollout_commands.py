"""Commands that move labels, and what happens to labels without a command. The manager runs in this process."""

import asyncio
import json

import pytest

from opserve_protos.errors import ServingError, Unavailable
from opserve_protos.messages import Request
from opserve_protos.v1.inference_pb2 import RolloutRequest
from opserve_server.base.config.loading import load_config
from opserve_server.cli.wiring import open_manager
from opserve_server.serving.rpc.inference import InferenceServicer
from tests.support import models


def config_for(folder, **flags):
    for number in (1, 2):
        models.save(models.house(number), folder / f"repository/house/{number}/model.onnx")
    places = {"model_repository": str(folder / "repository"), "state_dir": str(folder / "state")}
    return load_config(None, (), (), places | {"reload_interval": 0.01} | flags)


@pytest.mark.parametrize(
    ("host", "remote_admin", "code"),
    [("127.0.0.1", False, "NOT_FOUND"), ("0.0.0.0", False, "PERMISSION_DENIED"), ("0.0.0.0", True, "NOT_FOUND")],
)
def test_beyond_loopback_the_commands_need_remote_admin(tmp_path, host, remote_admin, code):
    """Nothing listens here. A command that is allowed gets as far as looking for its model."""

    async def main():
        flags = {"host": host, "api_key": "k" * 32, "remote_admin": remote_admin}
        async with open_manager(config_for(tmp_path, **flags)) as manager:
            manager.loader.started = True
            command = RolloutRequest(action="ROLLBACK", model="absent")
            await InferenceServicer(manager, asyncio.Event()).ChangeRollout(command, None)

    with pytest.raises(ServingError) as refusal:
        asyncio.run(main())
    assert refusal.value.code == code


@pytest.mark.slow
def test_a_check_moves_no_label_and_a_command_starts_from_the_saved_ones(tmp_path):
    file = tmp_path / "state/house.json"

    async def main():
        async with open_manager(config_for(tmp_path, canary_percent=10, memory_budget="16GB")) as manager:
            await manager.loader.try_all()
            assert [(status.version, status.label) for status in manager.status().models] == [("2", "")]
            assert not file.parent.exists()
            # Another server's, which this one has not polled for.
            file.parent.mkdir()
            file.write_text('{"format": 1, "revision": 4, "stable": 2, "withdrawn": {"3": "slow"}}')
            await manager.change_rollout(RolloutRequest(action="ROLLBACK", model="house"))

    asyncio.run(asyncio.wait_for(main(), 90))
    saved = json.loads(file.read_text())
    assert (saved["revision"], saved["stable"], [*saved["withdrawn"]]) == (5, 1, ["3", "2"])


@pytest.mark.slow
@pytest.mark.parametrize(("action", "survivor"), [("ROLLBACK", "1"), ("PROMOTE", "2")])
def test_a_trial_can_be_ended_while_the_models_configuration_is_broken(tmp_path, action, survivor):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/house.json").write_text('{"format": 1, "revision": 1, "stable": 1}')

    async def answering(manager):
        request = Request("house", inputs={"x": models.random(1, 13)})
        return {(await manager.predict(request)).version for _ in range(60)}

    async def main():
        async with open_manager(config_for(tmp_path, canary_percent=50, canary_max_latency_ratio=1000)) as manager:
            await manager.loader.load()
            (tmp_path / "repository/house/config.pbtxt").write_text("max_batch_siz: 4")
            await manager.loader.look()
            assert await answering(manager) == {"1", "2"}
            await manager.change_rollout(RolloutRequest(action=action, model="house"))
            assert await answering(manager) == {survivor}
            with pytest.raises(Unavailable, match="max_batch_siz"):
                await manager.change_rollout(RolloutRequest(action="PROMOTE", model="house", version="1"))

    asyncio.run(asyncio.wait_for(main(), 90))


@pytest.mark.slow
def test_with_no_polling_a_command_waits_for_an_unfinished_file_and_says_so(tmp_path):
    async def main():
        async with open_manager(config_for(tmp_path, reload_interval=0)) as manager:
            await manager.loader.load()
            for version in "12":
                await manager.change_rollout(RolloutRequest(action="PROMOTE", model="house", version=version))
            (unfinished := tmp_path / "repository/house/1/notes.part").touch()
            command = asyncio.create_task(manager.change_rollout(RolloutRequest(action="ROLLBACK", model="house")))
            while not any("notes.part" in status.note for status in manager.status().models):
                await asyncio.sleep(0.02)
            unfinished.unlink()
            assert [status.version for status in (await command).models if status.default] == ["1"]

    asyncio.run(asyncio.wait_for(main(), 60))
