"""A video given as its frames: a list of images, or a folder of them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlm_data.errors import DataError
from vlm_data.media.image import ImageInput, ProbedImage, probe
from vlm_data.media.locate import Root
from vlm_data.media.video.timeline import Timeline

STILL_NAME = re.compile(r"\.(jpe?g|jfif|png|webp|bmp|tiff?|avif|jp2|ppm|pgm)$", re.IGNORECASE)
_MOST_STRETCH = 0.03


class FrameList:
    """Only the first frame's header is read for planning."""

    def __init__(
        self,
        sources: Sequence[ImageInput],
        root: Root,
        options: Mapping[str, Any],
        default_fps: float,
        span: tuple[float, float],
    ) -> None:
        if not sources:
            raise DataError("a video's list of frames is empty.")
        # "fps" is the rate that the frames were taken at, unless something else gives that.
        self.is_sampled = "fps" not in options or not ("sample_fps" in options or "timestamps" in options)
        rate = options.get("sample_fps") or options.get("fps", default_fps)
        times = np.array(options["timestamps"]) if "timestamps" in options else np.arange(len(sources)) / rate
        if len(times) != len(sources):
            raise DataError(f'a video has {len(sources)} frames but {len(times)} "timestamps".')
        gap = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 1 / rate
        start, end = span
        if "timestamps" in options and len(later := times[times >= start]):
            if later[0] > end:
                raise DataError(f"no frame lies between {start:g} s and {end:g} s.")
            start = later[0]  # unlike a file's frame, an earlier one is not known to be on screen still
        self.timeline = Timeline.of(times, times[-1] + gap, [] if "timestamps" in options else [rate], start, end)
        self._sources, self._root = sources[self.timeline.first :], root
        self._first = probe(self._sources[0], root)
        self.height, self.width = self._first.height, self._first.width

    @property
    def identity(self) -> Sequence[object]:
        return self._first.content, *self._sources[1 : len(self.timeline)]

    def frames(self, picks: Sequence[int]) -> Iterator[ProbedImage]:
        for pick in picks:
            yield same_shape(probe(self._sources[pick], self._root) if pick else self._first, self.height, self.width)


def same_shape(frame: ProbedImage, height: int, width: int) -> ProbedImage:
    """Resizing to the plan would stretch a frame of another shape."""
    if abs(math.log(frame.width * height / (frame.height * width))) > _MOST_STRETCH:
        raise DataError(
            f"a video's frames must have one shape, but its first is {width}x{height} "
            f"and {frame.name} is {frame.width}x{frame.height}."
        )
    return frame


def frames_in(folder: Path) -> list[Path]:
    """In the order of the numbers in their names, so 2.jpg comes before 10.jpg."""
    try:
        files = [file for file in folder.iterdir() if STILL_NAME.search(file.name) and not file.name.startswith(".")]
    except OSError as error:
        raise DataError(f"cannot read {folder}: {error.strerror}.") from None
    if not files:
        raise DataError(f"the folder {folder} holds no images, so it is not a video.")
    as_counts, as_times = (
        sorted(files, key=lambda file: (numbered(number, file.stem), file.name))
        for number in (r"(\d+)", r"(\d+(?:\.\d+)?)")
    )
    if as_counts != as_times:  # 1.10 may come after 1.9 or before it
        raise DataError(f"the order in {folder} depends on whether dots are decimal points. List the frames instead.")
    return as_counts


def numbered(number: str, name: str) -> list[str | float]:
    """A sorting key, in which what matches the pattern `number` counts as one."""
    return [float(part) if place % 2 else part for place, part in enumerate(re.split(number, name))]
