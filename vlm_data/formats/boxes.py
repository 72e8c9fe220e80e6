"""Boxes as records give them: typed parts, ms-swift's `objects`, and the tags of the first Qwen-VL."""

import re
from collections.abc import Mapping
from typing import Any

from vlm_data.conversation import Box, MediaPart, Part, Ref, Turn
from vlm_data.errors import DataError
from vlm_data.formats.placing import at_matches, count_tags
from vlm_data.formats.values import as_list, number, structured

_OBJECT_TAG = re.compile("<bbox>|<ref-object>")
_SCALES = {"real": None, "norm1": 1, "norm_1": 1, "norm1000": 1000, "norm_1000": 1000}
# Only what looks like a picture's address, since HTML in a question may have these tags too.
_IMG_TAG = re.compile(
    r"<img>((?:https?://|data:image/)[^<>\s]++|[^<>\n]{1,4096}\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif))</img>", re.I
)
_GROUNDING_TAG = re.compile(r"<ref>([^<]*+)</ref>|<box>\((\d{1,4}), ?(\d{1,4})\), ?\((\d{1,4}), ?(\d{1,4})\)</box>")


def read_box(given: Any, image: Any, scale: int | None = None) -> Box:
    values = as_list(given.tolist() if hasattr(given, "tolist") else given)
    coordinates = tuple(value for value in map(number, values) if value is not None)
    if len(values) not in (2, 4) or len(coordinates) != len(values):
        raise DataError(f"a box is [left, top, right, bottom] and a point is [x, y], not {given!r:.60}.")
    if any(start > end for start, end in zip(coordinates, coordinates[2:], strict=False)):
        raise DataError(f"the box {values} ends before it starts. Give its corners, not its width and height.")
    if image is None:
        return Box(coordinates, None, scale)
    if (index := number(image)) is None or index < 0 or index % 1:
        raise DataError(f'"image_id" counts the images from 0, and cannot be {image!r:.40}.')
    return Box(coordinates, int(index), scale)


def place_objects(turns: list[Turn], objects: Any, may_leave_some: bool) -> list[Turn]:
    """Put each of `objects["ref"]` at a <ref-object> tag, and each of `objects["bbox"]` at a <bbox> tag."""
    if not isinstance(objects := structured(objects, '"objects"'), Mapping):
        raise DataError(f'"objects" must be an object with "ref" and "bbox", not {objects!r:.60}.')
    refs, boxes, images = (as_list(objects.get(key)) for key in ("ref", "bbox", "image_id"))
    if (unit := str(objects.get("bbox_type") or "real")) not in _SCALES:
        raise DataError(f'"bbox_type" must be real, norm1 or norm1000, not {unit!r:.40}.')
    if not all(isinstance(ref, str) for ref in refs):
        raise DataError(f'"ref" must be a list of strings, not {refs!r:.60}.')
    if boxes and number(boxes[0]) is not None:  # one box, not in a list
        boxes = [boxes]
    images += [0] * len(boxes)
    listed: dict[str, list[Part]] = {
        "<ref-object>": [Ref(ref) for ref in refs],
        "<bbox>": [read_box(box, image, _SCALES[unit]) for box, image in zip(boxes, images, strict=False)],
    }
    for tag, parts in listed.items():
        count = sum(count_tags(turn, tag) for turn in turns)
        if count > len(parts) or (count < len(parts) and not may_leave_some):
            raise DataError(f'the text has {count} of the tag {tag}, but "objects" lists {len(parts)} for it.')
    waiting = {tag: iter(parts) for tag, parts in listed.items()}
    return [at_matches(turn, _OBJECT_TAG, lambda tag: next(waiting[tag[0]])) for turn in turns]


def read_img_tags(turns: list[Turn]) -> list[Turn]:
    """`<img>path</img>` in a question. Boxes in such a record count from 0 to 1000."""
    if not any(count_tags(turn, "<img>") for turn in turns):
        return turns
    shown = [
        at_matches(turn, _IMG_TAG, lambda tag: MediaPart("image", tag[1], tagged=True)) if turn.role == "user" else turn
        for turn in turns
    ]
    return turns if shown == turns else [at_matches(turn, _GROUNDING_TAG, _grounding_part) for turn in shown]


def _grounding_part(tag: re.Match[str]) -> Part:
    return Ref(tag[1]) if tag[1] is not None else read_box(tag.groups()[1:], None, 1000)
