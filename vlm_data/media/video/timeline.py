"""When a video's frames are shown, and which of them lie at given places. Arithmetic only."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlm_data.errors import DataError

Seconds = NDArray[np.float64]

_JITTER = 0.25  # of a frame. Matroska, for one, rounds times to milliseconds.
_MOST_EARLY = 0.025  # seconds by which a frame may be taken before it is shown, so that dense ones round to the nearest


@dataclass(frozen=True, slots=True, eq=False)
class Timeline:
    """The frames between a start and an end time.

    Sampling rules are written for a constant rate and name places from 0 to `len - 1`. At a variable rate, a place
    stands for that share of the time, and gets the frame that is on screen then.
    """

    times: Seconds  # from the stream's start
    first: int  # the number of the first frame, among those that the timeline was made from
    rate: float  # frames a second, on average
    reach: float | None = None  # at a variable rate, the time of the last place

    @classmethod
    def of(cls, times: Seconds, ends: float, rates: Iterable[float], start: float, end: float) -> Timeline:
        """`times` rise, and the last frame is shown until `ends`. `rates` are those that the source claims."""
        for rate in rates:
            slots = np.rint(times * rate)
            is_constant = (np.diff(slots) == 1).all() and np.abs(times * rate - slots).max() < _JITTER
            if is_constant and len(kept := np.flatnonzero((slots >= start * rate) & (slots <= end * rate))):
                return cls(slots[kept] / rate, int(kept[0]), rate)
        if start >= ends:
            raise DataError(f"the start time, {start:g} s, is past the video's end at {ends:g} s.")
        first = max(int(np.searchsorted(times, start, "right")) - 1, 0)  # it is on screen at the start
        shown = times[first : np.searchsorted(times, end, "right")].clip(start)
        ends = min(ends, end)
        gap = float(np.median(np.diff(shown, append=ends)))
        return cls(shown, first, len(shown) / (ends - shown[0] or 1.0), max(shown[-1], ends - gap))

    def __len__(self) -> int:
        return len(self.times)

    def at(self, places: Seconds) -> list[int]:
        """Frames, counted from the first of this timeline. They repeat only where one stays on screen for long."""
        if self.reach is None or len(self) == 1:
            frames = np.rint(places).astype(int)
        else:
            wanted = self.times[0] + places / (len(self) - 1) * (self.reach - self.times[0])
            early = min(float(np.median(np.diff(self.times))) / 2, _MOST_EARLY)
            frames = np.searchsorted(self.times, wanted + early, "right") - 1
        return list(map(int, frames))
