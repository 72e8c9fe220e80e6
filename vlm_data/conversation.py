"""The one form that every record takes. Nothing after it knows the record's format."""

import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

# A "document" is text to learn whole, with no chat around it. It is its conversation's only turn.
type Role = Literal["system", "user", "assistant", "tool", "document"]
type Kind = Literal["image", "video"]
type Options = Mapping[str, Any]


@dataclass(frozen=True, slots=True, eq=False)
class MediaPart:
    """An image or video that has not been opened. Two are equal if they are sure to give the same pixels."""

    kind: Kind
    source: Any
    options: Options = field(default_factory=dict)  # limits, and a video's times, for this one alone
    tagged: bool = False  # it was a tag in the text, so the text has its own line breaks around it

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MediaPart) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> Hashable:
        return self.kind, identity_of(self.source), frozenset(self.options.items())


def identity_of(source: Any) -> Any:
    if isinstance(source, list):
        return tuple(map(identity_of, source))
    return source if isinstance(source, str | bytes | os.PathLike) else id(source)


class Box(NamedTuple):
    """Left, top, right and bottom, or a point's x and y."""

    coordinates: tuple[float, ...]
    image: int | None = None  # its number among the conversation's images. None: the latest before the box.
    scale: int | None = None  # what a whole side counts as. None: its pixels.


class Ref(NamedTuple):
    """The words for what a box holds."""

    text: str


class NextWeight(NamedTuple):
    """From here on, an answer has the next of its weights."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None


type Part = str | MediaPart | Box | Ref | NextWeight


class Turn(NamedTuple):
    role: Role
    parts: list[Part]
    weights: tuple[float, ...] = (1.0,)  # in the loss, of an answer or document. 0 is not trained.
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # of the call that a tool's turn answers

    @property
    def is_trained(self) -> bool:
        return self.role in ("assistant", "document") and any(self.weights)

    def untrained(self) -> Turn:
        return self._replace(weights=(0.0,) * len(self.weights))


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: tuple[dict[str, Any], ...] = ()  # schemas, in OpenAI's form
    variables: tuple[tuple[str, Any], ...] = ()  # of the chat template, for this one alone

    @property
    def media(self) -> list[MediaPart]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, MediaPart)]

    @property
    def trained(self) -> list[int]:
        """The numbers of the turns that are."""
        return [number for number, turn in enumerate(self.turns) if turn.is_trained]

    def with_sources(self, change: Callable[[Any], Any]) -> Conversation:
        """`change` gets the source of each image or video, or each of its listed frames."""

        def changed(part: Part) -> Part:
            if not isinstance(part, MediaPart):
                return part
            is_frames = isinstance(part.source, list)
            return replace(part, source=list(map(change, part.source)) if is_frames else change(part.source))

        return self._replace(turns=[turn._replace(parts=list(map(changed, turn.parts))) for turn in self.turns])

    def trained_from(self, first: int) -> Conversation:
        return self._replace(turns=[*(turn.untrained() for turn in self.turns[:first]), *self.turns[first:]])

    def only(self, answer: int) -> Conversation:
        """As the model meets that turn at inference: nothing follows it, and what precedes it is given."""
        return self._replace(turns=self.turns[: answer + 1]).trained_from(answer)
