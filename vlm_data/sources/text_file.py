"""Records that are stretches of a UTF-8 file, read by offset. A compressed file is unpacked into the cache first."""

import codecs
import mmap
import os
import re
from abc import abstractmethod
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow
from numpy.typing import NDArray

from vlm_data.errors import DataError, Origin
from vlm_data.remote.file import RemoteFile
from vlm_data.sources.data_file import MAX_RECORD_BYTES, TOO_LARGE, DataFile

type Content = mmap.mmap | bytes
type Offsets = NDArray[np.intp]
type Span = tuple[int, int, int]  # offset, size, line

CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
NOT_UTF8 = "the text is not UTF-8. Save the file as UTF-8."
BLOCK = 1 << 18

_HELD = 32 << 20  # bytes of a file that is being scanned
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class TextFile(DataFile):
    def __init__(self, path: Path, cache: Path | None, copy_of: RemoteFile | None = None) -> None:
        super().__init__(path, cache, copy_of)
        self._plain = self._kept("plain", self._unpack) if path.suffix.lower() in CODECS else self._path
        with self._plain.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self._plain.stat().st_size else b""
        if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise DataError(f"{self.name}: the file is UTF-16. Save it as UTF-8.")
        start = self._read_header(data, 3 if data[:3] == codecs.BOM_UTF8 else 0)

        def scan() -> array[int]:
            if not (spans := self._find_records(data, start)):
                raise DataError(f"{self.name}: the file holds no records.")
            return spans

        kept = self._kept_if_possible("spans", lambda out: out.write(scan()), len(data))
        self._spans = np.asarray(np.memmap(kept, np.int64, "r") if kept else scan()).reshape(-1, 3)

    def __len__(self) -> int:
        return len(self._spans)

    def read(self, index: int) -> tuple[Any, Origin]:
        record, origin = self.read_bytes(index)
        try:
            return self._parse(record), origin
        except DataError as error:
            raise error.at(origin) from None

    def read_bytes(self, index: int) -> tuple[bytes, Origin]:
        offset, size, line = self._spans[index].tolist()
        origin = Origin(self.name, index, line)
        if size > MAX_RECORD_BYTES:
            raise DataError(TOO_LARGE, origin)
        self._check_unchanged(origin)
        # Opened for each read, so threads and forked workers share no position and many files hold no descriptors.
        try:
            descriptor = os.open(self._plain, _READ_BYTES)  # quicker than a file object
            try:
                os.lseek(descriptor, offset, os.SEEK_SET)
                return os.read(descriptor, size), origin
            finally:
                os.close(descriptor)
        except OSError as error:
            raise DataError(f"cannot read {self._plain}: {error.strerror}.", origin) from error

    def _read_header(self, data: Content, start: int) -> int:
        """Return where the records start."""
        return start

    @abstractmethod
    def _find_records(self, data: Content, start: int) -> array[int]:
        """Each record's `Span`, end to end."""

    @abstractmethod
    def _parse(self, record: bytes) -> Any: ...

    def _unpack(self, out: BinaryIO) -> None:
        with pyarrow.CompressedInputStream(str(self._path), CODECS[self._path.suffix.lower()]) as stream:
            while True:
                try:
                    block = stream.read_buffer(4 * BLOCK)
                except OSError as error:
                    raise DataError(f"{self.name}: the file cannot be unpacked: {error}.") from None
                if not out.write(block):
                    return
                self._check_growth(out)


def line_spans(
    data: Content, start: int, find_ends: Callable[[int, int, Offsets], Offsets] | None = None, filler: bytes = b""
) -> array[int]:
    """Records that end at line breaks, or where `find_ends` says for a block and its line breaks.

    One that has only white space and `filler` is left out.
    """
    content, spans = np.frombuffer(data, np.uint8), array("q")
    blank = b" \t\r\n\v\f" + filler
    is_blank, has_content = np.isin(np.arange(256), list(blank)), re.compile(b"[^%s]" % re.escape(blank)).search
    line = passed = 1 + count_lines(data, 0, start)
    for block in range(start, len(data), BLOCK):
        breaks = block + np.flatnonzero(content[block : block + BLOCK] == ord("\n"))
        ends = breaks if find_ends is None else find_ends(block, min(block + BLOCK, len(data)), breaks)
        if block + BLOCK >= len(data):
            ends = np.append(ends, len(data))
        starts = np.concatenate([[start], ends + 1])
        lines = np.concatenate([[line], passed + breaks.searchsorted(ends, "right")])
        found = np.stack([starts[:-1], ends - starts[:-1], lines[:-1]], axis=1, dtype=np.int64)
        found = found[found[:, 1] > 0]
        is_record = ~(is_blank[content[found[:, 0]]] & is_blank[content[found[:, 0] + (found[:, 1] > 1)]])
        is_record[~is_record] = [bool(has_content(data, at, at + size)) for at, size, _ in found[~is_record].tolist()]
        spans.frombytes(found[is_record].tobytes())
        start, line, passed = starts[-1], lines[-1], passed + len(breaks)
        if (end := block + BLOCK) // _HELD > block // _HELD and isinstance(data, mmap.mmap) and os.name == "posix":
            data.madvise(mmap.MADV_DONTNEED, 0, end // _HELD * _HELD)  # or the whole file counts as our memory
    return spans


def count_lines(data: Content, start: int, end: int) -> int:
    if end - start <= BLOCK:
        return data[start:end].count(b"\n")
    return sum(count_lines(data, at, min(at + BLOCK, end)) for at in range(start, end, BLOCK))
