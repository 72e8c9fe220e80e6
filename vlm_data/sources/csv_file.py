"""CSV and TSV. Every cell is text, and an empty one is absent."""

import csv
import re
from array import array

from vlm_data.errors import DataError
from vlm_data.sources.data_file import MAX_RECORD_BYTES
from vlm_data.sources.text_file import NOT_UTF8, Content, TextFile, count_lines

_HEADER = re.compile(rb"(?:sep=.\r?\n)?(?:[\s,;]*[\r\n])?([^\r\n]{0,65536})")  # Excel's hint and empty rows come first
# As the csv module reads it: a quote opens a cell only at the cell's start, and only there may a line break.
_ROW = rb'((?:[^"\r\n]++|(?<![^%s\r\n])(?:"[^"]*+")++|")*+)(?:\r\n?|\n|\Z)'


class CsvFile(TextFile):
    _delimiter: str
    _columns: list[str]

    def _read_header(self, data: Content, start: int) -> int:
        header = _HEADER.match(data, start)
        assert header is not None
        self._delimiter = chr(max(b",;\t", key=header[1].count))
        try:
            self._columns = [name.strip() for name in self._cells(header[1])]
            if twice := [name for name in self._columns if name and self._columns.count(name) > 1]:
                raise DataError(f"the header names the column {twice[0]!r:.60} twice.")
        except DataError as error:
            raise DataError(f"{self.name}:{1 + count_lines(data, 0, header.start(1))}: {error}") from None
        return header.end()

    def _find_records(self, data: Content, start: int) -> array[int]:
        delimiter, spans, line = self._delimiter.encode(), array("q"), 1 + count_lines(data, 0, start)
        is_empty = re.compile(rb'(?:\s|%s|"")*+' % delimiter).fullmatch
        for row in re.compile(_ROW % delimiter).finditer(data, start):
            first, end = row.span(1)
            if not is_empty(data, first, end):
                spans.extend((first, end - first, line))
            line += 1 + count_lines(data, first, end)
        return spans

    def _parse(self, record: bytes) -> dict[str, str]:
        cells = self._cells(record)
        if len(cells) < len(self._columns) or any(cells[len(self._columns) :]):
            raise DataError(
                f"the row has {len(cells)} cells and the header {len(self._columns)}: {self._columns!r:.200}. "
                f"The header must be the first row, and a cell that holds {self._delimiter!r} must be in quotes."
            )
        return {name: cell for name, cell in zip(self._columns, cells, strict=False) if cell}

    def _cells(self, row: bytes) -> list[str]:
        if len(row) > csv.field_size_limit():
            csv.field_size_limit(MAX_RECORD_BYTES)  # the module has only this one for the whole process
        try:
            return next(csv.reader([row.decode().replace("\r\n", "\n")], delimiter=self._delimiter, strict=True))
        except UnicodeDecodeError:
            raise DataError(NOT_UTF8) from None
        except csv.Error as error:
            raise DataError(f"not valid CSV: {error}. Close each quoted cell, and double the quotes in it.") from None
