"""The one form that every record takes. Nothing after it knows the record's format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from vlm_data.media.image import ImageInput

Role: TypeAlias = Literal["system", "user", "assistant"]


@dataclass(frozen=True, slots=True)
class ImagePart:
    """An image that has not been opened."""

    source: ImageInput
    options: Mapping[str, int] = field(default_factory=dict)  # size limits for this image alone
    tagged: bool = False  # it was a tag in the text, so the text has its own line breaks around it


@dataclass(frozen=True, slots=True)
class Turn:
    role: Role
    parts: list[str | ImagePart]  # no two strings are neighbours


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: list[Turn]

    @property
    def images(self) -> list[ImagePart]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, ImagePart)]
