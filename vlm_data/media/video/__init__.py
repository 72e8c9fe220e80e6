"""Videos in two steps: `probe_video` learns the size and every frame's time, and `frames` decodes the chosen ones."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.errors import DataError
from vlm_data.media.image import ImageInput, ProbedImage
from vlm_data.media.locate import REFERENCES, Root, locate
from vlm_data.media.stored import Span, StoredMedium
from vlm_data.media.video.frame_list import FrameList, frames_in
from vlm_data.media.video.timeline import Timeline

type VideoInput = str | os.PathLike[str] | bytes | Sequence[ImageInput] | NDArray[Any] | torch.Tensor
type Backend = Literal["pyav", "decord"]


class ProbedVideo(Protocol):
    """A video whose upright size and times are known. It holds nothing open, so it may cross to any process."""

    height: int
    width: int
    timeline: Timeline
    is_sampled: bool  # its frames were chosen already, so all are wanted

    @property
    def identity(self) -> Sequence[Any]:
        """The files or frames, and the numbers, that say which frames it has."""

    def frames(self, picks: Sequence[int]) -> Iterator[ProbedImage]:
        """One at a time. `picks` count from the timeline's first frame, and never fall."""


def span_of(options: Mapping[str, Any]) -> Span:
    return options.get("video_start", 0.0), options.get("video_end", math.inf)


def probe_video(
    source: VideoInput | StoredMedium, root: Root, options: Mapping[str, Any], default_fps: float, backend: Backend
) -> ProbedVideo:
    """`default_fps` is the rate of frames that are given as images with no rate of their own."""
    span = span_of(options)
    if span[0] >= span[1]:
        raise DataError(f"the start time, {span[0]:g} s, is not before the end time, {span[1]:g} s.")
    if isinstance(source, np.ndarray | torch.Tensor):
        if source.ndim != 4:
            raise DataError(f"a video array must be [T, H, W, C] and a tensor [T, C, H, W]; got {tuple(source.shape)}.")
        source = list(source)
    if isinstance(source, list | tuple):
        return FrameList(source, root, options, default_fps, span)
    if not isinstance(source, (*REFERENCES, StoredMedium)):
        raise DataError(f"a video must be a path, URL, bytes, list of frames, array or tensor, not {source!r:.80}.")
    content, name = (source, source.name) if isinstance(source, StoredMedium) else locate(source, root, "video")
    if isinstance(content, Path) and os.path.isdir(content):  # noqa: PTH112 (Path.is_dir can raise)
        return FrameList(frames_in(content), Path(), options, default_fps, span)
    if "timestamps" in options:
        raise DataError(f'"timestamps" go with a list or folder of frames, and {name} has its own.')
    from vlm_data.media.video.file import VideoFile  # runs without video files are spared FFmpeg's libraries

    return VideoFile(content, name, span, backend)
