"""CSV and TSV. Every cell is text, and an empty one is absent."""

import csv
import re
from array import array
from collections import Counter

import numpy as np

from vlm_data.errors import DataError
from vlm_data.sources.data_file import MAX_RECORD_BYTES
from vlm_data.sources.text_file import NOT_UTF8, Content, Offsets, TextFile, count_lines, line_spans

_HEADER = re.compile(rb"(?:sep=.\r?\n)?(?:[\s,;]*[\r\n])?([^\r\n]{0,65537})")  # Excel's hint and empty rows come first
_QUOTES = re.compile(b'"*')


class CsvFile(TextFile):
    header: bytes
    columns: list[str]
    _delimiter: str
    _is_spaced: bool  # typed with a space after each delimiter

    def _read_header(self, data: Content, start: int) -> int:
        header = _HEADER.match(data, start)
        assert header is not None
        self.header = header[1]
        self._delimiter = chr(max(b",;\t", key=header[1].count))
        self._is_spaced = (
            header[1].count(f"{self._delimiter} ".encode()) == header[1].count(self._delimiter.encode()) > 0
        )
        try:
            if len(header[1]) > 65536:
                raise DataError("the header is over the limit of 65,536 bytes.")
            self.columns = [name.strip() for name in self._cells(header[1])]
            if twice := [name for name, count in Counter(self.columns).items() if name and count > 1]:
                raise DataError(f"the header names the column {twice[0]!r:.60} twice.")
        except DataError as error:
            raise DataError(f"{self.name}:{1 + count_lines(data, 0, header.start(1))}: {error}") from None
        return header.end()

    def _find_records(self, data: Content, start: int) -> array[int]:
        ends = _RowEnds(data, self._delimiter)
        spans = line_spans(data, start, ends, f'{self._delimiter}"'.encode())
        if ends.is_quoted:  # where the later rows start is not known
            line = 1 + count_lines(data, 0, ends.last_change)
            raise DataError(f"{self.name}:{line}: a quote opens a cell and is never closed.")
        return spans

    def _parse(self, record: bytes) -> dict[str, str]:
        cells = self._cells(record)
        if len(cells) < len(self.columns) or any(cells[len(self.columns) :]):
            raise DataError(
                f"the row has {len(cells)} cells and the header {len(self.columns)}: {self.columns!r:.200}. "
                f"The header must be the first row, and a cell that holds {self._delimiter!r} must be in quotes."
            )
        if not all(self.columns[1:]) and any(
            cell and not name for name, cell in zip(self.columns[1:], cells[1:], strict=False)
        ):
            raise DataError(f"a column has no name in the header {self.columns!r:.200}, which must be the first row.")
        return {name: cell for name, cell in zip(self.columns, cells, strict=False) if cell}

    def _cells(self, row: bytes) -> list[str]:
        if len(row) > csv.field_size_limit():
            csv.field_size_limit(MAX_RECORD_BYTES)  # the module has only this one for the whole process
        try:
            text = row.decode().replace("\r\n", "\n")
            return next(csv.reader([text], delimiter=self._delimiter, skipinitialspace=self._is_spaced, strict=True))
        except UnicodeDecodeError:
            raise DataError(NOT_UTF8) from None
        except csv.Error as error:
            raise DataError(f"not valid CSV: {error}. Close each quoted cell, and double the quotes in it.") from None


class _RowEnds:
    """The line breaks outside quoted cells, block after block, as the csv module would find them.

    Only an odd run of quotes matters. After a delimiter or line break it opens a cell, or closes an open one. Anywhere
    else no cell is open after it: it closes one, or is text, as in `a 5" disk`.
    """

    def __init__(self, data: Content, delimiter: str) -> None:
        self._data, self._content = data, np.frombuffer(data, np.uint8)
        self._is_edge = np.isin(np.arange(256), list(f"{delimiter}\r\n".encode()))
        self._done = self.last_change = 0
        self.is_quoted = False

    def __call__(self, start: int, stop: int, breaks: Offsets) -> Offsets:
        content, first = self._content, max(start, self._done)
        self._done = _QUOTES.match(self._data, max(stop, first)).end()  # type: ignore[union-attr]  # so no run is cut
        quotes = first + np.flatnonzero(content[first : self._done] == ord('"'))
        runs = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
        odd = quotes[runs[np.diff(runs, append=len(quotes)) & 1 > 0]]
        toggles = self._is_edge[content[odd - 1]]
        counts = np.concatenate([[self.is_quoted], toggles]).cumsum()
        counts[1:] -= np.maximum.accumulate(np.where(toggles, 0, counts[1:]))
        self.is_quoted, self.last_change = bool(counts[-1] & 1), int(odd[-1]) if len(odd) else self.last_change
        if self._data.find(b"\r", start, stop) >= 0:
            breaks = np.sort(np.concatenate([breaks, start + np.flatnonzero(content[start:stop] == ord("\r"))]))
        return np.extract(counts[odd.searchsorted(breaks)] & 1 == 0, breaks)
