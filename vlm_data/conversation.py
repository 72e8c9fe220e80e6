"""The one form that every record takes. Nothing after it knows the record's format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

type Role = Literal["system", "user", "assistant"]
type Kind = Literal["image", "video"]
type Options = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class MediaPart:
    """An image or video that has not been opened."""

    kind: Kind
    source: Any
    options: Options = field(default_factory=dict)  # limits, and a video's times, for this one alone
    tagged: bool = False  # it was a tag in the text, so the text has its own line breaks around it


@dataclass(frozen=True, slots=True)
class Turn:
    role: Role
    parts: list[str | MediaPart]  # no two strings are neighbours


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: list[Turn]

    @property
    def media(self) -> list[MediaPart]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, MediaPart)]
