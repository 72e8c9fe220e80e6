"""JSON arrays and JSONL."""

import re
from array import array
from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec

from vlm_data.errors import DataError
from vlm_data.sources.text_file import NOT_UTF8, Content, Span, TextFile, count_lines, line_spans

PARSE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)

_VISIBLE = re.compile(rb"\S")
_NEXT_ITEM = re.compile(rb"[^\s,]")
_INDENTED_OBJECT = re.compile(rb'\{[ \t]*\r?\n\s*"')


class JsonFile(TextFile):
    """The content decides between an array and lines, since people give either suffix to both."""

    def _parse(self, record: bytes) -> Any:
        return parse_json(record)

    def _find_records(self, data: Content, start: int) -> array[int]:
        if (first := _VISIBLE.search(data, start)) is None:
            return array("q")
        if first[0] == b"[" or _INDENTED_OBJECT.match(data, first.start()):
            return array("q", chain.from_iterable(self._document_spans(data, first.start())))
        if first[0] != b"{":
            found = data[first.start() : first.start() + 20]
            raise DataError(f"{self.name}: not JSON or JSONL. It starts with {found!r}, where [ or {{ should be.")
        return line_spans(data, start)

    def _document_spans(self, data: Content, start: int) -> Iterator[Span]:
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
            line = 1 + count_lines(data, 0, start + int(byte[1]) if byte else len(data) - 1)
            raise DataError(f"{self.name}:{line}: {explain(error)}") from None
        position, counted, line = start + is_array, 0, 1
        for item in items:
            match = _NEXT_ITEM.search(data, position)
            assert match is not None
            line += count_lines(data, counted, match.start())
            counted, position = match.start(), match.start() + len(item)
            yield counted, len(item), line


def parse_json(text: bytes | str) -> Any:
    try:
        return msgspec.json.decode(text)
    except PARSE_ERRORS as error:
        raise DataError(explain(error)) from None


def explain(error: Exception) -> str:
    if "utf-8" in str(error).lower():
        return NOT_UTF8
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply."
    if "trailing characters" in str(error):
        return "more follows the JSON value. A file must be one array, or one record to a line (ending in LF or CRLF)."
    hint = " If that is NaN or Infinity, write null instead." if "invalid character" in str(error) else ""
    return f"not valid JSON: {str(error).removeprefix('JSON is malformed: ')}.{hint}"
