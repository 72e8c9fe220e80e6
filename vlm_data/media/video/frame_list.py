"""A video given as its frames: a list of images, or a folder of them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlm_data.errors import DataError
from vlm_data.media.image import ImageInput, ProbedImage, probe
from vlm_data.media.video.timeline import Timeline

STILL_NAME = re.compile(r"\.(jpe?g|png|webp|bmp|tiff?|avif|jp2|ppm|pgm)$", re.IGNORECASE)
_MOST_STRETCH = 0.03


class FrameList:
    """Only the first frame's header is read for planning."""

    def __init__(
        self,
        sources: Sequence[ImageInput],
        root: Path,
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
            start = later[0]  # unlike a file's frame, an earlier one is not known to be on screen still
        self.timeline = Timeline.of(times, times[-1] + gap, [] if "timestamps" in options else [rate], start, end)
        self._sources, self._root = sources[self.timeline.first :], root
        self._first = probe(self._sources[0], root)
        self.height, self.width = self._first.height, self._first.width

    def frames(self, picks: Sequence[int], backend: str) -> Iterator[ProbedImage]:
        for pick in picks:
            frame = probe(self._sources[pick], self._root) if pick else self._first
            if abs(math.log(frame.width * self.height / (frame.height * self.width))) > _MOST_STRETCH:
                raise DataError(
                    f"a video's frames must have one shape, but {frame.name} is {frame.width}x{frame.height} "
                    f"and its first is {self.width}x{self.height}."
                )
            yield frame


def frames_in(folder: Path) -> list[Path]:
    """In the order of the numbers in their names, so 2.jpg comes before 10.jpg."""
    try:
        files = [file for file in folder.iterdir() if STILL_NAME.search(file.name) and not file.name.startswith(".")]
    except OSError as error:
        raise DataError(f"cannot read {folder}: {error.strerror}.") from None
    if not files:
        raise DataError(f"the folder {folder} holds no images, so it is not a video.")
    return sorted(files, key=lambda file: (_numbered(file.stem), file.name))


def _numbered(name: str) -> list[str | float]:
    """Names may be times, too: 1.25.jpg comes before 1.5.jpg."""
    parts = re.split(r"(\d+(?:\.\d+)?)", name)
    return [float(part) if number % 2 else part for number, part in enumerate(parts)]
