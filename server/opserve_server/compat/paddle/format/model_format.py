"""Paddle exports, and Paddle Serving's folders and Python services, as a model format."""

from collections.abc import Collection

from opserve_server.base.config.formats import App, ModelFormat
from opserve_server.compat.apps import is_script, read_in_child
from opserve_server.compat.paddle.format import converter, export, serving_conf
from opserve_server.compat.paddle.format.op_names import PADDLE_NAMES, in_our_names


class PaddleFormat(ModelFormat):
    side_files = (serving_conf.SERVING_CONF,)
    reload_files = ("fluid_time_file",)
    op_names = tuple(PADDLE_NAMES)

    programs_among = staticmethod(export.programs_among)
    program_at = staticmethod(export.program_at)
    convert = staticmethod(converter.convert)
    tensor_settings = staticmethod(serving_conf.read_settings)
    translate_steps = staticmethod(in_our_names)

    def read_app(self, target: str, tokenizer: str | None) -> App | None:
        """`target` is a service's script, with its arguments."""
        return read_in_child("opserve_server.compat.paddle.service.script", target) if is_script(target) else None

    def advice(self, names: Collection[str], location: str) -> str:
        return "export the model to ONNX first, or give a Paddle inference model (.pdmodel, .json or __model__)"
