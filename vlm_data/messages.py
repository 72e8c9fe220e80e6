"""Turns as the messages that a chat template takes, and the check that it has dropped nothing of them."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from vlm_data.conversation import Conversation, MediaPart, NextWeight, Part, Turn
from vlm_data.errors import DataError, require_unicode
from vlm_data.escape import Escaper
from vlm_data.template import Message, Template
from vlm_data.tool_text import tools_as_text

MAX_CHARACTERS = 1 << 24  # about four million tokens

_THINK_TAG = re.compile("(</?think>)")


class MessageWriter:
    """All that users wrote is escaped on the way."""

    def __init__(self, template: Template, escape: Escaper) -> None:
        self._template, self._escape = template, escape

    def adapted(self, conversation: Conversation) -> Conversation:
        """What the template has no field for becomes text."""
        turns, template = conversation.turns, self._template
        if not conversation.tools and not [t for t in turns if t.calls or t.reasoning or t.role == "tool"]:
            return conversation
        if not template.knows_tools:
            turns, conversation = tools_as_text(conversation, template.default_system), conversation._replace(tools=())
        if not template.knows_reasoning:
            turns = list(map(_reasoning_as_text, turns))
        return conversation._replace(turns=turns)

    def message(self, turn: Turn) -> Message:
        message = {"role": turn.role, "content": self._content(turn.parts)}
        if turn.reasoning:
            message["reasoning_content"] = self.text(turn.reasoning)
        if turn.calls:
            message["tool_calls"] = self.json(
                [
                    {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                    | ({"id": call.id} if call.id else {})
                    for call in turn.calls
                ]
            )
        if turn.call_id:
            message["tool_call_id"] = self.text(turn.call_id)
        return message

    def text(self, text: str) -> str:
        if len(text) > MAX_CHARACTERS or not text.isascii():
            require_short(text)
            require_unicode(text)
        return self._escape(text)

    def json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(key): self.json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.json, value))
        return self.text(value) if isinstance(value, str) else value

    def weight_changes(self, turn: Turn, rendered: str, position: int) -> Iterator[int]:
        """Where, in an answer's rendered text from `position` on, each of its weights but the last ends."""
        position = _find([self.text(turn.reasoning)], rendered, position, "reasoning")
        for part in turn.parts:
            if isinstance(part, NextWeight):
                yield position
            elif isinstance(part, str):
                position = _find(_THINK_TAG.split(self.text(part)), rendered, position, "answer")
                while part.endswith("\n") and rendered.startswith("\n", position):  # as many as the template left
                    position += 1

    def _content(self, parts: list[Part]) -> str | list[dict[str, Any]]:
        if len(parts) == 1 and isinstance(parts[0], str):
            return self.text(parts[0])
        content: list[dict[str, Any]] = []
        for is_media, run in groupby(parts, lambda part: isinstance(part, MediaPart)):
            if is_media:
                content += [{"type": part.kind, "tagged": part.tagged} for part in run if isinstance(part, MediaPart)]
                continue
            text = "".join(part for part in run if isinstance(part, str))
            if content and content[-1]["tagged"] and self._template.breaks_line_after_tag:
                text = text.removeprefix("\n")
            content.append({"type": "text", "text": self.text(text)})
        return content if any("tagged" in part for part in content) else "".join(part["text"] for part in content)


def require_short(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise DataError(f"it has {len(text):,} characters or more, over the limit of {MAX_CHARACTERS:,}.")


def check_nothing_dropped(messages: list[Message], trained: list[bool], tools: list[Any] | None, rendered: str) -> None:
    """Templates skip what they do not expect, such as a second system turn, without a word.

    Only the reasoning of an answer that is not trained may go, as it does at inference.
    """
    for tool in tools or ():
        _find([tool["function"]["name"]], rendered, 0, "tool")
    position = 0
    for message, is_trained in zip(messages, trained, strict=True):
        role, content = message["role"], message["content"]
        if is_trained and "reasoning_content" in message:
            position = _find([message["reasoning_content"]], rendered, position, "reasoning")
        for text in [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]:
            if role == "assistant" and not is_trained:
                text = text.rpartition("</think>")[2]
            position = _find(
                _THINK_TAG.split(text)[::2] if "think>" in text else [text], rendered, position, f"{role} text"
            )
        if "tool_calls" in message:
            position = _find(
                [call["function"]["name"] for call in message["tool_calls"]], rendered, position, "call to"
            )


def _find(stretches: Iterable[str], rendered: str, position: int, what: str) -> int:
    """Templates may strip the ends of each stretch."""
    for stretch in stretches:
        if (position := rendered.find(stretch := stretch.strip(), position)) < 0:
            raise DataError(f"the chat template drops the {what} {stretch[:40]!r}.")
        position += len(stretch)
    return position


def _reasoning_as_text(turn: Turn) -> Turn:
    if not turn.reasoning:
        return turn
    return turn._replace(parts=[f"<think>\n{turn.reasoning.strip()}\n</think>\n\n", *turn.parts], reasoning="")
