"""Reading a video file's packets with PyAV. Nothing here decodes."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from vlm_data.errors import DataError

Packet = av.Packet[VideoStream]

# A fixed list, because FFmpeg's playlist and pattern formats open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,mxf,ivf,yuv4mpegpipe"
_KNOWN = "MP4, MOV, MKV, WebM, AVI, MPEG-TS, MPEG-PS, FLV, WMV, Ogg, GIF, MXF, IVF, Y4M"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "file"}
# With no decoder allowed, FFmpeg takes the streams' properties from headers instead of from a first few frames.
_NO_DECODING = {"codec_whitelist": "none", "skip_frame": "all"}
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

    def __init__(self, file: InputContainer) -> None:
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
        self.format = file.format.name.partition(",")[0]
        self.can_seek = self.format in ("mov", "matroska")  # the others' seeks may land anywhere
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
                if first and first[0] <= since:
                    break
        return self._packets

    def is_cut_short(self, content: Path | bytes) -> bool:
        """By the length in bytes that the container declares. Declared frame counts are often wrong in whole files."""
        size = self._file.size or 0
        if self.format == "mov":
            return any(entry.pos + entry.size > size for entry in self.stream.index_entries[-1:])
        if self.format == "mpegts":
            return all(size % packet_size for packet_size in (188, 192, 204))
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
            return self.format in _DECLARED_SIZES and _DECLARED_SIZES[self.format](file) > size

    def _read(self) -> Iterator[tuple[int, Packet]]:
        is_avi = self.format == "avi"  # it stores no presentation times, and FFmpeg's guesses shift them
        for packet in self._file.demux(self.stream):
            if packet.size:
                tick = packet.dts if is_avi or packet.pts is None else packet.pts
                if tick is None:
                    raise DataError("its frames have no times. Write it again with FFmpeg.")
                yield tick, packet


@contextmanager
def opened(content: Path | bytes, name: str) -> Iterator[Container]:
    """Whatever goes wrong with the file while it is open becomes a `DataError` that names it."""
    try:
        if isinstance(content, Path) and content.stat() and not content.is_file():
            raise DataError("it is not a regular file.")
        file = _open(content, _NO_DECODING)
        if any(stream.cctx and not stream.cctx.width for stream in file.streams.video):
            file.close()
            file = _open(content, {"skip_frame": "all"})  # some codecs' headers are read only by their decoders
        with file:
            yield Container(file)
    except FileNotFoundError:
        raise DataError(f"the video {name} does not exist. Check the path and media_root.") from None
    except MemoryError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise DataError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _open(content: Path | bytes, options: dict[str, str]) -> InputContainer:
    try:
        return av.open(content if isinstance(content, Path) else io.BytesIO(content), "r", options=_OPTIONS | options)
    except (ValueError, EOFError):
        raise DataError(f"it is truncated, or not a video in a known container ({_KNOWN}).") from None


def _avi_size(file: IO[bytes]) -> int:
    """A file over 1 GB is several RIFF chunks. A writer that could not seek back leaves the size unset."""
    end = 0
    while len(header := file.read(8)) == 8 and header.startswith(b"RIFF") and header[4:] != b"\xff" * 4:
        end = file.seek(int.from_bytes(header[4:], "little"), io.SEEK_CUR)
    return end


def _matroska_size(file: IO[bytes]) -> int:
    """The end of the second element, which is the segment. A live recording leaves its size unset."""
    for _ in range(2):
        lead = file.read(5)[4:]
        width = 9 - int.from_bytes(lead).bit_length()
        unset = 2 ** (7 * width) - 1
        size = int.from_bytes(lead + file.read(width - 1)) & unset
        if size == unset or width > 8:
            return 0
        file.seek(size, io.SEEK_CUR)
    return file.tell()


_DECLARED_SIZES = {"avi": _avi_size, "matroska": _matroska_size}
