"""Requests as people really send them, good and bad, over HTTP."""

import gzip
import json
import socket
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import POSITIONS, VOCABULARY, assert_same, direct, embedding, random, token_feed
from tests.support.servers import read_reply, wait_until
from tests.support.zoo import MODELS, NUMERIC

ROWS = random(3, 13)
ROW = ROWS[0].tolist()
EXPECTED = direct(MODELS["house"], {"x": ROWS[:1]})
BODY = json.dumps({"feed": [{"x": ROW}]}, indent=2).encode()


def assert_still_serves(server):
    assert_same(server.post("house", BODY).result, EXPECTED)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", "the body is empty"),
        ("{'feed': []}", "JSON takes double quotes"),
        ("{“feed”: []}", "JSON takes straight quotes"),
        ('{"feed": [{"x": [NaN]}]}', 'write "NaN"'),
        ('{"feed": [{"x": [1, 2', "not valid JSON"),
        (b'{"feed": "\xe9"}', "not UTF-8"),
        (gzip.compress(BODY), "send Content-Encoding: gzip"),
        ('[{"x": 1}]', "the body is a list; expected an object"),
        ('{"feeds": []}', 'unknown key "feeds" (did you mean "feed"?)'),
        ('{"fetch": ["y"]}', 'lacks "feed"'),
        ('{"feed": []}', 'feed is empty; model "house" takes "x" (float32 [-1, 13])'),
        ('{"feed": [{}]}', 'feed[0] lacks the input "x"'),
        ('{"feed": 3}', "feed is 3"),
        ('{"feed": [[1]]}', "feed[0] is a list, not an object of inputs"),
        ('{"feed": [{"X": 1}]}', 'unknown input "X" (did you mean "x"?); model "house" takes "x"'),
        ('{"feed": {"x": [1, 2]}}', 'feed.x has 2 values; model "house" expects 13'),
        (
            json.dumps({"feed": [{"x": ROW}, {"x": ROW[1:]}]}),
            'feed[1].x has 12 values; model "house" expects 13',
        ),
        (json.dumps({"feed": {"x": ROW}, "fetch": ["q"]}), 'unknown output "q"; the outputs are "y", "z"'),
        (json.dumps({"feed": {"x": ROW}, "fetch": [1]}), "fetch holds 1"),
        (json.dumps({"feed": {"x": ROW}, "parameters": 1}), "parameters is 1"),
        (json.dumps({"feed": {"x": ROW}, "version": [1]}), "version is a list"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_fault(zoo, body, cause):
    assert cause in zoo.post("house", body).error(400, "INVALID_ARGUMENT")
    assert_still_serves(zoo)


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/house/prediction", BODY, {"Content-Type": "application/x-www-form-urlencoded"}),
        ("/house/prediction", b"\xef\xbb\xbf" + BODY, {}),
        ("/house/prediction", BODY.decode().encode("utf-16"), {}),
        ("/house/prediction", BODY.replace(b"\n", b"\r\n") + b"\r\n", {}),
        ("/house/prediction", gzip.compress(BODY), {"Content-Encoding": "gzip"}),
        ("/house/prediction", [BODY[:9], BODY[9:]], {}),
        ("/house/prediction/", BODY, {}),
    ],
    ids=["form", "bom", "utf-16", "crlf", "gzip", "chunked", "slash"],
)
def test_an_untidy_request_gets_the_clean_ones_answer(zoo, path, body, headers):
    assert_same(zoo.request("POST", path, body, headers).result, EXPECTED)


@pytest.mark.parametrize(
    "feed",
    [[{"x": row} for row in ROWS], {"x": ROWS}, [{"x": ROWS[:2]}, {"x": ROWS[2]}]],
    ids=["rows", "whole", "mixed"],
)
def test_each_row_has_an_entry_in_order(zoo, feed):
    assert_same(zoo.predict("house", feed).result, direct(MODELS["house"], {"x": ROWS}))


def test_a_flat_row_takes_the_models_shape(zoo):
    a, b = random(1, 2, 3), random(1, 2, 3, seed=1)
    expected = direct(MODELS["ratio"], {"a": a, "b": b})
    assert_same(zoo.predict("ratio", {"a": a.ravel(), "b": b[0]}).result, expected)


@pytest.mark.parametrize(("fetch", "names"), [("z", ["z"]), (["z", "y"], ["z", "y"]), (None, ["y", "z"])])
def test_only_what_is_fetched_comes_back(zoo, fetch, names):
    assert list(zoo.predict("house", {"x": ROW}, fetch).result) == names


@pytest.mark.parametrize("feed", [{"words": "hello"}, {"x": "hello"}])
def test_raw_text_without_a_tokenizer_says_how_to_add_one(zoo, feed):
    message = zoo.predict("house", [feed]).error(400)
    assert 'takes "x" (float32 [-1, 13])' in message
    assert "text_reader" in message


@pytest.mark.parametrize(
    ("a", "cause"),
    [
        ([[1, 2, 3, 4], [5, 6]], "feed[0].a[1] has 2 values but feed[0].a[0] has 4 values"),
        ([[1, 2], [3, 4], [5, 6]], 'feed[0].a has shape [3, 2]; model "ratio" expects [2, 3]'),
        ([1, 2, 3, 4, 5], 'feed[0].a has 5 values; model "ratio" expects 6'),
        (np.ones((3, 2, 3)), 'in feed[0], "b" has 1 row but "a" has 3'),
    ],
)
def test_a_wrong_size_gives_the_place_and_both_sizes(zoo, a, cause):
    assert cause in zoo.predict("ratio", [{"a": a, "b": np.ones((2, 3))}]).error(400)


def every_type(**values):
    return {dtype: [1] for dtype in NUMERIC} | {"string": ["a"]} | values


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("float32", "1.5", "a number"),
        ("float32", None, "a number"),
        ("float32", True, "a number"),
        ("float32", 1e39, "a number that fits float32"),
        ("float16", 1e6, "a number that fits float16"),
        ("float64", 10**400, "a number that fits float64"),
        ("int64", 1.9, "an integer"),
        ("int64", True, "an integer"),
        ("int64", "NaN", "an integer"),
        ("int64", 2**63, f"int64 from {-(2**63)} to {2**63 - 1}"),
        ("int64", 1e17, "an integer this large"),
        ("uint8", 256, "uint8 from 0 to 255"),
        ("uint64", -1, "uint64 from 0"),
        ("bool", "false", "true or false"),
        ("bool", 2, "true or false"),
        ("string", 5, "a string"),
    ],
)
def test_a_value_that_does_not_fit_its_type_gives_its_place(zoo, dtype, value, expected):
    good = every_type()[dtype]
    message = zoo.predict("types", [every_type(**{dtype: [*good, value]})]).error(400)
    assert message.startswith(f"feed[0].{dtype}[1] is ")
    assert f"expected {expected}" in message


def test_a_whole_float_is_a_fine_integer(zoo):
    assert zoo.predict("types", every_type(int64=[2.0, 2**53 + 1])).result["out_int64"] == [[2, 2**53 + 1]]


@pytest.mark.parametrize("model", ["tokens", "text"])
@pytest.mark.parametrize("bad", [len(VOCABULARY), -1, 2**32 + 100])
def test_a_bad_token_id_gives_the_id_and_the_range(zoo, model, bad):
    feed = token_feed(["hello"])
    feed["input_ids"][0, 1] = bad
    message = zoo.predict(model, feed).error(400)
    assert f"input_ids[0][1] is {bad}; expected an id from 0 to {len(VOCABULARY) - 1}" in message


def test_a_setting_turns_the_id_check_off_for_one_input(zoo):
    feed = token_feed(["hello"])
    feed["input_ids"][0, 1] = -1
    assert_same(zoo.predict("unchecked", feed, "last_hidden_state").result, direct(MODELS["tokens"], feed))
    feed["token_type_ids"][0, 1] = -1
    assert "from 0 to 1" in zoo.predict("unchecked", feed).error(400)


def test_token_rows_must_fit_the_position_table_and_each_other(zoo):
    long = zoo.predict("tokens", token_feed("a" * POSITIONS))
    assert f"{POSITIONS + 2} tokens in a row; the model takes at most {POSITIONS}" in long.error(400)
    uneven = zoo.predict("tokens", token_feed("ab") | {"attention_mask": [[1]]})
    assert '"input_ids" has 4 but input "attention_mask" has 1' in uneven.error(400)


def test_data_that_the_model_itself_rejects_is_a_400(zoo):
    message = zoo.predict("picky", {"x": [1, 2, 3]}).error(400)
    assert "the model rejected its input" in message
    assert "Reshape" in message
    assert ".cc" not in message


def test_non_finite_numbers_are_strings_both_ways(zoo):
    reply = zoo.predict("ratio", {"a": [0, 1, -1, "NaN", "-Infinity", 1], "b": [0, 0, 0, 1, 1, "Infinity"]})
    assert reply.result == {"y": [[["NaN", "Infinity", "-Infinity"], ["NaN", "-Infinity", 0]]]}


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Hello, Worlds!", ["hello", ",", "world", "##s", "!"]),
        ("", []),
        ("你好", ["你", "好"]),
        ("Café 🙂", ["cafe", "[UNK]"]),
        ("hello " * 100_000, ["hello"] * (POSITIONS - 2)),
    ],
    ids=["plain", "empty", "chinese", "emoji", "long"],
)
def test_any_text_works(zoo, text, tokens):
    result = zoo.predict("cutting", [{"words": text}], ["pooled_output"]).result
    assert_same(result, {"pooled_output": [embedding(tokens)]})


def test_texts_of_different_lengths_get_their_own_answers(zoo):
    result = zoo.predict("text", {"text": ["hello", "a b c d"], "text_pair": ["world", "e"]}, "pooled_output").result
    assert_same(result, {"pooled_output": [embedding(["hello"], ["world"]), embedding("abcd", "e")]})


def test_a_text_model_still_takes_its_own_tensors(zoo):
    result = zoo.predict("text", token_feed("abc"), "pooled_output").result
    assert_same(result, {"pooled_output": [embedding("abc")]})


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        (
            "POST",
            "/huose/prediction",
            404,
            'unknown model "huose" (did you mean "house"?); this server has "house"',
        ),
        ("GET", "/nobody/prediction", 404, "unknown model"),
        ("GET", "/nobody/metadata", 404, "unknown model"),
        ("GET", "/house/metadata?version=7", 404, 'no version "7"; it has "1"'),
        ("POST", "/house/predict", 404, "try POST /<model>/prediction"),
        ("POST", "/house//prediction", 404, "unknown model"),
        ("GET", "/%ff%00/metadata", 404, "unknown model"),
        ("GET", "/house/prediction", 405, 'takes POST, not "GET"'),
        ("POST", "/house/metadata", 405, "takes GET"),
        ("DELETE", "/health/live", 405, "takes GET"),
    ],
)
def test_an_unknown_model_path_or_method_is_json(zoo, method, path, status, cause):
    reply = zoo.request(method, path, BODY)
    assert cause in reply.error(status)
    assert ("Allow" in reply.headers) == (status == 405)


def test_a_caller_may_name_a_version(zoo):
    assert zoo.predict("house", {"x": ROW}, version=1).headers["X-Model-Version"] == "1"
    assert 'no version "2"' in zoo.predict("house", {"x": ROW}, version=2).error(404, "NOT_FOUND")


@pytest.mark.parametrize("depth", [40, 100_000])
@pytest.mark.parametrize("template", ['{"feed": {"x": %s}}', '{"feed": {"x": [1]}, "parameters": {"p": %s}}'])
def test_deep_nesting_is_refused(zoo, depth, template):
    assert "the limit is 32 levels" in zoo.post("wide", template % ("[" * depth + "]" * depth)).error(400)


def test_too_many_rows_are_refused(zoo):
    assert "the limit is 65536" in zoo.predict("wide", {"x": [[1]] * 65537}).error(400)


def peak_proxy_memory_mb(server):
    statuses = (f"/proc/{child.pid}/status" for child in server.children("opserve_proxy"))
    lines = (line for status in statuses for line in Path(status).read_text().splitlines())
    return max(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1000


def test_a_huge_body_is_refused_without_being_held(serve):
    server = serve("--model", "builtin:example", "--max-body-size", "1MB")
    before, chunks = peak_proxy_memory_mb(server), [b" " * 10**6] * 200
    for body, headers in [
        (chunks, {"Content-Length": str(200 * 10**6)}),
        (chunks, {}),
        (gzip.compress(b"".join(chunks), 1), {"Content-Encoding": "gzip"}),
    ]:
        assert "the limit is 1000000 bytes" in server.post("example", body, headers).error(413, "TOO_LARGE")
    assert peak_proxy_memory_mb(server) - before < 50


def test_a_content_encoding_must_be_one_we_read_and_true(zoo):
    assert '"br"' in zoo.post("house", BODY, {"Content-Encoding": "br"}).error(415, "UNSUPPORTED_ENCODING")
    assert "the body is not" in zoo.post("house", BODY, {"Content-Encoding": "gzip"}).error(400)


def test_a_5_mb_tensor_goes_in_and_out(zoo):
    x = random(5, 2**18)
    assert np.array_equal(np.float32(zoo.predict("wide", {"x": x}).result["y"]), -x)


def test_stalled_uploads_get_408_and_hold_up_nobody(zoo):
    stalled = [zoo.begin_upload("house", 100, b"{") for _ in range(300)]
    assert_still_serves(zoo)
    for connection in stalled:
        assert "stalled after" in read_reply(connection).error(408, "REQUEST_TIMEOUT")


def test_an_upload_that_ends_short_counts_as_cancelled(zoo):
    before = zoo.metric("requests_total", model="house", code="CANCELLED")
    connection = zoo.begin_upload("house", len(BODY) + 10, BODY)
    connection.shutdown(socket.SHUT_WR)
    assert "short of its Content-Length" in read_reply(connection).error(499, "CANCELLED")
    wait_until(lambda: zoo.metric("requests_total", model="house", code="CANCELLED") > before)


@pytest.mark.parametrize(("offered", "kept"), [("trace-7", True), ("a b\tc", False), ("x" * 200, False)])
def test_a_callers_request_id_reaches_the_op_if_it_is_safe(zoo, offered, kept):
    reply = zoo.predict("obey", {"x": ROW}, "report", {"X-Request-Id": offered}, parameters={"do": "report"})
    assert reply.result["report"] == [reply.headers["X-Request-Id"], "report", "None"]
    assert (reply.headers["X-Request-Id"] == offered) == kept


@pytest.mark.parametrize(
    ("action", "status", "cause"),
    [
        ("refuse", 400, "x must be a house"),
        (
            "fail",
            500,
            "step \"Obey\" failed: FileNotFoundError: [Errno 2] No such file or directory: 'table.csv'",
        ),
        ("exit", 500, "SystemExit: 3"),
        ("scribble", 500, "read-only"),
        ("return_a_list", 500, "returned a list; expected a dict"),
        ("return_an_object", 500, 'returned "x", which is not a tensor'),
    ],
)
def test_a_failing_op_fails_one_request_and_names_the_cause(zoo, action, status, cause):
    assert cause in zoo.predict("obey", {"x": ROW}, parameters={"do": action}).error(status)
    assert_same(zoo.predict("obey", {"x": ROW}).result, EXPECTED)


def test_the_log_has_the_traceback_under_the_request_id(zoo):
    request_id = zoo.predict("obey", {"x": ROW}, parameters={"do": "fail"}).headers["X-Request-Id"]
    assert "/var/secret/table.csv" in zoo.log.partition(request_id)[2]


def test_metadata_and_health(zoo):
    metadata = zoo.get("/tokens/metadata").json
    assert metadata["inputs"][0] == {
        "name": "input_ids",
        "dtype": "int64",
        "shape": [-1, -1],
        "batch_axis": True,
        "optional": False,
        "id_limit": len(VOCABULARY),
        "from_offsets": False,
        "column": False,
        "base64": False,
        "labels": [],
        "nullable": False,
    }
    assert [output["name"] for output in metadata["outputs"]] == ["last_hidden_state", "pooled_output"]
    assert [step["op"] for step in metadata["pipeline"]] == ["reader", "infer", "pool", "response"]
    assert zoo.get("/health/live").json == {"live": True}
    assert zoo.get("/health/ready").json["ready"] is True


@pytest.mark.parametrize(
    "feed",
    [
        [{"input_ids": [2, 13, 3]}, {"input_ids": [2, 14, 15, 16, 3]}],
        [token_feed("a"), token_feed("bcd")],
        {"input_ids": [2, 13, 3, 2, 14, 15, 16, 3], "input_ids.lod": [0, 3, 8]},
        {"input_ids": [[2], [13], [3], [2], [14], [15], [16], [3]], "input_ids.lod": [0, 3, 8]},
    ],
    ids=["samples", "samples with masks", "offsets", "a column"],
)
def test_rows_of_different_lengths_come_back_with_their_offsets(zoo, feed):
    alone = [direct(MODELS["tokens"], token_feed(row))["last_hidden_state"][0] for row in ("a", "bcd")]
    expected = {
        "last_hidden_state": np.concatenate(alone),
        "last_hidden_state.lod": [0, 3, 8],
        "pooled_output": [embedding("a"), embedding("bcd")],
    }
    for model in ("tokens", "text"):
        assert_same(zoo.predict(model, feed).result, expected)
    with zoo.client("tokens") as client:
        assert_same(client.predict(feed, list(expected)), expected)


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [
        ([1, 3], "runs from 1 to 3; expected from 0 to 3"),
        ([0, 4], "runs from 0 to 4; expected from 0 to 3"),
        ([0, 2, 1, 3], "falls from 2 to 1 at [2]"),
        ([0, -(2**63), 2**63 - 1, 3], "falls from 0"),
        ([0], "expected int64 offsets"),
        ([[0, 3]], "expected int64 offsets"),
        ([0, 1.5, 3], "expected an integer"),
    ],
)
def test_bad_offsets_are_a_400(zoo, offsets, cause):
    assert cause in zoo.predict("tokens", {"input_ids": [2, 5, 3], "input_ids.lod": offsets}).error(400)
