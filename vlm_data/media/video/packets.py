"""A stream's frames as its packets tell them. Headers' counts and durations are not trusted."""

import math
from array import array
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_data.errors import DataError
from vlm_data.media.video.container import TIMELESS, Container

MAX_SOURCE_FRAMES = 10_000_000  # 46 hours at 60 a second
_MOST_REORDERING = 16  # frames

Ticks = NDArray[np.int64]


class PacketTable(NamedTuple):
    shown: Ticks  # rising
    keys: Ticks  # where decoding can begin
    zero: int  # the stream's first frame
    end: int  # of the last frame here
    in_order: bool  # the packets come in the order of their ticks
    is_complete: bool  # no frame is left out for having no time, or another's


def scan(container: Container, start: float = 0.0, end: float = math.inf) -> PacketTable:
    """At least the frames from `start` to `end` seconds. A file that can seek is read only there."""
    ticks_a_second = 1 / float(container.stream.time_base)
    if not start and end == math.inf:
        return _scan(container, None, math.inf)
    head = _scan(container, None, 0.0 if container.can_seek else end * ticks_a_second)
    if not container.can_seek:
        return head
    since = head.zero + min(int(start * ticks_a_second), 2**53)
    return _scan(container, since, end * ticks_a_second, head.zero)


def _scan(container: Container, since: int | None, length: float, zero: int | None = None) -> PacketTable:
    """Stop once the frames up to `length` ticks after the stream's first have all been seen."""
    packets = container.packets(since)
    # What comes before the first key frame, or is shown before it, needs frames that were cut off.
    first = next((item for item in packets if item[1].is_keyframe and item[0] != TIMELESS), None)
    if first is None:
        raise DataError("it has no key frame with a time.")
    ticks, keys, beyond, timeless = array("q"), array("q"), 0, False
    last, end, least = first[0], first[0], zero
    for tick, packet in chain([first], packets):
        if tick == TIMELESS:
            timeless = timeless or len(ticks) > 1  # those that follow the first key frame are left over from a cut
        elif packet.is_keyframe:
            if keys and tick < keys[-1]:
                raise DataError("its times jump back, as in files that were joined. Write it again with FFmpeg.")
            keys.append(tick)
        if tick >= first[0] and not packet.is_discard:  # an MP4's edit list discards what a cut left over
            ticks.append(tick)
            if tick >= last:
                last, end = tick, tick + (packet.duration or 0)
            if least is None or tick < least:
                least = tick
            if tick - least > length and (beyond := beyond + 1) > _MOST_REORDERING:
                break
            if len(ticks) > MAX_SOURCE_FRAMES:
                raise DataError(f"it is over the limit of {MAX_SOURCE_FRAMES:,} frames.")
    else:
        if packet.is_corrupt:
            raise DataError("the file is truncated.")
    if least is None or not ticks:
        raise DataError("it has no frame that is shown.")
    read = np.array(ticks)
    shown = np.unique(read)
    in_order, is_complete = bool((np.diff(read) > 0).all()) and not timeless, len(shown) == len(read) and not timeless
    if beyond > _MOST_REORDERING:  # the last ones read may have gaps, where frames are still to come
        count = int(np.searchsorted(shown - least, length, "right")) + 1
        shown, end = shown[:count], int(shown[min(count, len(shown) - 1)])
    return PacketTable(shown, np.array(keys), least, end, in_order, is_complete)
