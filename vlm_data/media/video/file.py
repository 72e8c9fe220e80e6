"""A video file: its packets give the timeline, and a backend turns chosen ticks into pixels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vlm_data.errors import DataError
from vlm_data.media.image import ProbedImage, check_size
from vlm_data.media.stored import Span, StoredMedium, VideoFacts, loaded
from vlm_data.media.video import decord_backend, pyav_backend
from vlm_data.media.video.container import opened, reading
from vlm_data.media.video.frame_list import same_shape
from vlm_data.media.video.packets import PacketTable, scan
from vlm_data.media.video.timeline import Timeline

_BACKENDS = {"pyav": pyav_backend.decode, "decord": decord_backend.decode}


class VideoFile:
    is_sampled = False

    def __init__(self, content: Path | bytes | StoredMedium, name: str, span: Span, backend: str) -> None:
        self._content, self._name, self._backend = content, name, backend
        known = content.videos if isinstance(content, StoredMedium) else ()
        facts = next((facts for facts in known if facts.span == span), None) or read_facts(loaded(content), name, span)
        self.height, self.width = facts.height, facts.width
        shown, keys = (np.cumsum(steps, dtype=np.int64) for steps in (facts.shown_steps, facts.key_steps))
        self._table = PacketTable(shown, keys, facts.zero, facts.end, facts.in_order, facts.is_complete)
        numerator, denominator = facts.time_base
        times = (shown - facts.zero) * numerator / denominator
        last_lasts = (facts.end - int(shown[-1])) * (numerator / denominator) or 1 / (facts.rates or [25.0])[0]
        with reading(name):
            check_size(self.height, self.width)
            self.timeline = Timeline.of(times, times[-1] + last_lasts, facts.rates, *span)

    @property
    def identity(self) -> Sequence[object]:
        return self._content, int(self._table.shown[self.timeline.first]), len(self.timeline)

    def frames(self, picks: Sequence[int]) -> Iterator[ProbedImage]:
        repeats = Counter(int(self._table.shown[self.timeline.first + pick]) for pick in picks)
        with opened(loaded(self._content), self._name) as container:
            decoded = _BACKENDS[self._backend](container, self._table, list(repeats))
            for (pixels, orientation), count in zip(decoded, repeats.values(), strict=True):
                height, width = pixels.shape[1::-1] if orientation >= 5 else pixels.shape[:2]
                frame = ProbedImage(pixels, "a later one", height, width, orientation)
                yield from [same_shape(frame, self.height, self.width)] * count


def read_facts(content: Path | bytes, name: str, span: Span) -> VideoFacts:
    with opened(content, name) as container:
        stream = container.stream
        size = stream.cctx.height, stream.cctx.width
        height, width = size[::-1] if container.orientation >= 5 else size
        check_size(height, width)
        if container.is_truncated():
            raise DataError("the file is truncated.")
        table = scan(container, *span)
        rates = [float(rate) for rate in (stream.average_rate, stream.base_rate) if rate and float(rate) > 0]
        shown, keys = (np.diff(ticks, prepend=0).tolist() for ticks in (table.shown, table.keys))
        time_base = stream.time_base.numerator, stream.time_base.denominator
        return VideoFacts(span, height, width, time_base, rates, shown, keys, *table[2:])
