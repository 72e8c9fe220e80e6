"""One image or video as a record writes it: a source, and options for it alone."""

import math
import os
import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from numbers import Real
from typing import Any

from PIL import Image

from vlm_data.conversation import Kind, MediaPart
from vlm_data.errors import DataError
from vlm_data.formats.values import first_given
from vlm_data.media.video.frame_list import STILL_NAME

LISTED = ""  # the source of a bare {"type": "image"}, which the record's list will fill
VIDEO_NAME = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi|ts|mpe?g|flv|wmv|ogv|3gp|mxf|ivf|y4m)$", re.IGNORECASE)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not value < 0 and value < 2**53


def _count(key: str, value: Any) -> int:
    # A table column with gaps turns whole numbers into floats.
    if not _is_number(value) or value < 1 or value % 1:
        raise DataError(f'"{key}" must be a positive whole number, not {value!r:.40}.')
    return int(value)


def _amount(key: str, value: Any) -> float:
    if not _is_number(value) or value < 1e-9:
        raise DataError(f'"{key}" must be a positive number, not {value!r:.40}.')
    return float(value)


def _time(key: str, value: Any) -> float:
    if not _is_number(value):
        raise DataError(f'"{key}" must be in seconds, from 0 on, not {value!r:.40}.')
    return float(value)


def _times(key: str, value: Any) -> tuple[float, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    times = tuple(_time(key, time) for time in value) if isinstance(value, list | tuple) else (math.nan,) * 2
    if not all(earlier < later for earlier, later in pairwise(times)):
        raise DataError(f'"{key}" must be a list of rising times in seconds, not {value!r:.60}.')
    return times


def _detail(key: str, value: Any) -> str | None:
    if str(value) not in ("auto", "low", "medium", "high"):
        raise DataError(f'"{key}" must be auto, low, medium or high, not {value!r:.40}.')
    return None if value == "auto" else str(value)


Readers = dict[str, Callable[[str, Any], Any]]
_SIZES: Readers = dict.fromkeys(("min_pixels", "max_pixels", "resized_height", "resized_width"), _count)
IMAGE_OPTIONS: Readers = {"detail": _detail, "max_dynamic_patch": _count, **_SIZES}
# Another name comes before the option that it stands for, which wins where both are given.
VIDEO_OPTIONS: Readers = {
    **dict.fromkeys(("raw_fps", "sample_fps", "fps", "total_pixels"), _amount),
    **dict.fromkeys(("num_frames", "nframes", "min_frames", "max_frames"), _count),
    **dict.fromkeys(("start", "start_time", "video_start", "end", "end_time", "video_end"), _time),
    **dict.fromkeys(("max_frame_pixels", "max_video_pixels"), _count),
    "timestamps": _times,
    **_SIZES,
}
_OTHER_NAMES = {
    "raw_fps": "sample_fps",
    "num_frames": "nframes",
    **dict.fromkeys(("start", "start_time"), "video_start"),
    **dict.fromkeys(("end", "end_time"), "video_end"),
}


def read_media(value: Any, kind: Kind) -> MediaPart:
    """Read a source, or objects nested around one: `{"image_url": {"url": ..., "detail": ...}}`."""
    options: dict[str, Any] = {}
    index = value.get("index") if isinstance(value, Mapping) else None
    while isinstance(value, Mapping):
        options |= read_options(value, kind)
        value = _source_in(value, kind)
    if isinstance(value, list | tuple) and kind == "video":
        value = [read_media(frame, "image").source for frame in value]
    if value is None and type(index) is int:
        options["index"] = index  # in the record's list
    return MediaPart(kind, LISTED if value is None else value, options)


def read_options(fields: Mapping[str, Any], kind: Kind) -> dict[str, Any]:
    options = {}
    for key, read in (IMAGE_OPTIONS if kind == "image" else VIDEO_OPTIONS).items():
        if fields.get(key) is not None and (value := read(key, fields[key])) is not None:
            options[_OTHER_NAMES.get(key, key)] = value
    return options


def kind_of(name: str) -> Kind | None:
    """By its ending. A GIF is an image unless a record lists it as a video."""
    if STILL_NAME.search(name) or name.lower().endswith(".gif"):
        return "image"
    return "video" if VIDEO_NAME.search(name) else None


def are_frames(entries: list[Any]) -> bool:
    """Whether a record's list of videos is really the frames of one."""
    return bool(entries) and all(map(is_still, entries))


def is_still(entry: Any) -> bool:
    if isinstance(entry, Mapping):
        return is_still(_source_in(entry, "image"))
    if isinstance(entry, bytes):
        return entry.startswith((b"\xff\xd8\xff", b"\x89PNG"))
    if isinstance(entry, str | os.PathLike):
        return bool(STILL_NAME.search(str(entry)))
    return isinstance(entry, Image.Image) or getattr(entry, "ndim", 0) == 3


def _source_in(fields: Mapping[str, Any], kind: Kind) -> Any:
    if fields.get("type") == "base64":  # Anthropic's
        return f"data:;base64,{fields.get('data')}"
    keys = (kind, f"{kind}_url", "bytes", "url", "path", "value", "frames", "source")
    return first_given(fields, keys)
