"""The content of a turn: text, typed parts, and the tags that stand for a record's listed images and videos."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vlm_data.conversation import Kind, MediaPart, Turn
from vlm_data.errors import DataError
from vlm_data.formats.media import LISTED, read_media

_CONTENT_KEYS = ("text", "image", "image_url", "video", "video_url", "audio")


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def same_names(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists name the same files. Media in memory are not compared."""
    return all(isinstance(source, str) for source in (*first, *second)) and first == second


def read_content(content: Any) -> list[str | MediaPart]:
    if isinstance(content, str):
        return [content]
    if content is None:
        raise DataError('it has no "content" or "value".')
    parts: list[str | MediaPart] = []
    for part in map(_read_part, as_list(content)):
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return parts


def place_media(turns: list[Turn], listed: list[MediaPart], kind: Kind, tags: Sequence[str]) -> list[Turn]:
    """Put the record's list of one kind where its bare parts or tags are, or else before the first question.

    Of `tags`, the first that the text has counts.
    """
    bare = sum(_is_bare(part, kind) for turn in turns for part in turn.parts if not isinstance(part, str))
    if not listed and not bare:
        return turns  # with no list to refer to, a tag is just text
    if any(_is_bare(part, kind) for part in listed):
        raise DataError(f'an entry of "{kind}s" is empty.')
    waiting = iter(listed)
    if bare:
        _check_count(bare, f"{kind} part", kind, len(listed))
        return [Turn(turn.role, [_fill(part, kind, waiting) for part in turn.parts]) for turn in turns]
    for tag in tags:
        if count := sum(_count_tags(turn, tag) for turn in turns if turn.role != "assistant"):
            _check_count(count, f"{tag} tag", kind, len(listed))
            return [turn if turn.role == "assistant" else _split_at_tags(turn, tag, waiting) for turn in turns]
    return _prepend(turns, listed, kind)


def _prepend(turns: list[Turn], listed: list[MediaPart], kind: Kind) -> list[Turn]:
    parts = [part for turn in turns for part in turn.parts if isinstance(part, MediaPart)]
    if typed := [part.source for part in parts if part.kind == kind]:
        if same_names(typed, [part.source for part in listed]):
            waiting = iter(listed)  # the same ones again, maybe with options
            return [Turn(turn.role, [_fill(part, kind, waiting, True) for part in turn.parts]) for turn in turns]
        raise DataError(f'the turns name their own {kind}s, and "{kind}s" lists others with no tag for them.')
    first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
    if first is None or any(turn.parts == [f"<{kind}>"] for turn in turns):  # there, the image is the answer
        raise DataError(f"the {kind}s have no place: put {_article(kind)} <{kind}> tag for each in a user turn.")
    return [*turns[:first], Turn("user", [*listed, *turns[first].parts]), *turns[first + 1 :]]


def _read_part(part: Any) -> str | MediaPart:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise DataError(f"content must be text or a list of typed parts, not {part!r:.40}.")
    held = [key for key in _CONTENT_KEYS if not is_empty(part.get(key))]
    if len(held) > 1:
        raise DataError(f'a part holds both "{held[0]}" and "{held[1]}". Make it two parts.')
    kind = part.get("type") or (held[0] if held else None)
    if kind in ("image", "image_url"):
        return read_media(part, "image")
    if kind in ("video", "video_url"):
        return read_media(part, "video")
    if kind != "text":
        raise DataError(
            f"a part of type {kind!r:.40} is not supported; use text, image, image_url, video or video_url."
        )
    if held and held != ["text"]:
        raise DataError(f'a text part holds "{held[0]}". Give it that type.')
    text = part.get("value") if part.get("text") is None else part["text"]
    if not isinstance(text, str):
        raise DataError(f'the "text" of a text part must be a string, not {text!r:.40}.')
    return text


def _is_bare(part: MediaPart, kind: Kind) -> bool:
    return part.kind == kind and isinstance(part.source, str) and part.source == LISTED


def _fill(part: str | MediaPart, kind: Kind, waiting: Iterator[MediaPart], named_too: bool = False) -> str | MediaPart:
    if isinstance(part, str) or not (_is_bare(part, kind) or (named_too and part.kind == kind)):
        return part
    listed = next(waiting)
    return replace(listed, options={**listed.options, **part.options})


def _count_tags(turn: Turn, tag: str) -> int:
    return sum(part.count(tag) for part in turn.parts if isinstance(part, str))


def _split_at_tags(turn: Turn, tag: str, waiting: Iterator[MediaPart]) -> Turn:
    parts: list[str | MediaPart] = []
    for part in turn.parts:
        if not isinstance(part, str):
            parts.append(part)
            continue
        for number, text in enumerate(part.split(tag)):
            if number:
                parts.append(replace(next(waiting), tagged=True))
            if text:
                parts.append(text)
    return Turn(turn.role, parts)


def _check_count(places: int, place: str, kind: Kind, files: int) -> None:
    if places != files:
        fix = "Add the file or remove" if places > files else "Remove the file or add"
        raise DataError(
            f'the text has {places} {place}{"s" * (places != 1)} but "{kind}s" lists {files} file{"s" * (files != 1)}. '
            f"{fix} {_article(kind)} {place}."
        )


def _article(kind: Kind) -> str:
    return "an" if kind == "image" else "a"
