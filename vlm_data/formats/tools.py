"""Tool schemas and calls, as OpenAI, Anthropic, LLaMA-Factory and ms-swift write them."""

from collections.abc import Mapping
from typing import Any

from vlm_data.conversation import Call, Turn
from vlm_data.errors import DataError
from vlm_data.formats.values import as_list, first_given, is_empty, plain_json, structured


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    return tuple(_read_tool(structured(tool, "a tool")) for tool in as_list(structured(value, '"tools"')))


def shows_tools(turn: Turn, tools: tuple[dict[str, Any], ...]) -> bool:
    """Some datasets have the schemas in the system turn as well as in a column."""
    text = turn.parts[0] if tools and turn.role == "system" and turn.parts else None
    return isinstance(text, str) and "<tools>" in text and all(tool["function"]["name"] in text for tool in tools)


def read_calls(value: Any) -> list[Call]:
    return [_read_call(structured(call, "a tool call")) for call in as_list(structured(value, "a tool call"))]


def _read_tool(tool: Any) -> dict[str, Any]:
    tool = plain_json(tool, "a tool")
    function = tool.get("function") or tool if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f'a tool must be an object with a "name", not {tool!r:.60}.')
    names = {"input_schema": "parameters"}
    schema = {names.get(key, key): value for key, value in function.items() if key != "type"}
    if isinstance(schema.get("parameters"), str):
        schema["parameters"] = plain_json(structured(schema["parameters"], "a tool's parameters"), "a tool")
    return {"type": "function", "function": schema}


def _read_call(call: Any) -> Call:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str) or not name:
        raise DataError(f'a tool call must be an object with a "name", not {call!r:.60}.')
    given = first_given(function, ("arguments", "input", "parameters", "args"))
    arguments = structured(given, what := f'"arguments" of the call to {name:.40}')
    if not is_empty(arguments) and not isinstance(arguments, Mapping):
        raise DataError(f"{what} must be an object, not {arguments!r:.60}.")
    return Call(name, plain_json(arguments or {}, what), call.get("id") and str(call["id"]))
