"""Which of a model's files are copied, downloaded and exported."""

import shutil
from fnmatch import fnmatch

import numpy as np
import pytest

from opserve_server.base.errors import StartupError
from opserve_server.compat.formats import FORMATS
from opserve_server.convert import hub
from opserve_server.convert.hugging_face import keep_side_files
from opserve_server.runtime.files import Files
from opserve_server.runtime.private_copy import PrivateCopy
from tests.support.models import direct, house, random, save

SIDE_FILES = {
    *("added_tokens.json", "special_tokens_map.json", "tokenizer_config.json", "chat_template.jinja"),
    *("additional_chat_templates/tool_use.jinja", "processor_config.json", "generation_config.json", "labels.txt"),
    *("config_sentence_transformers.json", "modules.json", "sentence_roberta_config.json", "1_Pooling/config.json"),
    *("2_Dense/config.json", "2_Dense/model.safetensors", "0_Transformer/sentence_bert_config.json"),
}


def names_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def write(folder, names, text="{}"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A folder that also stands for every hf: repository, and is downloaded into `downloaded`."""
    folder = tmp_path / "published"

    def download(location, choose, advice):
        patterns = choose(names_in(folder))
        for name in names_in(folder):
            if any(fnmatch(name, pattern) for pattern in patterns):
                write(tmp_path / "downloaded", [name])
                shutil.copyfile(folder / name, tmp_path / "downloaded" / name)
        return tmp_path / "downloaded"

    monkeypatch.setattr(hub, "download", download)
    save(house(), folder / "onnx/model.onnx", save_as_external_data=True, size_threshold=0, location="w[0].bin")
    return folder


@pytest.mark.parametrize("location", ["published", "hf:owner/name"])
def test_a_model_comes_with_its_weights_and_side_files_and_nothing_else(published, tmp_path, location):
    write(published, {*SIDE_FILES, "model.safetensors", "0_Transformer/model.safetensors", "onnx/model.onnx.old"})
    model = Files(
        tmp_path, PrivateCopy(tmp_path / "copy", filling=True, on_read=lambda *_: None, formats=FORMATS)
    ).model(location)
    assert names_in(model.folder) == {*SIDE_FILES, "onnx/model.onnx", "onnx/w[0].bin"}


def test_a_download_needs_the_weights_that_its_graph_names(published, pipeline):
    x = random(2, 13)
    np.testing.assert_allclose(pipeline(source="hf:owner/name")(x=x)["y"], direct(house(), {"x": x})["y"], atol=1e-5)
    (published / "onnx/w[0].bin").unlink()
    with pytest.raises(StartupError, match=r'has no "onnx/w\[0\].bin", where onnx/model.onnx keeps its weights'):
        pipeline(source="hf:owner/name")


def test_an_export_keeps_the_originals_side_files(tmp_path):
    write(tmp_path / "original", {*SIDE_FILES, "model.safetensors"}, "original")
    write(export := tmp_path / "export", ["generation_config.json", "tokenizer_config.json"], "exported")
    keep_side_files(tmp_path / "original", export)
    assert names_in(export) == SIDE_FILES
    assert [name for name in SIDE_FILES if (export / name).read_text() != "original"] == ["tokenizer_config.json"]
