"""The media that a record lists beside its turns, and those that it has under a name that is not read."""

import os
import re
from collections.abc import Mapping
from typing import Any

from vlm_data.conversation import Kind, MediaPart
from vlm_data.errors import DataError
from vlm_data.formats.media import are_frames, is_still, kind_of, read_media
from vlm_data.formats.values import as_list, is_empty, number, one_of, structured

MAX_MEDIA = 2048
MEDIA_KEYS: dict[str, Kind] = {"images": "image", "image": "image", "videos": "video", "video": "video"}

_MEDIA_LIKE_KEY = re.compile(r"img|(image|img|video)s?_?(\d+|(path|url|file|name|filename|bytes|base64)s?)")
_VIDEO_OPTIONS = ("video_start", "video_end", "sample_fps")  # other names are too plain to be more than notes
_WRITTEN_LIST = re.compile(r"""\[\s*(\]|["'{\[].*\])""", re.DOTALL)


def listed_entries(record: Mapping[str, Any], kind: str) -> list[Any]:
    value = one_of(record, (f"{kind}s", kind))
    if value is None and _kind_of(record.get("file_name")) == kind and one_of(record, list(MEDIA_KEYS)) is None:
        return [record["file_name"]]  # the metadata of a Hugging Face image or video folder
    if isinstance(value, str) and _WRITTEN_LIST.fullmatch(value):
        value = structured(value, f'"{kind}s"')
    return [entry for entry in as_list(value) if entry is not None]


def listed_images(record: Mapping[str, Any]) -> list[MediaPart]:
    require_few(entries := listed_entries(record, "image"))
    return [read_media(image, "image") for image in entries]


def listed_videos(record: Mapping[str, Any]) -> list[MediaPart]:
    if not (entries := listed_entries(record, "video")):
        return []
    given = {key: record.get(key) for key in _VIDEO_OPTIONS}
    if not is_empty(record.get("clip")):  # InternVL's
        if len(clip := as_list(structured(record["clip"], '"clip"'))) != 2:
            raise DataError(f'"clip" must be a start and an end in seconds, not {clip!r:.60}.')
        given["video_start"], given["video_end"] = clip
    shared = {key: value if number(value) is None else number(value) for key, value in given.items()}
    require_few(entries := [entries] if are_frames(entries) else entries)
    return [read_media({**shared, "video": entry}, "video") for entry in entries]


def require_few(media: list[Any]) -> None:
    if len(media) > MAX_MEDIA:
        raise DataError(f"it has {len(media):,} images and videos, over the limit of {MAX_MEDIA:,}.")


def refuse_unread(record: Mapping[str, Any], media: list[MediaPart], texts: frozenset[str]) -> None:
    """Beside real media, a field that looks like more is a note. Alone, it would be lost. `texts` are not looked at."""
    for key in (*_VIDEO_OPTIONS, "clip") if media else ():
        option = key.replace("clip", "video_start")
        if not is_empty(record.get(key)) and any(part.kind == "video" and option not in part.options for part in media):
            raise DataError(f'"{key}" is read only for the videos in "videos". Put it in the part, as "{option}".')
    for key, value in () if media else record.items():
        if key not in texts and not is_empty(value):
            kind = _kind_of(value) or (_MEDIA_LIKE_KEY.fullmatch(key) and ("video" if "video" in key else "image"))
            if kind:
                raise DataError(f'"{key}" is not read, so the record has no {kind}. Rename it "{kind}s", or remove it.')


def _kind_of(value: Any) -> Kind | None:
    value = value[0] if isinstance(value, list) and value else value
    if value is None or isinstance(value, (int, float)) or (isinstance(value, str) and len(value) > 4096):
        return None
    if isinstance(value, str | os.PathLike):
        return None if str(value).endswith(".ts") else kind_of(str(value))  # here, TypeScript is far more common
    return "image" if is_still(value) else None
