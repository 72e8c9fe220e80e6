"""Decoding only what the wanted frames need.

Decoding starts at the last key frame before a wanted frame and stops at that frame. On the way, the decoder drops
the unwanted frames that no other frame refers to, which is about half of an ordinary H.264 or HEVC file.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile

import av
import numpy as np
import torch
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter
from PIL import Image

from vlm_data.errors import DataError
from vlm_data.media.image import MAX_IMAGE_PIXELS
from vlm_data.media.pixels import Pixels, from_pillow
from vlm_data.media.video.container import Container
from vlm_data.media.video.packets import PacketTable, scan

_MOST_THREADS = 8  # each holds frames of its own
_MOST_LOST_AT_END = 4  # old AVI files end in a few packets that hold no frame
_PROGRESSIVE = (0, 1)  # field orders: unknown and progressive


def decode(container: Container, table: PacketTable, ticks: Sequence[int]) -> Iterator[tuple[Pixels, int]]:
    """The frame at each of the rising `ticks`, with its EXIF orientation."""
    reformatter, orientation = VideoReformatter(), container.orientation
    for frame in _frames(container, table, ticks):
        # Four channels, because torch resizes those faster than three.
        pixels = reformatter.reformat(frame, format="rgba", threads=1).to_ndarray().view(np.uint8)
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            pixels = from_pillow(Image.fromarray(pixels))
        yield pixels, orientation


def _frames(container: Container, table: PacketTable, ticks: Sequence[int]) -> Iterator[av.VideoFrame]:
    done = 0
    try:
        for frame in _Decoder(container, table, ticks, from_start=False).frames():
            done += 1
            yield frame
    except _FalseKeyFrameError:
        container.rewind()
        table = scan(container)
        container.rewind()
        yield from _Decoder(container, table, ticks[done:], from_start=True).frames()


class _FalseKeyFrameError(Exception):
    """With intra refresh, as in live streams, a packet marked as a key frame only begins a gradual recovery."""


class _Decoder:
    def __init__(self, container: Container, table: PacketTable, ticks: Sequence[int], *, from_start: bool) -> None:
        self._container, self._table, self._ticks = container, table, ticks
        self._wanted = frozenset(ticks)
        self._codec = codec = container.stream.cctx
        self._is_h26x = is_h26x = codec.name in ("h264", "hevc") and codec.field_order in _PROGRESSIVE
        # Where a file keeps no presentation times, as AVI and wrapped raw streams do not, a frame's place in the
        # decoder's output tells which it is. Then none may be dropped.
        is_old_avi = container.format == "avi" and codec.has_b_frames and not is_h26x
        self._counts = is_old_avi or (is_h26x and table.in_order)
        self._from_start = from_start or is_old_avi  # its GOPs may be open, which would upset the count
        self._drops = is_h26x and not self._counts and not _has_temporal_layers(codec)
        self._last_key: int | None = None

        # "strict": H.264's reordering comes from the stream's limits, not from a guess that dropping would upset.
        codec.options = {"max_pixels": MAX_IMAGE_PIXELS, **({"strict": "strict"} if codec.name == "h264" else {})}
        codec.skip_frame = "DEFAULT"
        codec.thread_count = min(torch.get_num_threads(), _MOST_THREADS)  # 1 in a DataLoader's worker
        codec.thread_type = "AUTO"

    def frames(self) -> Iterator[av.VideoFrame]:
        keys, shown = self._table.keys, self._table.shown
        run: Iterator[tuple[int, av.VideoFrame]] = iter(())
        current = ahead = None
        for tick in self._ticks:
            key = int(keys[0 if self._from_start else np.searchsorted(keys, tick, "right") - 1])
            if self._last_key is None or key > self._last_key:
                run, current, ahead = self._run(key), None, None
            # A packet that holds no frame leaves the one before it on screen.
            while (current is None or current[0] < tick) and (ahead := ahead or next(run, None)) and ahead[0] <= tick:
                current, ahead = ahead, None
            if current is None:
                raise self._damage(tick, at_key=True)
            has_ended = current[0] < tick and ahead is None
            if has_ended and ((current[0] < shown) & (shown <= tick)).sum() > _MOST_LOST_AT_END:
                raise self._damage(tick)
            yield current[1]

    def _run(self, key: int) -> Iterator[tuple[int, av.VideoFrame]]:
        """Frames in the order shown, with their ticks, from a key frame on."""
        codec, shown = self._codec, self._table.shown
        if codec.is_open:
            codec.flush_buffers()
        counted = iter(shown[np.searchsorted(shown, key) :])
        is_proved = key < self._table.zero or not self._is_h26x  # an edit list hides such a key frame
        packets = dropwhile(lambda item: item[0] != key or not item[1].is_keyframe, self._container.packets(key))
        for tick, packet in chain(packets, [(int(shown[-1]), None)]):
            if packet is not None and packet.is_keyframe:
                self._last_key = max(tick, key)
            if self._drops:
                codec.skip_frame = "DEFAULT" if tick in self._wanted or tick == key else "NONREF"
            try:
                frames = codec.decode(packet)
            except av.InvalidDataError:
                frames = None
            # FFmpeg mostly paints over damage and carries on.
            if frames is None or any(frame.is_corrupt for frame in frames):
                raise self._damage(tick, at_key=not is_proved)
            for frame in frames:
                at = next(counted, None) if self._counts else frame.pts
                if at is not None and at >= key:
                    if not is_proved and (at != key or frame.pict_type != PictureType.I):
                        raise self._damage(key, at_key=True)
                    is_proved = True
                    yield at, frame

    def _damage(self, tick: int, *, at_key: bool = False) -> Exception:
        if at_key and not self._from_start:
            return _FalseKeyFrameError()
        seconds = max(tick - self._table.zero, 0) * float(self._container.stream.time_base)
        return DataError(f"the file is truncated or damaged near {seconds:.1f} s.")


def _has_temporal_layers(codec: VideoCodecContext) -> bool:
    """In HEVC, a frame that its own layer does not refer to may still serve a higher one."""
    record = codec.extradata or b""
    return codec.name == "hevc" and not (len(record) > 21 and record[0] == 1 and (record[21] >> 3) & 7 == 1)
