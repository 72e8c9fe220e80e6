"""The content of a turn: text, typed parts, and the `<image>` tags that stand for a record's listed images."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from vlm_data.conversation import ImagePart, Turn
from vlm_data.errors import DataError

IMAGE_TAG = "<image>"

_SOURCE_KEYS = ("image", "image_url", "bytes", "url", "path", "value")
_CONTENT_KEYS = ("text", "image", "image_url", "video", "video_url", "audio")
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width", "max_dynamic_patch")
_DETAIL_TILES = {"low": 6, "medium": 12, "high": 24}
_LISTED = ""  # the source of a bare {"type": "image"}, which the record's list will fill


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def same_names(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists name the same files. Images in memory are not compared."""
    return all(isinstance(source, str) for source in (*first, *second)) and first == second


def read_content(content: Any) -> list[str | ImagePart]:
    if isinstance(content, str):
        return [content]
    if content is None:
        raise DataError('it has no "content" or "value".')
    parts: list[str | ImagePart] = []
    for part in map(_read_part, as_list(content)):
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return parts


def read_image(value: Any) -> ImagePart:
    """Read a source, or objects nested around one: `{"image_url": {"url": ..., "detail": ...}}`."""
    options: dict[str, int] = {}
    while isinstance(value, Mapping):
        options |= _read_options(value)
        value = next((value[key] for key in _SOURCE_KEYS if value.get(key) is not None), None)
    return ImagePart(_LISTED if value is None else value, options)


def place_images(turns: list[Turn], listed: list[ImagePart]) -> list[Turn]:
    """Put the record's listed images where bare image parts or tags are, or else before the first question."""
    bare = sum(_is_bare(part) for turn in turns for part in turn.parts if isinstance(part, ImagePart))
    if not listed and not bare:
        return turns  # with no list to refer to, a tag is just text
    if any(map(_is_bare, listed)):
        raise DataError('an entry of "images" is empty.')
    if bare:
        _check_count(bare, "image part", len(listed))
        images = iter(listed)
        return [Turn(turn.role, [_fill(part, images) for part in turn.parts]) for turn in turns]
    if tags := sum(_count_tags(turn) for turn in turns if turn.role != "assistant"):
        _check_count(tags, f"{IMAGE_TAG} tag", len(listed))
        images = iter(listed)
        return [turn if turn.role == "assistant" else _split_at_tags(turn, images) for turn in turns]
    return _prepend(turns, listed)


def _prepend(turns: list[Turn], listed: list[ImagePart]) -> list[Turn]:
    if typed := [part.source for turn in turns for part in turn.parts if isinstance(part, ImagePart)]:
        if same_names(typed, [image.source for image in listed]):
            return turns
        raise DataError('the turns name their own images, and "images" lists others with no tag for them.')
    first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
    if first is None or any(turn.parts == [IMAGE_TAG] for turn in turns):  # there, the image is the answer
        raise DataError(f"the images have no place: put an {IMAGE_TAG} tag for each in a user turn.")
    return [*turns[:first], Turn("user", [*listed, *turns[first].parts]), *turns[first + 1 :]]


def _read_part(part: Any) -> str | ImagePart:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise DataError(f"content must be text or a list of typed parts, not {part!r:.40}.")
    held = [key for key in _CONTENT_KEYS if part.get(key) is not None and not same_names([part[key]], [""])]
    if len(held) > 1:
        raise DataError(f'a part holds both "{held[0]}" and "{held[1]}". Make it two parts.')
    kind = part.get("type") or (held[0] if held else None)
    if kind in ("image", "image_url"):
        return read_image(part)
    if kind != "text":
        raise DataError(f"a part of type {kind!r:.40} is not supported; use text, image or image_url.")
    if held and held != ["text"]:
        raise DataError(f'a text part holds "{held[0]}". Give it that type.')
    text = part.get("value") if part.get("text") is None else part["text"]
    if not isinstance(text, str):
        raise DataError(f'the "text" of a text part must be a string, not {text!r:.40}.')
    return text


def _read_options(fields: Mapping[str, Any]) -> dict[str, int]:
    options = {}
    if (detail := fields.get("detail")) not in (None, "auto"):
        if str(detail) not in _DETAIL_TILES:
            raise DataError(f'"detail" must be auto, low, medium or high, not {detail!r:.40}.')
        options["max_dynamic_patch"] = _DETAIL_TILES[detail]
    for key in _SIZE_KEYS:
        if (value := fields.get(key)) is not None:
            # A table column with gaps turns whole numbers into floats.
            if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= float(value) < 2**53 or value % 1:
                raise DataError(f'"{key}" must be a positive whole number, not {value!r:.40}.')
            options[key] = int(float(value))
    return options


def _is_bare(image: ImagePart) -> bool:
    return isinstance(image.source, str) and image.source == _LISTED


def _fill(part: str | ImagePart, images: Iterator[ImagePart]) -> str | ImagePart:
    if isinstance(part, str) or not _is_bare(part):
        return part
    image = next(images)
    return ImagePart(image.source, {**image.options, **part.options})


def _count_tags(turn: Turn) -> int:
    return sum(part.count(IMAGE_TAG) for part in turn.parts if isinstance(part, str))


def _split_at_tags(turn: Turn, images: Iterator[ImagePart]) -> Turn:
    parts: list[str | ImagePart] = []
    for part in turn.parts:
        if not isinstance(part, str):
            parts.append(part)
            continue
        for number, text in enumerate(part.split(IMAGE_TAG)):
            if number:
                image = next(images)
                parts.append(ImagePart(image.source, image.options, tagged=True))
            if text:
                parts.append(text)
    return Turn(turn.role, parts)


def _check_count(places: int, kind: str, files: int) -> None:
    if places != files:
        fix = "Add the file or remove" if places > files else "Remove the file or add"
        raise DataError(
            f'the text has {places} {kind}{"s" * (places != 1)} but "images" lists {files} file{"s" * (files != 1)}. '
            f"{fix} an {kind}."
        )
