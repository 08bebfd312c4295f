"""sst-2, bert-base-NER and resnet-50 with no configuration, against transformers' pipelines."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_images

from opserve_server.tokenization.offsets import Aligner
from opserve_server.tokenization.text_tokenizer import load_text_tokenizer
from tests.support.images import in_base64
from tests.support.servers import FREE_PORTS, ROOT, Server
from tests.support.texts import TEXTS

pytestmark = pytest.mark.real
ENTITIES = [
    "My name is Wolfgang and I live in Berlin.",
    "nothing to see here",
    "Sylvain Gugger left  Hugging Face Inc. for Jane Street, in New York\tCity.",
    "🙂 Zoë Ångström (née O'Neill) flew from São Paulo to 北京 with Lufthansa-Cargo 👍🏽 on the U.S.S. Enterprise",
]
AGGREGATIONS = ["none", "simple", "first", "average", "max"]
AWKWARD = [
    *ENTITIES,
    *TEXTS[:-1],
    "İstanbul ΟΔΥΣΣΕΥΣ Straße ﬁne ½ … ™ ｆｕｌｌ 한국어 ガラス ##not a#piece",  # noqa: RUF001
    "ᚠᚢᚦa ᚠ,ᚠ ᚠ ᚠ x🧿y 🧿🧿 [UNK] <unk> soft\u00adhyphen no\u00a0break \U0001fae8 \U0001fae8 a\ue000 \u200d end",
]
TOKENIZERS = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Two JPEGs, and one of them as a phone held upright saves it."""
    files = [Path(name) for name in load_sample_images().filenames]
    turned = Image.Exif()
    turned[0x0112] = 6
    upright = tmp_path_factory.mktemp("photos") / "upright.jpg"
    Image.open(files[1]).crop((0, 0, 601, 400)).save(upright, exif=turned)
    return [*files, upright]


@pytest.fixture(scope="module")
def expected(photos):
    job = {"texts": TEXTS, "entities": ENTITIES, "aggregations": AGGREGATIONS, "images": photos}
    job |= {"awkward": AWKWARD, "tokenizers": TOKENIZERS}
    command = [ROOT / ".venv-reference/bin/python", Path(__file__).with_name("reference_tasks.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps(job, default=str), text=True))


@pytest.fixture(scope="module")
def server():
    models = [f"--model={ROOT / '.exports' / name}" for name in ("sst2", "ner", "resnet")]
    server = Server("serve", *FREE_PORTS, *models)
    try:
        yield server.ready()
    finally:
        server.stop()


def assert_ranked(result, rows):
    assert np.asarray(result["labels"]).tolist() == [[entry["label"] for entry in row] for row in rows]
    np.testing.assert_allclose(result["scores"], [[entry["score"] for entry in row] for row in rows], atol=1e-5)


def test_sst2_from_raw_text(server, expected):
    assert_ranked(
        server.predict("sst2", {"words": TEXTS}, parameters={"top_k": 2, "truncate": True}).result, expected["sst2"]
    )
    assert_ranked(server.predict("sst2", {"words": TEXTS[0]}).result, [expected["sst2"][0][:1]])


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_ner_from_raw_text(server, expected, aggregation):
    parameters = {} if aggregation == "simple" else {"aggregation": aggregation}
    result = server.predict("ner", {"words": ENTITIES}, parameters=parameters).result
    assert result["spans"][0][:2] == ["Wolfgang", "Berlin"]
    for row, entities in enumerate(expected["ner"][aggregation]):
        found = [
            span for span in zip(*(result[key][row] for key in ("labels", "starts", "ends")), strict=True) if span[0]
        ]
        assert found == [(each.get("entity_group") or each["entity"], each["start"], each["end"]) for each in entities]
        np.testing.assert_allclose(result["scores"][row][: len(found)], [each["score"] for each in entities], atol=1e-5)


def test_resnet_from_jpegs(server, expected, photos):
    with server.client("resnet") as client:
        # With its channels open, the probe that lets callers be merged would fail.
        assert client.metadata().inputs["pixel_values"].shape == (-1, 3, -1, -1)
        files = [photo.read_bytes() for photo in photos]
        assert_ranked(client.predict({"image": files}, parameters={"top_k": 5}), expected["resnet"])
    assert_ranked(server.predict("resnet", {"image": in_base64(files[0])}).result, [expected["resnet"][0][:1]])


@pytest.mark.parametrize("repository", TOKENIZERS)
def test_offsets_are_those_that_older_tokenizers_record(expected, repository):
    # With the recorded ids, which the special tokens that some texts spell are among.
    file = Path(hf_hub_download(repository, "tokenizer.json"))
    special = tuple(token["content"] for token in json.loads(file.read_bytes())["added_tokens"])
    aligner = Aligner(load_text_tokenizer(file, None, False, special, False))
    recorded = expected["offsets"][repository]
    for text, ids, offsets in zip(AWKWARD, recorded["input_ids"], recorded["offset_mapping"], strict=True):
        starts = [start for start, _ in offsets]
        for token, (start, end) in zip(aligner.align(text, ids), offsets, strict=True):
            # We leave spaces and invisible characters out of a token, and never give one a neighbour's letter.
            if token.start < token.end:
                assert text[token.start : token.end] == text[start:end].strip(), (text, start)
                assert start <= token.start < end
            else:
                assert not any(map(str.isalnum, text[start:end])) or starts.count(start) > 1, (text, start)
    for text, ids, words in zip(ENTITIES, recorded["input_ids"], recorded["word_ids"], strict=False):
        found = aligner.word_ids(text, aligner.align(text, ids))
        assert (np.diff(found) > 0).tolist() == (np.diff(words) > 0).tolist(), text
