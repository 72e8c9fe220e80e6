"""Boxes and points: from a source image's pixels to a model's text, and back."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vlm_data.conversation import Box, Conversation, MediaPart, Part, Ref
from vlm_data.errors import DataError

type Size = tuple[int, int]  # width and height
type Placed = tuple[int, tuple[float, ...]]  # the number of a box's image, and its coordinates as they are written

_OVERSHOOT = 0.02  # of a side. Annotation tools let boxes slip a little over the edge.
_N = r"\s*(-?\d{1,6}(?:\.\d+)?)\s*"
_WRITTEN = re.compile(
    r"(?:<ref>|<\|object_ref_start\|>)(?P<ref>[^<]*)"
    rf"|\[{_N},{_N}(?:,{_N},{_N})?\]"
    rf"|\({_N},{_N}\),\s*\({_N},{_N}\)"
    rf"|(?:<box>|<\|box_start\|>)\({_N},{_N}\)(?!,)"
    r'|"label":\s*"(?P<label>[^"]*)"|(?P<brace>[{}])'
)


class Notation(NamedTuple):
    ref: str = "{}"
    box: str = "[{}, {}, {}, {}]"
    point: str = "[{}, {}]"
    # Where one box follows another: the first one's end and the second one's start, which go, and what comes between.
    seam: tuple[str, str, str] = ("", "", ", ")


class Canvas(NamedTuple):
    """An image's upright size, and what its sides count as in the model's coordinates."""

    source: Size
    model: Size


class Located(NamedTuple):
    """A box or point that a model wrote, in the source image's pixels."""

    coordinates: tuple[float, ...]
    label: str | None


def is_grounded(conversation: Conversation) -> bool:
    for turn in conversation.turns:
        for part in turn.parts:
            if type(part) is Box or type(part) is Ref:
                return True
    return False


def place_boxes(conversation: Conversation, canvases: Sequence[Canvas]) -> Iterator[Placed]:
    shown = 0
    for part in (part for turn in conversation.turns for part in turn.parts):
        shown += isinstance(part, MediaPart) and part.kind == "image"
        if isinstance(part, Box):
            number = max(shown - 1, 0) if part.image is None else part.image
            if number >= len(canvases):
                raise DataError(f"a box is for image {number}, counted from 0, but it has {len(canvases)} images.")
            yield number, tuple(_to_model(part, canvases[number]))


def write_boxes(conversation: Conversation, notation: Notation, canvases: Sequence[Canvas]) -> Conversation:
    """`canvases` has one for each of the conversation's images."""
    turns, placed = [], place_boxes(conversation, canvases)
    for turn in conversation.turns:
        parts: list[Part] = []
        for before, part in zip([None, *turn.parts], turn.parts, strict=False):
            if isinstance(part, Box):
                text = (notation.box if len(part.coordinates) == 4 else notation.point).format(*next(placed)[1])
                if isinstance(before, Box):
                    closing, opening, between = notation.seam
                    parts[-1], text = str(parts[-1]).removesuffix(closing), between + text.removeprefix(opening)
                parts.append(text)
            else:
                parts.append(notation.ref.format(part.text) if isinstance(part, Ref) else part)
        turns.append(turn._replace(parts=parts))
    return conversation._replace(turns=turns)


def read_boxes(text: str, canvas: Canvas) -> list[Located]:
    """In any family's notation. A box takes the label of the ref before it, or of the JSON object around it."""
    found: list[Located] = []
    label, first_in_object = None, None
    for match in _WRITTEN.finditer(text):
        if match["brace"]:
            label, first_in_object = None, len(found) if match["brace"] == "{" else None
        elif match["ref"] is not None:
            label = match["ref"]
        elif match["label"] is not None:
            label = match["label"]
            if first_in_object is not None:
                found[first_in_object:] = [box._replace(label=label) for box in found[first_in_object:]]
        else:
            values = enumerate(float(value) for value in match.groups() if value is not None)
            found.append(
                Located(tuple(value * canvas.source[at % 2] / canvas.model[at % 2] for at, value in values), label)
            )
    return found


def _to_model(box: Box, canvas: Canvas) -> list[int]:
    width, height = sides = canvas.source if box.scale is None else (box.scale, box.scale)
    written = []
    for at, value in enumerate(box.coordinates):
        side, slack = sides[at % 2], max(_OVERSHOOT * sides[at % 2], box.scale is None)
        if not -slack <= value <= side + slack:
            raise DataError(f"the box {list(box.coordinates)} lies outside its image, which counts {width}x{height}.")
        written.append(round(min(max(value, 0), side) / side * canvas.model[at % 2]))
    if (
        box.scale is None
        and min(sides) > 16
        and max(box.coordinates) <= 1
        and any(value % 1 for value in box.coordinates)
    ):
        raise DataError(
            f'the box {list(box.coordinates)} looks like shares of the sides. Give pixels, or "bbox_type": "norm1".'
        )
    return written
