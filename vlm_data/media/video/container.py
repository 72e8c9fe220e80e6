"""Reading a video file's packets with PyAV. Nothing here decodes."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from vlm_data.errors import DataError
from vlm_data.media.locate import regular_size
from vlm_data.media.video.truncation import is_truncated

Packet = av.Packet[VideoStream]

TIMELESS = -(2**62)  # the tick of a packet that has no time. It is decoded, but never chosen.

# A fixed list, because FFmpeg's playlist and pattern formats open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,mxf,ivf,yuv4mpegpipe"
_KNOWN = "MP4, MOV, MKV, WebM, AVI, MPEG-TS, MPEG-PS, FLV, WMV, Ogg, GIF, MXF, IVF, Y4M"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "file", "skip_frame": "all"}
_INDEXED = ("mov", "matroska")  # they store every packet's time, and their seeks land on key frames
# The signs of a display matrix's a, b, c and d, to the EXIF orientation that means the same.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class Container:
    """An open file's video stream. A packet's tick is its time in the stream's own units."""

    def __init__(self, content: Path | bytes) -> None:
        self.content = content
        self._start()

    def close(self) -> None:
        self._file.close()

    def rewind(self) -> None:
        self.close()
        self._start()

    def _start(self) -> None:
        # With no decoder allowed, FFmpeg takes the streams' properties from headers and not from a first few frames.
        file = self._open(codec_whitelist="none")
        self.format = file.format.name.partition(",")[0]
        self.can_seek = self.format in _INDEXED
        if not self.can_seek or any(stream.cctx and not stream.cctx.width for stream in file.streams.video):
            file.close()
            file = self._open()  # it takes a decoder to read some codecs' headers, and to work out missing times
        self._file = file
        streams = [stream for stream in file.streams.video if not stream.disposition & Disposition.attached_pic]
        if not streams:
            raise DataError("it has no video stream" + (", only sound." if file.streams.audio else "."))
        best = file.streams.best("video")
        self.stream = next((stream for stream in streams if stream is best), streams[0])
        if self.stream.cctx is None:
            raise DataError("its codec is not one that FFmpeg knows.")
        for stream in file.streams:
            if stream is not self.stream:
                stream.discard = Discard.all
        self._packets = self._read()

    @property
    def orientation(self) -> int:
        matrix = self.stream.cctx.coded_side_data.get("display_matrix")
        a, b, _, c, d = struct.unpack_from("=5i", matrix) if matrix else (1, 0, 0, 0, 1)
        kept = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)  # to the nearest quarter turn
        first, second, third, fourth = ((value > 0) - (value < 0) for value in kept)
        return _ORIENTATIONS.get((first, second, third, fourth), 1)

    def packets(self, since: int | None = None) -> Iterator[tuple[int, Packet]]:
        """Read on, or where the file can seek, from a key frame at or before the tick `since`."""
        if since is not None and self.can_seek:
            second = math.ceil(1 / self.stream.time_base)
            for back in (0, second, 60 * second, abs(since) + 3600 * second):  # MP4 seeks by decoding time
                self._file.seek(since - back, stream=self.stream)
                packets = self._read()
                first = next(packets, None)
                self._packets = chain([first] if first else [], packets)
                if first and TIMELESS < first[0] <= since:
                    break
        return self._packets

    def is_truncated(self) -> bool:
        size, entries = self._file.size or 0, self.stream.index_entries
        if self.format == "mov" and any(entry.pos + entry.size > size for entry in entries[-1:]):
            return True
        with self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content) as file:
            return is_truncated(file, self.format)

    def _open(self, **options: str) -> InputContainer:
        source = self.content if isinstance(self.content, Path) else io.BytesIO(self.content)
        try:
            return av.open(source, "r", options=_OPTIONS | options)
        except ValueError, EOFError:
            raise DataError(f"it is truncated, or not a video in a known container ({_KNOWN}).") from None

    def _read(self) -> Iterator[tuple[int, Packet]]:
        """A packet's tick is left in its `pts`, which the decoder passes on to its frame."""
        is_avi = self.format == "avi"  # it stores no presentation times, and FFmpeg's guesses shift them
        reorders = self.stream.cctx.has_b_frames
        for packet in self._file.demux(self.stream):
            if packet.size:
                if is_avi or (packet.pts is None and not reorders):
                    packet.pts = packet.dts
                yield TIMELESS if packet.pts is None else packet.pts, packet


@contextmanager
def opened(content: Path | bytes, name: str) -> Iterator[Container]:
    with reading(name):
        if isinstance(content, Path):
            regular_size(content)
        with closing(Container(content)) as container:
            yield container


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Whatever goes wrong with the file becomes a `DataError` that names it."""
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"the video {name} does not exist. Check the path and media_root.") from None
    except (av.FFmpegError, OSError, ValueError) as error:
        raise DataError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
