"""Messages to turns: roles, weights, reasoning, tool calls and their results."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from vlm_data.conversation import Call, NextWeight, Part, Role, Turn
from vlm_data.errors import DataError
from vlm_data.formats.listed import MEDIA_KEYS
from vlm_data.formats.parts import NO_AUDIO, Result, Thought, joined, read_content
from vlm_data.formats.tools import read_calls
from vlm_data.formats.values import as_list, first_given, is_empty, number, one_of, plain_json, tidied

MAX_TURNS = 10_000
MAX_WEIGHTS = 256  # in one answer
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_CALLING_ROLES = ("tool_call", "function_call")
_NAMES: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt", "pretrain", *_CALLING_ROLES),
    "tool": ("tool", "function", "observation", "tool_response"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
_PLAIN_ROLES = {name: role for name, role in _ROLES.items() if role != "tool" and name not in _CALLING_ROLES}
_WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training", "loss_mask", "step_loss_mask")
_MEDIA_KEYS = frozenset({*MEDIA_KEYS, "image_url", "video_url"})
_ONLY_THINKING = re.compile(r"\s*<think>.*</think>\s*", re.DOTALL)


def read_turns(messages: list[Any]) -> list[Turn]:
    require_few_turns(len(messages))
    turns: list[Turn] = []
    answers: dict[int, _Answer] = {}  # by place, those that another assistant message follows
    for count, message in enumerate(messages):
        if type(message) is dict and len(message) == 2:  # nearly all are a role and its text
            name, text = message.get("role") or message.get("from"), message.get("content") or message.get("value")
            role = _PLAIN_ROLES.get(name) if type(name) is str and type(text) is str else None
            if role is not None and not (turns and turns[-1].role == role):
                turns.append(Turn(role, [text]))  # type: ignore[list-item]
                continue
        try:
            for turn in _read_message(message):
                if turns and turns[-1].role == turn.role == "assistant":
                    place = len(turns) - 1
                    answer = answers[place] = answers.get(place) or _Answer(turns[place])
                    if answer.goes_on(messages[count - 1], message, turn):
                        answer.add(turn)
                        continue
                turns.append(turn)
        except DataError as error:
            raise DataError(f"turn {count + 1}: {error.cause}") from None
    for place, answer in answers.items():
        turns[place] = answer.whole()
    return _results_in_order(turns) if [turn for turn in turns if turn.call_id] else turns


def require_few_turns(count: int) -> None:
    if count > MAX_TURNS:
        raise DataError(f"it has {count:,} turns, over the limit of {MAX_TURNS:,}.")


def role_name(message: Any) -> str | None:
    name = (message.get("role") or message.get("from")) if isinstance(message, (dict, Mapping)) else None
    return None if name is None else str(name).strip().lower()


def role_of(message: Any) -> Role | None:
    return _ROLES.get(role_name(message) or "")


def read_weight(fields: Mapping[str, Any], keys: Iterable[str]) -> float | None:
    """The product of the weights and switches that are given."""
    weight = None
    for key in keys:
        if key in fields and not is_empty(fields[key]):
            if (factor := number(fields[key])) is None or not 0 <= factor <= 1e6:
                raise DataError(f'"{key}" must be true, false or a number from 0 to 1e6, not {fields[key]!r:.40}.')
            weight = factor * (1.0 if weight is None else weight)
    return weight


def _read_message(message: Any) -> Iterator[Turn]:
    if not isinstance(message, Mapping):
        raise DataError(f"a turn must be an object, not {type(message).__name__}.")
    message = tidied(message)
    if (role := _ROLES.get((name := role_name(message)) or "")) is None:
        raise DataError(f'the "role" or "from" is {name!r:.40}, and must be one of {", ".join(_ROLES)}.')
    content = first_given(message, ("content", "value"))
    if message.get("audio") or message.get("audios"):
        raise DataError(NO_AUDIO)
    for key in _MEDIA_KEYS.intersection(message):
        if not is_empty(message[key]):
            raise DataError(f'"{key}" is not read on a turn. Make it a part of the content, or list it in the record.')
    weight = read_weight(message, _WEIGHT_KEYS)
    weight = 0.0 if message.get("masked") is True else weight  # torchtune's
    if weight and role != "assistant":
        raise DataError(f'only answers have a weight. To train on a {role} turn too, remove it and use train_on="all".')
    calls = read_calls(one_of(message, ("tool_calls", "function_call")))
    thoughts = as_list(one_of(message, REASONING_KEYS))
    if content is None and not calls and not thoughts:
        raise DataError('it has no "content" or "value".')
    if name in _CALLING_ROLES:
        content, written = _before_call(content)
        calls += read_calls(written)

    if role == "tool" and isinstance(content, str) and (results := _unwrapped(content)):
        for result in results:
            yield from _read_result(Result(result, message.get("tool_call_id")))
        return

    parts = []
    for piece in read_content(_as_result(content) if role == "tool" else content):
        if isinstance(piece, Result):
            yield from _read_result(piece)
        elif isinstance(piece, Call):
            calls.append(piece)
        elif isinstance(piece, Thought):
            thoughts.append(piece.text)
        else:
            parts.append(piece)
    if not all(isinstance(thought, str) for thought in thoughts):
        raise DataError(f"reasoning must be text, not {thoughts!r:.60}.")
    if role != "assistant" and (calls or thoughts):
        raise DataError(f"a {role} turn has reasoning or a tool call, which only an answer can have.")
    if parts or role != "user" or is_empty(content):
        weights, call_id = (weight if weight is not None and role == "assistant" else 1.0,), message.get("tool_call_id")
        yield Turn(role, joined(parts), weights, "\n".join(thoughts), tuple(calls), call_id and str(call_id))


def _before_call(content: Any) -> tuple[str, Any]:
    """LLaMA-Factory lets a think block stand before a call's JSON, and tags around it."""
    if not isinstance(content, str):
        return "", content
    thinking = _ONLY_THINKING.match(content)
    calls = content[thinking.end() :] if thinking else content
    if calls.lstrip().startswith("<tool_call>"):
        calls = [call.partition("</tool_call>")[0] for call in calls.split("<tool_call>")[1:]]  # type: ignore[assignment]
    return thinking[0] if thinking else "", calls


def _unwrapped(content: str) -> list[str]:
    """Results that already have the tags which a template puts around each."""
    first, *rest = content.split("<tool_response>")
    results = [stretch.partition("</tool_response>") for stretch in rest]
    is_wrapped = not first.strip() and all(end and not after.strip() for _, end, after in results)
    return [text.strip("\n") for text, _, _ in results] if is_wrapped else []


def _as_result(content: Any) -> Any:
    """A tool may answer with data, which the model reads as JSON."""
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in as_list(content)]
    if isinstance(content, str) or (kinds and all(str(kind).startswith(("text", "image", "video")) for kind in kinds)):
        return content
    return json.dumps(plain_json(content, "a tool's result"), ensure_ascii=False)


def _read_result(result: Result) -> Iterator[Turn]:
    return _read_message({"role": "tool", "content": result.content, "tool_call_id": result.call_id})


class _Answer:
    """ms-swift and LLaMA-Factory write one answer as several messages: its reasoning, its text and each call."""

    def __init__(self, first: Turn) -> None:
        self._parts: list[Part] = []
        self._weights = list(first.weights)
        self._thoughts: list[str] = []
        self._calls: list[Call] = []
        self._opens_thinking: bool | None = None  # None until there is text that is not blank
        self._closes_thinking = self._has_text = False
        self.add(first)

    def goes_on(self, last_message: Mapping[str, Any], message: Mapping[str, Any], turn: Turn) -> bool:
        if self._calls and any(turn.parts):
            return False
        is_scaled = any(one.get("loss_scale") is not None for one in (last_message, message))
        if is_scaled or role_name(message) in _CALLING_ROLES:
            return True
        if self._has_text:
            return bool(self._opens_thinking and self._closes_thinking)
        return bool(self._thoughts and not self._calls)

    def add(self, turn: Turn) -> None:
        """Nothing that came before is read or copied again, since there may be thousands of messages."""
        if self._weights[-1] != turn.weights[0]:
            if self._calls:
                raise DataError("parallel tool calls must have the same weight.")
            if len(self._weights) == MAX_WEIGHTS:
                raise DataError(f"one answer changes its weight more often than the limit of {MAX_WEIGHTS}.")
            self._parts.append(NextWeight())
            self._weights += turn.weights
        self._parts += turn.parts
        self._thoughts += filter(None, [turn.reasoning])
        self._calls += turn.calls
        text = "".join(part for part in turn.parts if isinstance(part, str))
        self._has_text |= bool(text)
        if text := text.strip():
            self._closes_thinking = text.endswith("</think>")
            if self._opens_thinking is None:
                self._opens_thinking = text.startswith("<think>")

    def whole(self) -> Turn:
        return Turn(
            "assistant", joined(self._parts), tuple(self._weights), "\n".join(self._thoughts), tuple(self._calls)
        )


def _results_in_order(turns: list[Turn]) -> list[Turn]:
    """Most templates show no ids, so only its place ties a result to its call."""
    ordered: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        if role == "tool" and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1].calls)}
            if all(turn.call_id in places for turn in run):
                run.sort(key=lambda turn: places[turn.call_id])
        ordered += run
    return ordered
