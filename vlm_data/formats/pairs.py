"""What the two sides of a preference pair have of their own, and what they share."""

from collections.abc import Mapping
from typing import Any

from vlm_data.conversation import Conversation, MediaPart, Turn
from vlm_data.formats.values import is_empty


def fields_of(side: str, record: Mapping[str, Any]) -> dict[str, Any]:
    """With, say, "rejected_images" in the place of "images" or "image"."""
    fields = dict(record)
    for key, value in record.items():
        if (name := key.removeprefix(f"{side}_")) != key and not is_empty(value):
            for other in (name.removesuffix("s"), f"{name}s"):
                fields.pop(other, None)
            fields[name] = value
    return fields


def past_the_prompt(chosen: Conversation, rejected: Conversation) -> tuple[Conversation, Conversation]:
    """The turns that both sides start with are the prompt, whatever their media. A side's last answer never is."""
    last = min(max(side.trained, default=0) for side in (chosen, rejected))
    pairs = zip(map(_words, chosen.turns[:last]), map(_words, rejected.turns), strict=False)
    shared = next((count for count, (one, other) in enumerate(pairs) if one != other), last)
    return chosen.trained_from(shared), rejected.trained_from(shared)


def _words(turn: Turn) -> Turn:
    return turn._replace(parts=[part for part in turn.parts if not isinstance(part, MediaPart)])
