"""A chat's tools, and their calls, to and from the `generate` op's form."""

import secrets
from typing import Any

from opserve_proxy.dialects.openai.fields import Fields


def tool_parameters(body: Fields) -> dict[str, Any]:
    """A None leaves the setting to the model."""
    tools = [_tool(tool) for tool in body.objects("tools")]
    parallel = None if body.get("parallel_tool_calls") is None else body.switch("parallel_tool_calls")
    return {"tools": tools or None, "parallel_tool_calls": parallel} | _choice(body)


def earlier_call(call: Fields) -> dict[str, Any]:
    """One that an assistant's message holds. OpenAI's client adds `index` and `parsed_arguments` to those it read."""
    id, function = call.text("id"), _function(call, "index")
    named = {key: function.text(key) for key in ("name", "arguments")}
    function.finish({"parsed_arguments": [...]})
    return {"id": id, "type": "function", "function": named}


def as_call(entry: dict[str, Any]) -> dict[str, Any]:
    """An entry with no name continues a call in a stream."""
    function = {key: value for key, value in entry.items() if key != "index"}
    # Mistral's chat templates refuse an id that is not nine letters and digits.
    return {"function": function} | ({"id": secrets.token_hex(5)[:9], "type": "function"} if "name" in entry else {})


def _tool(tool: Fields) -> dict[str, Any]:
    function = _function(tool)
    translated = {
        "name": function.text("name"),
        "description": function.text("description", ""),
        "parameters": function.schema("parameters", {}),
    }
    # Every tool is strict.
    function.switch("strict")
    function.finish({})
    return translated


def _choice(body: Fields) -> dict[str, Any]:
    if not isinstance(given := body.get("tool_choice"), dict):
        return {"tool_choice": None if given is None else body.choice("tool_choice", ("auto", "none", "required"))}
    choice = body.object("tool_choice")
    if choice.choice("type", ("function", "allowed_tools")) == "function":
        return {"tool_choice": "required", "allowed_tools": [_name(choice)], "parallel_tool_calls": False}
    allowed = choice.object("allowed_tools")
    mode, names = allowed.choice("mode", ("auto", "required")), list(map(_name, allowed.objects("tools")))
    choice.finish({})
    allowed.finish({})
    return {"tool_choice": mode, "allowed_tools": names}


def _name(tool: Fields) -> str:
    function = _function(tool)
    name = function.text("name")
    function.finish({})
    return name


def _function(wrapper: Fields, *hints: str) -> Fields:
    wrapper.choice("type", ("function",), "function")
    function = wrapper.object("function")
    wrapper.finish({key: [...] for key in hints})
    return function
