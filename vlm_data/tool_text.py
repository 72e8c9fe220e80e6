"""Tools for a chat template that knows none: schemas, calls and results as text, in the Hermes form.

It is the form that the Qwen2.5 language model inside Qwen2.5-VL and InternVL3 was trained on, to the letter.
"""

import json
from itertools import groupby
from typing import Any

from vlm_data.conversation import Conversation, Part, Turn

_SCHEMAS = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n{}\n</tools>\n\n"
    "For each function call, return a json object with function name and arguments within <tool_call></tool_call> "
    'XML tags:\n<tool_call>\n{{"name": <function-name>, "arguments": <args-json-object>}}\n</tool_call>'
)


def tools_as_text(conversation: Conversation, default_system: str) -> list[Turn]:
    turns: list[Turn] = []
    for role, run in groupby(conversation.turns, lambda turn: turn.role):
        alike = list(run)
        turns += [_results(alike)] if role == "tool" else map(_with_calls, alike)
    if conversation.tools:
        system = turns.pop(0).parts if turns[0].role == "system" else [default_system]
        schemas = _SCHEMAS.format("\n".join(map(_json, conversation.tools)))
        turns.insert(0, Turn("system", [*system, "\n\n" * any(system) + schemas]))
    return turns


def _with_calls(turn: Turn) -> Turn:
    if not turn.calls:
        return turn
    calls = (_json({"name": call.name, "arguments": call.arguments}) for call in turn.calls)
    text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return turn._replace(parts=[*turn.parts, "\n" * any(turn.parts) + text], calls=())


def _results(turns: list[Turn]) -> Turn:
    parts: list[Part] = []
    for turn in turns:
        parts += ["\n" * bool(parts) + "<tool_response>\n", *turn.parts, "\n</tool_response>"]
    return Turn("user", parts)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
