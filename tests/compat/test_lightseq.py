"""A config.pbtxt on tiny models that generate, through Triton's own client."""

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from tests.support.docs import code_blocks
from tests.support.generators import END, PAD, encode, save_decoder
from tests.support.servers import FREE_PORTS, Server
from tests.support.translators import save_translator
from tests.support.triton import add_model, connect, inputs_for, step, tensors

pytestmark = pytest.mark.slow

[LIGHTSEQ] = code_blocks("docs/triton.md", "pbtxt")
SOURCES = [[*encode(text), END] for text in ("a long sentence", "short")]
PADDED = np.int32([source + [PAD] * (len(SOURCES[0]) - len(source)) for source in SOURCES])
ONE_TEXT = "data_type: TYPE_STRING dims: 1 reshape { shape: [] }"
TEXTS = f"""max_batch_size: 8
input {{ name: "prompt" {ONE_TEXT} }}
output [ {{ name: "answer" {ONE_TEXT} }}, {{ name: "finish_reason" {ONE_TEXT} }} ]
parameters {{ key: "max_tokens" value {{ string_value: "2" }} }}
parameters {{ key: "execution_mode" value {{ string_value: "1" }} }}"""
ENSEMBLE = f"""platform: "ensemble" max_batch_size: 8
{tensors("input", "INT32", "[-1]", "source")}{tensors("output", "INT32", "[-1, -1]", "target")}
ensemble_scheduling {{ step {step("transformer", {"src_ids:0": "source"}, {"trg_ids:0": "target"})} }}"""
REFUSED = {
    "floats": (tensors("input", "FP32", "[-1]", "x"), 'input "x" is float32, but the model has "words"'),
    "twice": (tensors("output", "INT32", "[-1, -1]", "a", "b"), 'outputs "a" and "b" would both be the model\'s "ids"'),
    "unshaped": (tensors("input", "STRING", "[1]", "x"), "add reshape { shape: [] }"),
    "setting": ('parameters { key: "beam_size" value { string_value: "wide" } }', 'beam_size is "wide"'),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("lightseq")


@pytest.fixture(scope="module")
def translator(repository):
    return save_translator(add_model(repository, "transformer", LIGHTSEQ) / "1")


@pytest.fixture(scope="module")
def server(repository, translator):
    save_decoder(add_model(repository, "texts", TEXTS) / "1", says=["Hel", "lo", "!"])
    add_model(repository, "ensemble", ENSEMBLE)
    for name, (config, _) in REFUSED.items():
        (add_model(repository, name, f"max_batch_size: 8 {config}", versions=()) / "1").symlink_to("../transformer/1")
    server = Server("serve", *FREE_PORTS, "--model-repository", repository)
    try:
        yield server.ready()
    finally:
        server.stop()


def translate(server, sources, api=triton_http, **parameters):
    with connect(api, server) as client:
        inputs = inputs_for(api, **{"src_ids:0": sources})
        return client.infer("transformer", inputs, parameters=parameters).as_numpy("trg_ids:0")


def greedy(translator, source, steps):
    ids = []
    while len(ids) < steps:
        ids.append(END if END in ids else translator(source, ids).argmax())
    return ids


def score(translator, source, ids):
    """LightSeq's, at its default length penalty."""
    logits = np.array([translator(source, ids[:place]) for place in range(len(ids))])
    logprobs = logits[range(len(ids)), ids] - np.log(np.exp(logits).sum(1))
    return logprobs.sum() / ((5 + len(ids)) / 6) ** 0.6


@pytest.mark.parametrize("api", [triton_http, triton_grpc], ids=["http", "grpc"])
def test_each_row_has_four_beams_best_first_and_padded_with_the_end_id(server, translator, api):
    result = translate(server, PADDED, api)
    assert (result.dtype, result.shape[:2]) == (np.int32, (2, 4))
    for source, beams in zip(SOURCES, result.tolist(), strict=True):
        ended = [beam[: beam.index(END) + 1] for beam in beams]
        assert beams == [ids + [END] * (result.shape[2] - len(ids)) for ids in ended]
        scores = [score(translator, source, ids) for ids in ended]
        assert scores == sorted(set(scores), reverse=True)


def test_a_request_sets_its_own_search(server, translator):
    result = translate(server, PADDED, sampling_method="topk", topk=1, max_step=9)
    assert result.tolist() == [[greedy(translator, source, result.shape[2])] for source in SOURCES]


def test_all_the_rows_that_the_file_allows_wait_their_turn(server):
    result = translate(server, PADDED.repeat(512, 0), max_step=2)
    np.testing.assert_array_equal(result, translate(server, PADDED, max_step=2).repeat(512, 0))


@pytest.mark.parametrize(
    ("sources", "reason"),
    [(np.full((1, 129), 9), 'row 0 of "src_ids:0" is too long'), ([[-1]], "src_ids:0"), ([[9]] * 1025, "1024")],
)
def test_a_bad_request_is_refused_in_the_files_terms(server, sources, reason):
    with pytest.raises(InferenceServerException, match=reason):
        translate(server, np.int32(sources))


def test_texts_go_by_type_or_name_and_the_file_has_settings(server):
    with connect(triton_grpc, server) as client:
        result = client.infer("texts", inputs_for(triton_grpc, prompt=np.array([["hi"]], object)))
    assert [result.as_numpy(name).tolist() for name in ("answer", "finish_reason")] == [[[b"Hello"]], [[b"length"]]]
    with server.client("texts") as client:
        assert "".join(part["answer"][0, 0] for part in client.stream({"prompt": ["hi"]})) == "Hello"
    assert "have no effect: parameters.execution_mode\n" in server.log


def test_it_can_be_a_step_of_an_ensemble(server):
    with connect(triton_http, server) as client:
        result = client.infer("ensemble", inputs_for(triton_http, source=PADDED))
    np.testing.assert_array_equal(result.as_numpy("target"), translate(server, PADDED))


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_does_not_fit_the_model_is_refused(server, name):
    assert REFUSED[name][1] in server.get(f"/{name}/metadata").error(503)
