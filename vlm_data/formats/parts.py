"""The content of a message: text, or typed parts."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vlm_data.conversation import Call, Part, Ref
from vlm_data.errors import DataError
from vlm_data.formats.boxes import read_box
from vlm_data.formats.media import read_media
from vlm_data.formats.tools import read_calls
from vlm_data.formats.values import as_list, first_given, is_empty

NO_AUDIO = "it has audio, which these models cannot take."

_CONTENT_KEYS = ("text", "image", "image_url", "video", "video_url", "audio")
_WEIGHTS = frozenset({"weight", "loss", "loss_weight", "loss_scale", "train"})
_TYPES = "text, image, image_url, video, video_url, box, point, ref, reasoning, tool_call or tool_result"


class Thought(NamedTuple):
    text: str


class Result(NamedTuple):
    """A tool's, inside a user's message, as Anthropic has it."""

    content: Any
    call_id: Any


type Piece = Part | Thought | Call | Result


def read_content(content: Any) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    return joined(piece for part in as_list(content) for piece in _read_part(part))


def joined[Item](pieces: Iterable[Item | str]) -> list[Item | str]:
    """So that no two strings are neighbours, and a tag may lie across them."""
    result: list[Item | str] = []
    texts: list[str] = []
    for piece in pieces:
        if isinstance(piece, str):
            texts.append(piece)
        else:
            result += ["".join(texts), piece] if texts else [piece]
            texts = []
    return [*result, "".join(texts)] if texts else result


def _read_part(part: Any) -> Iterable[Piece]:
    if isinstance(part, str):
        return [part]
    if not isinstance(part, Mapping):
        raise DataError(f"content must be text or a list of typed parts, not {part!r:.40}.")
    held = [key for key in _CONTENT_KEYS if key in part and not is_empty(part[key])]
    if len(held) > 1:
        raise DataError(f'a part holds both "{held[0]}" and "{held[1]}". Make it two parts.')
    for key in _WEIGHTS.intersection(part):
        if part[key] not in (None, 1):
            raise DataError(f'"{key}" is not read on a part. Make the part a message of its own, with a "loss_scale".')
    if held == ["text"] and not part.get("type") and sum(value is not None for value in part.values()) > 1:
        raise DataError(f'{part!r:.60} is no text part, as it has no "type". To train on JSON, make it a string.')
    match kind := part.get("type") or (held[0] if held else None):
        case "image" | "image_url" | "input_image":
            return [read_media(part, "image")]
        case "video" | "video_url":
            return [read_media(part, "video")]
        case "audio" | "audio_url" | "input_audio":
            raise DataError(NO_AUDIO)
    if held and held != ["text"]:
        raise DataError(f'a {kind!s:.40} part holds "{held[0]}". Give it that type.')
    match kind:
        case "text" | "input_text" | "output_text":
            return [_text(part, "text")]
        case "reasoning" | "thinking":
            return [Thought(_text(part, kind))]
        case "ref":
            return [Ref(_text(part, "ref"))]
        case "box" | "bbox" | "point":
            box = read_box(first_given(part, (kind, "box", "bbox", "value")), part.get("image_id"))
            return [box] if is_empty(part.get("label")) else [Ref(_text(part, "label")), box]
        case "tool_call" | "tool_use":
            return read_calls(first_given(part, (kind, "value")) or part)
        case "tool_result":
            return [Result(part.get("content") or "", part.get("tool_use_id"))]
    raise DataError(f"a part of type {kind!r:.40} is not supported; use {_TYPES}.")


def _text(part: Mapping[str, Any], key: str) -> str:
    if not isinstance(text := part.get(key), str) and not isinstance(
        text := first_given(part, (key, "text", "value")), str
    ):
        raise DataError(f'the "{key}" of a part must be a string, not {text!r:.40}.')
    return text
