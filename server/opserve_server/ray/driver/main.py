"""The server's child that joins Ray, and keeps the replicas deployed until the server hangs up.

It is a process of its own because Ray takes over signals, and ends a process whose cluster is gone.
"""

import os
import secrets
import socket
import sys
import threading
from importlib.metadata import version

from opserve_common.logs import start_logging
from opserve_protos.wording import counted
from opserve_server.base.channel import BlockingChannel
from opserve_server.base.errors import StartupError, describe
from opserve_server.base.machine import granted_cores
from opserve_server.ray.driver.file_server import FileServer
from opserve_server.ray.protocol import Contact, Joined, Plan
from opserve_server.ray.scaling import follow_demand, room_for
from opserve_server.ray.transport import listen

_CONNECT_S = 5.0
_WATCH_S = 1.0
# The least that Ray takes. Nothing of ours goes through it.
_OBJECT_STORE_BYTES = 80 * 2**20
_SCALING = {"metrics_interval_s": 1, "look_back_period_s": 3, "upscale_delay_s": 3, "downscale_delay_s": 60}
# A replica that is scaled away may be in the middle of a long stream.
_FINISH_S = 3600


def main(descriptor: int) -> None:
    channel = BlockingChannel(descriptor)
    plan: Plan = channel.receive()
    _keep_ray_out_of_the_log(plan)
    try:
        _join(plan)
        _deploy(plan, channel)
    except StartupError as fault:
        channel.send(fault)
    except Exception as fault:
        channel.send(StartupError(f"cannot use Ray at {plan.address}: {describe(fault)}"))


def _keep_ray_out_of_the_log(plan: Plan) -> None:
    sys.stderr = os.fdopen(os.dup(2), "w")
    start_logging("driver", plan.log_format, plan.log_level)
    sys.stderr = sys.__stderr__
    if plan.log_level != "debug":
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _join(plan: Plan) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    own = {}
    if plan.address == "local":
        # Ray listens on every interface, and would run code for whoever reaches it.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        own = {
            "num_cpus": granted_cores(),
            "object_store_memory": _OBJECT_STORE_BYTES,
            "include_dashboard": False,
            "_node_ip_address": "127.0.0.1",
        }
    elif plan.address != "auto":
        _check_reachable(plan.address)
    # Ray reads its variables as it is imported.
    try:
        import ray
        from ray import serve
    except ImportError as fault:
        raise StartupError(f"--ray needs all of opserve's `ray` extra ({describe(fault)})") from None
    ray.init(plan.address, log_to_driver=False, **own)
    serve.start(proxy_location="Disabled")


def _check_reachable(address: str) -> None:
    """Ray would keep trying for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
    except (OSError, OverflowError, UnicodeError) as fault:
        raise StartupError(
            f"cannot reach Ray at {address} ({describe(fault)}); "
            "give the address that `ray start --head` printed, or use --ray local"
        ) from None


def _deploy(plan: Plan, channel: BlockingChannel) -> None:
    import ray
    from ray import serve

    from opserve_server.ray.replica.deployment import Replica

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = plan.gpus or int(plan.gpu_if_any and any("GPU" in node for node in nodes))
    needs, free = {"CPU": plan.cpus, "GPU": gpus}, ray.available_resources()
    room, host = min(room_for(needs, nodes), room_for(needs, [free])), ray.util.get_node_ip_address()
    channel.send(Joined(host, room, " and ".join(counted(count, name) for name, count in needs.items() if count)))
    if not (server := channel.receive()):
        return
    bounds = {"min_replicas": plan.fewest, "max_replicas": plan.most, "policy": {"policy_function": follow_demand}}
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": plan.cpus, "num_gpus": gpus},
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0,
        graceful_shutdown_timeout_s=_FINISH_S,
        **({"num_replicas": plan.fewest} if plan.fewest == plan.most else {"autoscaling_config": bounds | _SCALING}),
    )
    contact = Contact(server, listen(host, FileServer(plan.formats).serve), version("opserve"))
    name = f"opserve-{secrets.token_hex(4)}"
    # The list keeps Ray from putting the object's value in its place.
    target = serve.RunTarget(deployment.bind(contact, [ray.put(name)]), name, route_prefix=None)
    try:
        serve.run_many([target], wait_for_applications_running=False)
        _watch(name, channel)
    finally:
        serve.delete(name)


def _watch(name: str, channel: BlockingChannel) -> None:
    from ray import serve

    hung_up = threading.Thread(target=channel.receive, daemon=True)
    hung_up.start()
    has_run = False
    while hung_up.is_alive():
        if not (application := serve.status().applications.get(name)):
            raise StartupError(f"its application on Ray Serve, {name}, was deleted")
        # Once a replica has run, Ray Serve keeps trying, whatever it calls the application's state.
        has_run |= any(status.replica_states.get("RUNNING") for status in application.deployments.values())
        if application.status == "DEPLOY_FAILED" and not has_run:
            report = "\n".join(status.message for status in application.deployments.values()) or application.message
            last_line = report.strip().splitlines()[-1]
            raise StartupError(f"Ray cannot start a replica: {last_line}; every node needs this opserve, with Ray")
        hung_up.join(_WATCH_S)


if __name__ == "__main__":
    main(int(sys.argv[1]))
