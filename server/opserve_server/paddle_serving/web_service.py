"""WebService, which is either a pipeline, or one model between a `preprocess` and a `postprocess`."""

from collections.abc import Mapping
from typing import Any, NoReturn

from opserve_protos.wording import listed
from opserve_server.base.errors import StartupError
from opserve_server.paddle_serving import host
from opserve_server.paddle_serving.local_predict import LocalPredictor, check_tuning
from opserve_server.paddle_serving.pipeline import Op, PipelineServer, RequestOp, ResponseOp


class WebService:
    def __init__(self, name: str = "default_service") -> None:
        self.name, self.port, self.precision = name, 9393, "fp32"
        self.client = LocalPredictor()
        self._server = PipelineServer(name)
        self._device = "cpu"
        self._gpus: object = None

    # As a pipeline.

    def get_pipeline_response(self, read_op: RequestOp) -> Op | None:
        """Makes the ops, and gives the last."""
        return None

    def prepare_pipeline_config(self, yml_file: str | None = None, yml_dict: Mapping[str, Any] | None = None) -> None:
        if not isinstance(last := self.get_pipeline_response(RequestOp()), Op):
            raise StartupError("get_pipeline_response must return the pipeline's last Op")
        self._server.set_response_op(ResponseOp([last]))
        self._server.prepare_server(yml_file, yml_dict)

    def run_service(self) -> NoReturn:
        self._server.run_server()

    # As one model.

    def load_model_config(self, server_config_dir_paths: str | list[str], client_config_path: object = None) -> None:
        folders = server_config_dir_paths if isinstance(server_config_dir_paths, list) else [server_config_dir_paths]
        if len(folders) != 1:
            raise StartupError(
                f"load_model_config has {listed(folders)}, which Paddle Serving joins with C++ ops; "
                "give it one model, and load the others with LocalPredictor"
            )
        self.server_config_dir_paths = folders
        self.client.load_model_config(folders[0])
        if model := self.client._loaded:
            self.feed_vars, self.fetch_vars = model.feed_vars, model.fetch_vars

    def set_gpus(self, gpus: object) -> None:
        self._gpus = gpus

    def prepare_server(
        self, workdir: str = "", port: int = 9393, device: str = "cpu", precision: str = "fp32", **options: Any
    ) -> None:
        self._gpus = self._gpus if (gpus := options.pop("gpuid", None)) is None else gpus
        check_tuning("prepare_server", options)
        self.port, self._device, self.precision = port, device, precision

    def run_rpc_service(self) -> None:
        """The model runs in the same worker as this class, so there is nothing to start."""

    def run_debugger_service(self, gpu: bool = False) -> None:
        self._gpus = (self._gpus or 0) if gpu else -1

    def run_web_service(self) -> NoReturn:
        if not hasattr(self, "server_config_dir_paths"):
            raise StartupError("call load_model_config before run_web_service")
        host.start(self)

    def get_app_instance(self) -> NoReturn:
        raise StartupError("get_app_instance is not supported: there is no Flask application; call run_web_service")

    def get_prediction(self, request: Any) -> Any:
        """The reply to a request, whose body is `request.json`. Several threads may call it at once."""
        sent = request.json["feed"]
        # Before release 0.4, preprocess did not say whether its feed is a batch.
        feed, fetch, *is_batch = self.preprocess(sent, request.json.get("fetch", []))
        fetch_map = self.client.predict(feed, fetch, *is_batch)
        return {"result": self.postprocess(feed=sent, fetch=fetch, fetch_map=fetch_map)}

    def preprocess(self, feed: Any = (), fetch: Any = ()) -> tuple[Any, ...]:
        """Gives the feed, the names to fetch, and whether the feed is a batch."""
        return self.client._joined([feed] if isinstance(feed, Mapping) else feed), fetch, True

    def postprocess(self, feed: Any = (), fetch: Any = (), fetch_map: Any = None) -> Any:
        return {name: array.tolist() for name, array in fetch_map.items()}
