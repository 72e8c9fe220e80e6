"""A medium that lies inside another file, with what its header says kept apart, so that planning need not read it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import msgspec

type Span = tuple[float, float]  # seconds


class ImageFacts(msgspec.Struct, array_like=True):
    height: int
    width: int
    orientation: int


class VideoFacts(msgspec.Struct, array_like=True):
    """Of the frames in `span`. Ticks are kept as differences, which take little room."""

    span: Span
    height: int
    width: int
    time_base: tuple[int, int]
    rates: list[float]
    shown_steps: list[int]
    key_steps: list[int]
    zero: int
    end: int
    in_order: bool
    is_complete: bool


class StoredMedium(ABC):
    name: str
    checksum: int
    image: ImageFacts | None
    videos: Sequence[VideoFacts]

    @abstractmethod
    def read(self) -> bytes: ...


def loaded[Content](content: Content | StoredMedium) -> Content | bytes:
    return content.read() if isinstance(content, StoredMedium) else content
