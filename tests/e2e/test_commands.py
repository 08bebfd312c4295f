"""`opserve status` and `opserve predict`, and every command's help."""

import json
import os
import pty
import shlex
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

from opserve_server.cli.main import main
from tests.support.models import direct, embedding, house, random
from tests.support.servers import OPSERVE, free_port

TABLE = "id,string,int64,float64\n1,café,1200,0.25\n2,a b,-3,1234.5\n"
VALUES = [("café", 1200, 0.25), ("a b", -3, 1234.5)]


def run(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def answers(result):
    return [json.loads(line) for line in result.stdout_bytes.splitlines()]


def echoed(result):
    return [tuple(line["result"][f"out_{name}"] for name in ("string", "int64", "float64")) for line in answers(result)]


@pytest.fixture
def predict(zoo, tmp_path):
    def on_file(model, content, *arguments, name="rows.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return run("predict", model, "--server", zoo.grpc, "--file", tmp_path / name, *arguments)

    return on_file


@pytest.mark.parametrize("command", [[], *([name] for name in main.commands)], ids=str)
def test_each_commands_help_has_examples_that_use_only_its_flags(command):
    text = run(*command, "--help").stdout
    examples = [line for line in text.partition("Example")[2].splitlines() if line.strip().startswith("opserve ")]
    assert examples
    for words in map(shlex.split, examples):
        assert words[1 : 1 + len(command)] == command
        flags = {flag for parameter in main.commands[words[1]].params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= flags


def test_status_prints_each_model(zoo):
    result = run("status", env={"OPSERVE_SERVER": zoo.grpc})
    first, headings, *rows = result.stdout.splitlines()
    assert (result.exit_code, first, len(rows)) == (0, f"{zoo.grpc} is ready", len(zoo.statuses()))
    assert rows[0].split()[:5] == ["house", "1", "ready", "cpu", "fp32"]
    assert rows[0][headings.index("INPUTS") :] == "x"


@pytest.mark.parametrize("command", [["status"], ["predict", "--feed", "{}"]])
def test_a_server_that_is_not_there_is_exit_code_2(command):
    result = run(*command, "--server", address := f"127.0.0.1:{free_port()}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"cannot reach the opserve gRPC server at {address}" in result.stderr


def test_the_http_port_is_named_as_a_cause(zoo):
    result = run("status", "--server", zoo.http)
    assert (result.exit_code, "is the HTTP port" in result.stderr) == (2, True)


def test_one_request_prints_what_http_gives(zoo):
    feed = [{"a": [[1, 0, -1]] * 2, "b": [[0, 0, 4]] * 2}] * 2
    result = run("predict", "ratio", "--server", zoo.grpc, "--feed", json.dumps(feed))
    assert (result.exit_code, answers(result)) == (0, [{"result": {"y": [[["Infinity", "NaN", -0.25]] * 2] * 2}}])
    result = run("predict", "house", "--server", zoo.grpc, "--feed", '{"x": [1]}')
    assert (result.exit_code, answers(result)[0]["error"]["code"]) == (1, "INVALID_ARGUMENT")


def test_results_keep_their_order_and_a_bad_row_fails_alone(predict):
    rows = random(200, 13)
    lines = [json.dumps({"id": number, "x": row.tolist()}).encode() for number, row in enumerate(rows)]
    bad = {3: (b'{"x": [1], "id": 3}', "expects 13"), 50: (b"{oops", "cannot read"), 51: (b"[1]", "is a list")}
    bad |= {
        9: (b'{"x": [NaN]}', "in quotes"),
        70: (b'{"x": "\xe9"}', "not UTF-8"),
        199: (b'{"y": 1}', 'no column for "x"'),
    }
    content = b"\n".join(bad[number][0] if number in bad else line for number, line in enumerate(lines))
    result = predict("house", content, "--fetch", "y", "--keep", "id", name="rows.jsonl")
    assert result.exit_code == 1
    assert result.stderr.startswith("200 rows, 6 failed; the first, on line 4: feed.x has 1 value")
    expected = direct(house(), {"x": rows})["y"]
    for number, (answer, y) in enumerate(zip(answers(result), expected, strict=True)):
        if number in bad:
            assert answer["error"]["line"] == number + 1
            assert bad[number][1] in answer["error"]["message"]
        else:
            assert answer == {"kept": {"id": number}, "result": {"y": [pytest.approx(y, abs=1e-5)]}}


@pytest.mark.parametrize(
    "saved",
    [
        TABLE,
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("\n", "\r"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        TABLE.replace("\n", ",\n") + ",,,,\n \n",
        "sep=;\n" + TABLE.replace(",", ";").replace("0.25", "0,25").replace("1234.5", "1.234,5"),
        "Export\nmade by,me\n\n" + TABLE.replace("string", "STRING ").replace("1234.5", '"1,234.5"'),
        TABLE.replace("1200", '"1,200"'),
        f"```csv\n{TABLE.replace('1200', '1.2E3').replace('-3', '-3.0')}```\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_values(predict, saved):
    result = predict("echo", saved)
    assert (result.exit_code, echoed(result)) == (0, VALUES)
    assert 'no such input: "id"' in result.stderr


def test_json_lines_as_people_save_them_give_the_same_values(predict):
    lines = [json.dumps(dict(zip(("String", "int64", "float64"), row, strict=True))) for row in VALUES]
    saved = "\r\n".join(["```json", "// a note", lines[0], "  ", lines[1], "```"]).encode("utf-8-sig")
    assert echoed(predict("echo", saved, name="rows.JSONL")) == VALUES


def test_a_number_in_doubt_is_refused_until_the_decimal_mark_is_given(predict):
    table = "string;int64;float64\na;1.000;1,250\n"
    assert (
        "could be 1.0 or 1000; give the file's decimal mark" in answers(predict("echo", table))[0]["error"]["message"]
    )
    assert echoed(predict("echo", table, "--decimal", ",")) == [("a", 1000, 1.25)]
    assert echoed(predict("echo", table, "--decimal", ".")) == [("a", 1, 1250)]


def test_cells_are_read_by_their_inputs_types(predict):
    result = predict("echo", f'string,int64,bool\n007,{2**63 - 1},TRUE\n"a,\n""b""","[1, 2]",0\n')
    assert [line["result"] for line in answers(result)] == [
        {"out_string": "007", "out_int64": 2**63 - 1, "out_bool": True},
        {"out_string": 'a,\n"b"', "out_int64": [1, 2], "out_bool": False},
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,,1", 'column "int64" is empty; expected a number'),
        ("a,1,#N/A", 'column "float64" is "#N/A"'),
        ("a,1,1e999", "expected a number"),
        ("a,1.5,1", "expected an integer"),
        ('a,"[1 2]",1', "expected a list in JSON"),
        ("a,1", "has 2 cells, but the header has 3"),
        ("a, b,1,1", 'put a cell that holds "," in quotes'),
        ('"a" b,1,1', "must end with one"),
    ],
)
def test_a_bad_csv_row_gives_its_line_and_cause(predict, row, cause):
    bad, good = answers(predict("echo", f"string,int64,float64\n{row}\nb,2,3\n"))
    assert (bad["error"]["line"], good["result"]["out_int64"]) == (2, 2)
    assert cause in bad["error"]["message"]


@pytest.mark.parametrize(("last", "text"), [("d", "d"), ('"d\ne"', "d\ne")])
def test_a_quote_that_is_not_closed_fails_only_its_own_row(predict, last, text):
    bad, *good = answers(predict("echo", f'int64,string\n1,"a\n2,b\n3,c\n4,{last}\n5,f\n'))
    assert (bad["error"]["line"], "must end with one" in bad["error"]["message"]) == (2, True)
    assert [line["result"]["out_string"] for line in good] == ["b", "c", text, "f"]


def test_an_input_can_come_from_other_columns(predict):
    row, names = random(1, 13), [f"f{number}" for number in range(13)]
    table = f"{','.join(reversed(names))}\n{','.join(map(str, row[0, ::-1]))}\n"
    [answer] = answers(predict("house", table, "--input", f"x={','.join(names)}"))
    np.testing.assert_allclose(answer["result"]["y"], direct(house(), {"x": row})["y"], atol=1e-5)
    result = predict("text", 'Review\nhello\n""\n', "--input", "words=review", "--fetch", "pooled_output")
    vectors = [answer["result"]["pooled_output"][0] for answer in answers(result)]
    np.testing.assert_allclose(vectors, [embedding(["hello"]), embedding([])], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "content", "arguments", "cause"),
    [
        ("a.csv", "", [], "has no rows"),
        ("a.csv", "a,b\n1,2\n", [], 'no column for "x"; found "a", "b"'),
        ("a.csv", "x,x\n1,2\n", [], '2 columns are named "x"'),
        ("a.csv", "x\n1\n".encode("utf-16"), [], "save the file as UTF-8"),
        ("a.csv", "x\n1\n", ["--input", "x=xs"], 'no column "xs"'),
        ("a.csv", "x\n1\n", ["--fetch", "w"], 'unknown output "w"'),
        ("a.json", '[\n{"x": 1}\n]', [], "one JSON array"),
        ("a.xlsx", "x", [], "pass --format"),
    ],
)
def test_a_fault_of_the_whole_file_sends_nothing(predict, name, content, arguments, cause):
    result = predict("house", content, *arguments, name=name)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_a_list_without_brackets_is_not_taken_for_one_number(predict):
    assert "expected a list in JSON" in answers(predict("wide", 'x\n"1,2"\n'))[0]["error"]["message"]


def test_a_pipe_is_read_only_a_little_ahead_and_a_terminal_shows_progress(zoo, tmp_path):
    (started := tmp_path / "started").touch()
    told = json.dumps({"started": str(started), "do": "nap", "seconds": 0.01})
    arguments = ["--server", zoo.grpc, "--file", "-", "--format", "jsonl", "--parameters", told, "--concurrency", "2"]
    # As large as a pipe's buffer, so that each write waits for the command to read.
    line = json.dumps({"x": [1] * 13, "padding": "." * 2**16}).encode() + b"\n"
    screen, terminal = pty.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal}
    with subprocess.Popen([*OPSERVE, "predict", "obey", *arguments], **pipes) as process:
        for sent in range(30):
            process.stdin.write(line)
            assert sent - len(started.read_text().split()) <= 10
        assert (len(process.communicate()[0].splitlines()), process.returncode) == (30, 0)
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "wb"):
        assert b"1 row, 0 failed" in shown.read(4096)


def test_a_long_text_fails_unless_a_cut_is_asked_for_and_then_the_output_says_so(predict):
    table = f"words\nhello\n{'hello ' * 40}\n"
    assert ["error" in answer for answer in answers(predict("text", table))] == [False, True]
    result = predict("text", table, "--truncate")
    assert [answer.get("truncated_rows") for answer in answers(result)] == [None, [0]]
    assert (result.exit_code, result.stderr) == (0, "2 rows, 1 truncated, 0 failed\n")


def test_an_empty_cell_is_a_missing_value_where_the_input_takes_those(predict):
    result = predict("echo", "float32,float64\n1,\n,\n\n3,4\n")
    rows = [list(answer["result"].values()) for answer in answers(result)]
    assert (result.exit_code, rows) == (0, [[1, "NaN"], ["NaN", "NaN"], [3, 4]])
