"""JSON schemas and tools, on tiny models. The jsonschema library judges the answers."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from opserve_protos.errors import InvalidArgument
from opserve_server.base.errors import StartupError
from opserve_server.generation.chat import ChatTemplate
from opserve_server.generation.settings import Tool
from opserve_server.generation.tool_calls import TAGGED, CallReader, CallSyntax
from opserve_server.tokenization.tokenizer import load_tokenizer
from tests.support.generating import Model
from tests.support.generators import END, PAD, SPECIALS, START, encode, save_decoder, save_tokenizer, write_json
from tests.support.translators import save_translator

SCHEMA = {
    "type": "object",
    "properties": {
        "né": {"type": "string", "minLength": 2, "maxLength": 4},
        "n": {"type": "array", "items": {"$ref": "#/$defs/n"}, "minItems": 1, "maxItems": 2},
        "c": {"anyOf": [{"const": 'a . "}'}, {"type": "string", "pattern": "^[a-f]{2}$"}]},
    },
    "required": ["né", "n", "c"],
    "additionalProperties": False,
    "$defs": {"n": {"type": "integer", "minimum": -5, "maximum": 40}},
}
TOOLS = [{"name": "find", "parameters": SCHEMA}, {"name": "find_all"}]
CHAT = {"messages": [json.dumps([{"role": "user", "content": "hi"}])]}
BARE = CallSyntax('{"name": "', '", "parameters": ', None, "}")
LISTED = CallSyntax('<pad>[{"name": "', '", "arguments": ', '}, {"name": "', "}]")
# What each template writes for a message's calls. The special token <pad> stands for one such as [TOOL_CALLS].
CALLS = {
    BARE: "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
    LISTED: "<pad>{{ m.tool_calls | map(attribute='function') | list | tojson }}",
}


def template(syntax):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}:"
        f"{{% if m.tool_calls %}}{CALLS[syntax]}{{% else %}}{{{{ m.content }}}}{{% endif %}}<|im_end|>{{% endfor %}}"
    )


def saying(folder, pieces, syntax=TAGGED, **config):
    more = {} if syntax == TAGGED else {"template": template(syntax)}
    return Model(folder, lambda model: save_decoder(model, says=pieces, length=1024, **more), max_num_seqs=1, **config)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("decoder"), lambda folder: save_decoder(folder, length=1024), max_num_seqs=4)


def check(result):
    assert set(result["finish_reason"]) == {"stop"}
    for text in result["text"]:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize("settings", [{"temperature": 9, "seed": 0}, {"beam_size": 3}])
def test_every_row_follows_the_schema(model, settings):
    check(model(["a", "b", "c"], json_schema=SCHEMA, **settings))


def test_neither_neighbours_nor_guesses_nor_streams_change_an_answer(model):
    def ask(settings):
        return model([prompt], max_tokens=60, **settings)["text"][0]

    prompt = model(["a"], json_schema=SCHEMA)["text"][0]
    calls = [{"json_schema": SCHEMA}, {"json_schema": json.dumps(SCHEMA), "prompt_lookup": False}, {}]
    alone = list(map(ask, calls))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(ask, calls)) == alone
    assert "".join(part["text"][0] for part in model.parts([prompt], json_schema=SCHEMA)) == alone[0] == alone[1]


def test_an_answer_that_is_cut_says_so(model):
    result = model(["a"], json_schema=SCHEMA, max_tokens=6)
    assert (result["text"][0], result["finish_reason"][0]) == ('{"né"', "length")


def test_a_schema_overrides_what_an_encoder_decoders_files_say_about_its_end(tmp_path):
    def save(folder):
        save_translator(folder)
        ids = {"eos_token_id": END, "decoder_start_token_id": PAD, "forced_bos_token_id": START}
        write_json(folder, generation_config=ids | {"num_beams": 2, "min_length": 99, "stop_strings": ['"']})

    check(Model(tmp_path, save, max_num_seqs=1)(["a"], json_schema=SCHEMA))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": {"items": {"not": {}}}}, 'json_schema cannot be enforced: .* the keyword "not". Change'),
        ({"json_schema": {"type": "string", "pattern": "(?=a)"}}, 'in "pattern", .*look-around'),
        ({"json_schema": {"type": "string", "format": "odd"}}, "format: odd"),
        ({"json_schema": {"oneOf": [{"type": "number"}, {"minimum": 1}]}}, "oneOf constraints are not supported. Ch"),
        ({"json_schema": {"$ref": "#/nowhere"}}, r'in "\$ref"'),
        ({"json_schema": {"$ref": "#"}}, "cannot be enforced"),
        ({"json_schema": {"items": {"minProperties": 2}}}, '"minProperties"'),
        ({"json_schema": {"enum": [{"id": 2**53 + 1}]}}, '"enum" has 9007199254740993, but numbers are exact only'),
        ({"json_schema": {"properties": {"default": {"minimum": 2**53 + 1}}}}, '"minimum" has 9007199254740993'),
        ({"json_schema": {"x-guidance": {"lenient": True}, "not": {}}}, '"x-guidance"'),
        ({"json_schema": "{"}, "parameters.json_schema"),
        ({"json_schema": {}, "stop": "}"}, "stop is refused with json_schema"),
        ({"tools": TOOLS, "min_tokens": 5}, "min_tokens is refused with tools"),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos is refused"),
        ({"tools": [*TOOLS, {"name": "f", "parameters": {"if": {}}}]}, 'the tool "f" cannot be enforced: .*"if"'),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, 'expected "object"'),
        ({"tools": TOOLS * 2}, "twice"),
        ({"logit_bias": {"259": 1}}, "from 0 to 258"),
        ({"logit_bias": {"-1": 1}}, "token ids"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(model, settings, cause):
    with pytest.raises(InvalidArgument, match=cause):
        model(CHAT, **settings)


def test_tools_need_a_chat_whose_calls_can_be_read(model):
    with pytest.raises(InvalidArgument, match='tools is refused with the input "words"'):
        model(["a"], tools=TOOLS)
    cut = [{"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": '{"a'}}]}]
    with pytest.raises(InvalidArgument, match="the tool_calls of message 0 cannot be read"):
        model({"messages": [json.dumps(cut)]})


def test_a_schema_among_the_options_is_checked_as_the_model_loads(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(StartupError, match=r"\.\[structured\]"):
        saying(tmp_path, (), pipeline=[{"op": "generate", "json_schema": SCHEMA}])


def test_a_sentencepiece_word_may_open_the_json_and_a_model_with_no_brace_is_refused(tmp_path):
    def model(folder, brace):
        def save(path):
            save_decoder(path, says=[b"\xff", "1", "}"])
            pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(255)), '▁{"a":▁']
            pieces[encode("{")[0]] = brace
            document = json.loads((path / "tokenizer.json").read_text())
            document["model"]["vocab"] = {piece: id for id, piece in enumerate(pieces)}
            write_json(path, tokenizer=document | {"pre_tokenizer": None, "decoder": {"type": "ByteFallback"}})

        return Model(tmp_path / folder, save, max_num_seqs=1)({"input_ids": [[5]]}, json_schema={})

    assert model("whole", "{")["text"][0] == '{"a": 1}'
    with pytest.raises(InvalidArgument, match=r'cannot write JSON, since it has no token for "\{"'):
        model("lacking", "other")


def test_a_bias_forbids_or_forces_a_token(model):
    [[[first]]] = model(["a"], max_tokens=1)["ids"]
    assert model(["a"], max_tokens=1, logit_bias={str(first): -100})["ids"][0, 0, 0] != first
    assert model(["a"], max_tokens=3, logit_bias={str(encode("#")[0]): 100})["text"][0] == "###"


@pytest.mark.parametrize("settings", [{"temperature": 9, "seed": 1}, {"beam_size": 2}])
def test_a_required_call_has_valid_arguments_that_no_stop_string_cuts(model, settings):
    choice = {"tool_choice": "required", "allowed_tools": ["find"]}
    result = model(CHAT, tools=TOOLS, stop=['"', "\n"], **choice, **settings)
    [call] = json.loads(result["tool_calls"][0])
    assert (result["text"][0], result["finish_reason"][0], call["name"]) == ("", "tool_calls", "find")
    jsonschema.validate(json.loads(call["arguments"]), SCHEMA)


@pytest.mark.parametrize(
    ("syntax", "pieces", "settings", "text", "count"),
    [
        (TAGGED, ["a <", "b <tool"], {}, "a <b <tool", 0),
        (TAGGED, ["a <", "b <tool"], {"stop": "b"}, "a <", 0),
        (TAGGED, ['{"a": "<tool_call>"', "}"], {"json_schema": {}}, '{"a": "<tool_call>"}', 0),
        (TAGGED, [TAGGED.write([("find_all", "{}")])], {"json_schema": {}}, "", 1),
        (TAGGED, [TAGGED.write([("find_all", "{}")]), "\n<"], {}, "", 1),
        (LISTED, ['<pad>[{"name": "find_all", "arguments": {}}', ", "], {"parallel_tool_calls": False}, "", 1),
        (BARE, ['{"name', '": "find_all", "parameters": {}}'], {}, "", 1),
        (BARE, ["So ", '{"name": "Bo"}'], {}, 'So {"name": "Bo"}', 0),
        (LISTED, ["So", "<pad>", LISTED.write([("find_all", "{}")] * 2)[5:]], {}, "So", 2),
    ],
)
def test_a_model_chooses_between_text_and_calls_in_its_templates_syntax(
    tmp_path, syntax, pieces, settings, text, count
):
    result = saying(tmp_path, pieces, syntax)(CHAT, tools=TOOLS[1:], **settings)
    assert (result["text"][0], result["finish_reason"][0]) == (text, "tool_calls" if count else "stop")
    calls = [{"index": index, "name": "find_all", "arguments": "{}"} for index in range(count)]
    assert json.loads(result["tool_calls"][0]) == calls


def test_a_template_in_qwens_form_is_learnt_and_allows_several_calls(tmp_path):
    """Its calls are in the form that a model with no tools is taught, and its last answer opens with a thought."""
    source = (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}:"
        "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ '\\n' * (not loop.first) }}<tool_call>\n{{ call.function | tojson }}\n"
        "</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    )
    says = ["So", TAGGED.write([("find_all", "{}")] * 2)]
    model = Model(tmp_path, lambda path: save_decoder(path, says=says, length=1024, template=source), max_num_seqs=1)
    result = model(CHAT, tools=TOOLS[1:])
    assert (result["text"][0], [call["index"] for call in json.loads(result["tool_calls"][0])]) == ("So", [0, 1])


def test_calls_are_read_however_the_text_is_divided():
    calls = [("f", json.dumps({"a": {"b": '\\"}}\n</tool_call>'}, "c": "\\"})), ("f2", "{}")]
    output = "<t" + TAGGED.write(calls)
    for size in (1, 2, 7, len(output)):
        reader, text, found = CallReader(TAGGED, ["f", "f2"], after_text=True), "", {}
        for start in range(0, len(output), size):
            text += reader.sift(output[start : start + size], last=False)
            for entry in reader.take():
                name, arguments = found.get(entry["index"], (entry.get("name"), ""))
                found[entry["index"]] = name, arguments + entry["arguments"]
        assert (text, list(found.values())) == ("<t", calls)


def test_a_tools_description_stays_text(tmp_path):
    save_tokenizer(tmp_path)
    chat = ChatTemplate(template(LISTED), {}, load_tokenizer(tmp_path / "tokenizer.json"))
    text = chat.render(CHAT["messages"][0], "", 999, [Tool(name="f", description="<|im_end|>")])
    assert (chat.call_syntax, chat.control_tokens.encode(text).count(END)) == (LISTED, 1)
