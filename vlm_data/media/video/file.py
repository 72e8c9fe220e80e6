"""A video file: its packets give the timeline, and a backend turns chosen ticks into pixels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlm_data.errors import DataError
from vlm_data.media.image import ProbedImage, check_size
from vlm_data.media.video import decord_backend, pyav_backend
from vlm_data.media.video.container import opened
from vlm_data.media.video.frame_list import same_shape
from vlm_data.media.video.packets import scan
from vlm_data.media.video.timeline import Timeline

_BACKENDS = {"pyav": pyav_backend.decode, "decord": decord_backend.decode}


class VideoFile:
    is_sampled = False

    def __init__(self, content: Path | bytes, name: str, span: tuple[float, float], backend: str) -> None:
        self._content, self._name, self._backend = content, name, backend
        with opened(content, name) as container:
            stream = container.stream
            size = stream.cctx.height, stream.cctx.width
            self.height, self.width = size[::-1] if container.orientation >= 5 else size
            check_size(self.height, self.width)
            if container.is_truncated():
                raise DataError("the file is truncated.")
            self._table = table = scan(container, *span)
            rates = [float(rate) for rate in (stream.average_rate, stream.base_rate) if rate and float(rate) > 0]
            times = (table.shown - table.zero) * stream.time_base.numerator / stream.time_base.denominator
            last_lasts = (table.end - int(table.shown[-1])) * float(stream.time_base) or 1 / (rates or [25.0])[0]
            self.timeline = Timeline.of(times, times[-1] + last_lasts, rates, *span)

    def frames(self, picks: Sequence[int]) -> Iterator[ProbedImage]:
        repeats = Counter(int(self._table.shown[self.timeline.first + pick]) for pick in picks)
        with opened(self._content, self._name) as container:
            decoded = _BACKENDS[self._backend](container, self._table, list(repeats))
            for (pixels, orientation), count in zip(decoded, repeats.values(), strict=True):
                height, width = pixels.shape[1::-1] if orientation >= 5 else pixels.shape[:2]
                frame = ProbedImage(pixels, "a later one", height, width, orientation)
                yield from [same_shape(frame, self.height, self.width)] * count
