"""Tokenizers as they are published, against transformers."""

import json
import shutil
import subprocess

import pytest
from huggingface_hub import snapshot_download

from tests.server.conftest import LocalPipeline
from tests.support.servers import ROOT
from tests.support.text_files import ask, save_token_echo
from tests.support.texts import TEXTS

pytestmark = [pytest.mark.real, pytest.mark.release]
SIDE_FILES = ["config.json", "tokenizer_config.json", "special_tokens_map.json"]
TOKENIZERS = [
    ("sentence-transformers/all-mpnet-base-v2", "vocab.txt"),
    ("sentence-transformers/all-mpnet-base-v2", "tokenizer.json"),
    ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "tokenizer.json"),
    ("google-bert/bert-base-multilingual-cased", "vocab.txt"),
    ("google-bert/bert-base-cased", "tokenizer.json"),
    ("FacebookAI/roberta-base", "tokenizer.json"),
    ("FacebookAI/xlm-roberta-base", "tokenizer.json"),
    ("google-t5/t5-small", "tokenizer.json"),
]
PLAIN = [*(text for text in TEXTS if "[SEP]" not in text), " two  spaces ", "İstanbul ΟΔΥΣΣΕΥΣ Straße ﬁne ½ 한국어"]
REFERENCE = """
import json, sys, transformers
folders, texts = json.load(sys.stdin)
tokenizers = map(transformers.AutoTokenizer.from_pretrained, folders)
answers = [(each(texts, truncation=True, max_length=99).input_ids, each.all_special_ids) for each in tokenizers]
json.dump(answers, sys.stdout)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each tokenizer: its folder, the ids of the texts, and its special ids."""
    folders = [tmp_path_factory.mktemp("tokenizer") for _ in TOKENIZERS]
    for folder, (repository, vocabulary) in zip(folders, TOKENIZERS, strict=True):
        snapshot_download(repository, allow_patterns=[vocabulary, *SIDE_FILES], local_dir=folder)
        shutil.rmtree(folder / ".cache")
    command, job = [ROOT / ".venv-reference/bin/python", "-c", REFERENCE], json.dumps([folders, PLAIN], default=str)
    answers = json.loads(subprocess.check_output(command, input=job, text=True))
    return {key: (folder, *answer) for key, folder, answer in zip(TOKENIZERS, folders, answers, strict=True)}


@pytest.mark.parametrize("tokenizer", TOKENIZERS, ids=" ".join)
def test_texts_get_transformers_ids_and_never_a_special_one(saved, tokenizer):
    folder, expected, special = saved[tokenizer]
    save_token_echo(folder)
    model = LocalPipeline(folder, {"source": ".", "max_length": 99, "truncate": True})

    def ids(text):
        return ask(model, words=[text])["ids"][0].tolist()

    assert list(map(ids, PLAIN)) == expected
    spelt = ids("[CLS] a[SEP]b </s> x</s><pad> [MASK] <extra_id_0>")
    # T5 has no piece for "<", so its unknown token is allowed.
    unknown = set(ids("\U0001fae8")) - set(ids(""))
    assert [id for id in spelt if id in set(special) - unknown] == ids("")
