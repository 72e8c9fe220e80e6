"""Whether a file ends before its container says that it does. FFmpeg reads such a file as a shorter video.

Lengths in bytes decide: declared frame counts are often wrong in whole files.
"""

import io
from collections.abc import Callable
from typing import IO

_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MATROSKA_SEGMENT, _MATROSKA_CLUSTER = 0x18538067, 0x1F43B675
_LONGEST_OGG_PAGE = 65307


def is_truncated(file: IO[bytes], container: str) -> bool:
    """`container` is FFmpeg's name for it."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    return container in _CHECKS and _CHECKS[container](file, size)


def _mp4(file: IO[bytes], size: int) -> bool:
    """Some phones append data that is no box, so only the boxes that hold the video count."""
    start, kind = 0, b""
    while len(header := file.read(16)) >= 8:
        length, kind = int.from_bytes(header[:4]), header[4:8]
        length = int.from_bytes(header[8:]) if length == 1 else length
        if length < 8 or start + length > size:  # 0 means up to the file's end
            return length >= 8 and kind in (b"mdat", b"moof", b"moov")
        start = file.seek(start + length)
    return kind == b"moof"  # a fragment's header without its data


def _matroska(file: IO[bytes], size: int) -> bool:
    """A live recording leaves the sizes of its segment and clusters unset. Then what they hold is walked."""
    while file.tell() < size:
        (kind, _), (coded, width) = _ebml_number(file), _ebml_number(file)
        if not width:
            return file.tell() >= size and kind != 0
        unset = 2 ** (7 * width) - 1
        if coded & unset == unset and kind in (_MATROSKA_SEGMENT, _MATROSKA_CLUSTER):
            continue
        end = file.seek(coded & unset, io.SEEK_CUR)
        if end > size or kind == _MATROSKA_SEGMENT:
            return end > size
    return False


def _ebml_number(file: IO[bytes]) -> tuple[int, int]:
    """Its value with the bit that marks its width, and that width, which is 0 if there is no number."""
    lead = file.read(1)
    width = (9 - int.from_bytes(lead).bit_length()) % 9
    return int.from_bytes(lead + file.read(max(width - 1, 0))), width


def _avi(file: IO[bytes], size: int) -> bool:
    """A file over 1 GB is several RIFF chunks. A writer that could not seek back leaves the size unset."""
    while len(header := file.read(8)) == 8 and header.startswith(b"RIFF") and header[4:] != b"\xff" * 4:
        file.seek(int.from_bytes(header[4:], "little"), io.SEEK_CUR)
    return file.tell() > size


def _asf(file: IO[bytes], size: int) -> bool:
    properties = file.read(1 << 16).partition(_ASF_FILE_PROPERTIES)[2]
    return int.from_bytes(properties[24:32], "little") > size


def _flv(file: IO[bytes], size: int) -> bool:
    """Each tag is followed by its length, which its own header repeats."""
    length = int.from_bytes(_tail(file, size, 4))
    return not 11 <= length < size or int.from_bytes(_tail(file, size, length + 3, 3)) != length - 11


def _ogg(file: IO[bytes], size: int) -> bool:
    """The last page must be whole, and marked as the last."""
    page = _tail(file, size, _LONGEST_OGG_PAGE).rpartition(b"OggS\0")[2]
    return len(page) < 22 or not page[0] & 4 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])


def _tail(file: IO[bytes], size: int, back: int, count: int = -1) -> bytes:
    file.seek(max(size - back, 0))
    return file.read(count)


_CHECKS: dict[str, Callable[[IO[bytes], int], bool]] = {
    "mov": _mp4,
    "matroska": _matroska,
    "avi": _avi,
    "asf": _asf,
    "flv": _flv,
    "ogg": _ogg,
    "gif": lambda file, size: not _tail(file, size, 64).rstrip(b"\r\n ").endswith((b"\0;", b"\0")),
    "mpegts": lambda file, size: all(size % packet for packet in (188, 192, 204)),
}
