"""The files of scikit-learn, XGBoost and LightGBM, which the server never loads, and what they convert to."""

from collections.abc import Collection
from pathlib import Path

from opserve_server.base.config.formats import ModelFormat
from opserve_server.base.errors import StartupError
from opserve_server.base.table_schema import SCHEMA_FILE
from opserve_server.convert.tabular.files import convert_advice, library_of


class TabularFormat(ModelFormat):
    side_files = (SCHEMA_FILE,)

    def advice(self, names: Collection[str], location: str) -> str:
        files = (Path(location, name) for name in sorted(names))
        return next((convert_advice(file) for file in files if library_of(file)), "")

    def program_at(self, path: Path) -> Path | None:
        if library_of(path):
            raise StartupError(f"{path} is not an ONNX model; {convert_advice(path)}")
        return None
