"""The core reads whatever formats it is given, and no others."""

from dataclasses import replace

import pytest

from opserve_server.base.config.formats import FolderConfig, ModelFormat
from opserve_server.base.config.loading import load_config
from opserve_server.base.config.schema import TensorConfig
from opserve_server.base.errors import StartupError
from opserve_server.runtime.files import Files
from opserve_server.runtime.private_copy import PrivateCopy
from opserve_server.runtime.signature import input_specs
from opserve_server.serving.models.discovery import find_models
from tests.support.models import house, save


class ToyFormat(ModelFormat):
    """A model is a .toy file that holds its number of rows, and alias.txt names its input."""

    config_file = "timeout.txt"
    side_files = ("alias.txt",)

    def read_folder(self, folder, defaults, overrides):
        model = replace(defaults, timeout_s=float((folder / self.config_file).read_text()))
        return FolderConfig(model, {1: replace(model, source=str(folder / "1"))})

    def program_at(self, path):
        return next(path.glob("*.toy"), None)

    def convert(self, program, into, on_read):
        on_read(program)
        save(house(rows=program.read_text()), into / "model.onnx")

    def tensor_settings(self, folder, inputs, outputs):
        return {"input": {name: TensorConfig(alias=(folder / "alias.txt").read_text()) for name in inputs}}


def load(tmp_path, formats):
    (version := tmp_path / "models/toy/1").mkdir(parents=True)
    for name, text in {"../timeout.txt": "7", "model.toy": "3", "alias.txt": "features"}.items():
        (version / name).write_text(text)
    config = load_config(None, (), (), {"model_repository": str(tmp_path / "models")})
    model = find_models(config, formats).models["toy"].versions[1]
    private = PrivateCopy(tmp_path / "copy", filling=True, on_read=lambda *_: None, formats=formats)
    return model, Files(model.base_dir, private).model(model.source)


def test_a_new_format_needs_only_an_entry_in_the_list(tmp_path):
    config, model = load(tmp_path, (ToyFormat(),))
    [spec] = input_specs(model, {}).values()
    assert (config.timeout_s, spec.name, spec.shape) == (7, "features", (3, 13))


def test_without_its_entry_the_folder_has_no_model(tmp_path):
    with pytest.raises(StartupError, match=r"has no \.onnx file; export the model to ONNX first$"):
        load(tmp_path, ())


def test_an_application_that_no_format_reads_is_refused():
    with pytest.raises(StartupError, match="server:app: no model format reads"):
        load_config(None, ["builtin:example"], (), {"app": "server:app"})
