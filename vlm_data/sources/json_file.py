"""JSON arrays and JSONL, read by offset. Memory holds three integers a record."""

import codecs
import mmap
import os
import re
from array import array
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from vlm_data.errors import DataError, Origin
from vlm_data.fingerprint import digest

MAX_RECORD_BYTES = 256 << 20
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_BYTES:,} bytes."
PARSE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_BLOCK = 1 << 18
_Span = tuple[int, int, int]  # offset, size, line
_VISIBLE = re.compile(rb"\S")
_NEXT_ITEM = re.compile(rb"[^\s,]")
_INDENTED_OBJECT = re.compile(rb'\{[ \t]*\r?\n\s*"')


class JsonFile:
    """The content decides between an array and lines, since people give either suffix to both."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self.folder = self._path.parent
        with self._path.open("rb") as file:
            self._stamp = _stamp(file.fileno())
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self._stamp[0] else b""
        self._spans = self._find_records(data)
        self.digest = digest(data)

    def __len__(self) -> int:
        return len(self._spans) // 3

    def read(self, index: int) -> tuple[Any, Origin]:
        offset, size, line = self._spans[3 * index : 3 * index + 3]
        origin = Origin(self.name, index, line)
        if size > MAX_RECORD_BYTES:
            raise DataError(TOO_LARGE, origin)
        # Opened for each read, so threads and forked workers share no position and many files hold no descriptors.
        try:
            with self._path.open("rb", buffering=0) as file:
                if _stamp(file.fileno()) != self._stamp:
                    raise DataError("the file changed after the dataset was opened. Open it again.", origin)
                file.seek(offset)
                return msgspec.json.decode(file.read(size)), origin
        except OSError as error:
            raise DataError(f"cannot read the file: {error.strerror}.", origin) from error
        except PARSE_ERRORS as error:
            raise DataError(explain(error), origin) from None

    def _find_records(self, data: mmap.mmap | bytes) -> array[int]:
        if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise DataError(f"{self.name}: the file is UTF-16. Save it as UTF-8.")
        start = 3 if data[:3] == codecs.BOM_UTF8 else 0
        first = _VISIBLE.search(data, start)
        if first is None:
            raise DataError(f"{self.name}: the file holds no records.")
        if first[0] == b"[" or _INDENTED_OBJECT.match(data, first.start()):
            return array("q", chain.from_iterable(self._document_spans(data, first.start())))
        if first[0] != b"{":
            found = data[first.start() : first.start() + 20]
            raise DataError(f"{self.name}: not JSON or JSONL. It starts with {found!r}, where [ or {{ should be.")
        return _line_spans(data, start)

    def _document_spans(self, data: mmap.mmap | bytes, start: int) -> Iterator[_Span]:
        """The items of an array, or the one object that is the whole file."""
        is_array = data[start : start + 1] == b"["
        document = memoryview(data)[start:]
        try:
            # Raw items are views of the file: nothing is parsed into objects or copied.
            if is_array:
                items = msgspec.json.decode(document, type=list[msgspec.Raw])
            else:
                items = [msgspec.json.decode(document, type=msgspec.Raw)]
        except PARSE_ERRORS as error:
            byte = re.search(r"\(byte (\d+)\)", str(error))
            line = 1 + _count_lines(data, 0, start + int(byte[1]) if byte else len(data) - 1)
            raise DataError(f"{self.name}:{line}: {explain(error)}") from None
        if not items:
            raise DataError(f"{self.name}: the file holds no records.")
        position, counted, line = start + is_array, 0, 1
        for item in items:
            match = _NEXT_ITEM.search(data, position)
            assert match is not None
            line += _count_lines(data, counted, match.start())
            counted, position = match.start(), match.start() + len(item)
            yield counted, len(item), line


def _line_spans(data: mmap.mmap | bytes, start: int) -> array[int]:
    content, spans, line = np.frombuffer(data, np.uint8), array("q"), 1
    for block in range(start, len(data), _BLOCK):
        ends = block + np.flatnonzero(content[block : block + _BLOCK] == ord("\n"))
        if block + _BLOCK >= len(data) and content[-1] != ord("\n"):
            ends = np.append(ends, len(data))
        starts = np.concatenate([[start], ends + 1])
        starts, start = starts[:-1], starts[-1]
        is_record = content[starts] > ord(" ")
        for number in np.flatnonzero(~is_record).tolist():
            is_record[number] = bool(_VISIBLE.search(data, int(starts[number]), int(ends[number])))
        found = np.stack([starts, ends - starts, line + np.arange(len(ends))], axis=1, dtype=np.int64)
        spans.frombytes(found[is_record].tobytes())
        line += len(ends)
    return spans


def _count_lines(data: mmap.mmap | bytes, start: int, end: int) -> int:
    if end - start <= _BLOCK:
        return data[start:end].count(b"\n")
    return sum(_count_lines(data, at, min(at + _BLOCK, end)) for at in range(start, end, _BLOCK))


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def explain(error: Exception) -> str:
    if "utf-8" in str(error).lower():
        return "the text is not UTF-8. Save the file as UTF-8."
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply."
    if "trailing characters" in str(error):
        return "more follows the JSON value. A file must be one array, or one record to a line (ending in LF or CRLF)."
    hint = " If that is NaN or Infinity, write null instead." if "invalid character" in str(error) else ""
    return f"not valid JSON: {str(error).removeprefix('JSON is malformed: ')}.{hint}"
