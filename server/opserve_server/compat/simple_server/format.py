"""SimpleServer applications, as a model format."""

from opserve_server.base.config.formats import App, ModelFormat
from opserve_server.compat.apps import is_script, read_in_child


class SimpleServerFormat(ModelFormat):
    def read_app(self, target: str, tokenizer: str | None) -> App | None:
        """`target` is MODULE:NAME, and `tokenizer` stands in for those that it names."""
        return None if is_script(target) else read_in_child(f"{__package__}.import_app", target, tokenizer or "")
