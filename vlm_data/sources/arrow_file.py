"""Arrow and Parquet. Plain Arrow is mapped where it lies. The rest is written once as plain Arrow into the cache."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from vlm_data.errors import DataError, Origin
from vlm_data.remote.file import RemoteFile
from vlm_data.sources.arrow_rows import ArrowRows
from vlm_data.sources.data_file import MAX_RECORD_BYTES, TOO_LARGE, DataFile

_BATCH_BYTES = 4 << 20
_MOST_PICTURES = 64


class ArrowFile(DataFile):
    def __init__(self, path: Path, cache: Path, copy_of: RemoteFile | None = None) -> None:
        super().__init__(path, cache, copy_of)
        with self._reading():
            self._plain = self._path if self._is_plain() else self._kept("arrow", self._rewrite)
        self._length = len(self.rows)
        self._may_be_too_large = any(rows.get_total_buffer_size() > MAX_RECORD_BYTES for rows in self.rows.batches)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> tuple[Any, Origin]:
        origin = Origin(self.name, index)
        self._check_unchanged(origin)  # reading a mapped file that has shrunk would kill the process
        try:
            row = self.rows.slice(index)
            if self._may_be_too_large and row.nbytes > MAX_RECORD_BYTES:
                raise DataError(TOO_LARGE)
            return self.rows.record(row), origin
        except DataError as error:
            raise error.at(origin) from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "rows"}

    @cached_property
    def rows(self) -> ArrowRows:
        with self._reading():
            schema, batches = _open(_mapped(self._plain))
            return ArrowRows(batches, schema)

    def _is_plain(self) -> bool:
        """Arrow does not say whether it is compressed, but then what it reads lies outside the file."""
        content = _mapped(self._path)
        if _starts_with(content, b"PAR1"):
            return False
        columns = [column for batch in [next(_open(content)[1], None)] if batch for column in batch.columns]
        buffers = [buffer for column in columns for buffer in column.buffers() if buffer]
        return all(0 <= buffer.address - content.address < content.size for buffer in buffers)

    def _rewrite(self, out: BinaryIO) -> None:
        is_large = self._size > _BATCH_BYTES  # or threads take longer to start than they save
        with pyarrow.OSFile(str(self._path)) as file:
            if file.read(4) == b"PAR1":
                table = open_parquet(file)
                schema, batches = table.schema_arrow, parquet_batches(table, use_threads=is_large)
            else:
                schema, batches = _open(_mapped(self._path))
            with pyarrow.ipc.new_stream(out, schema) as writer:
                synced = 0
                for batch in _read_ahead(batches) if is_large else batches:
                    writer.write_batch(batch)
                    self._check_growth(out)
                    if out.tell() > synced + 4 * _BATCH_BYTES:  # while more is decoded, and not all at the end
                        os.fsync(out.fileno())
                        synced = out.tell()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):  # the system's, such as a full cache
                raise
            raise DataError(f"{self.name}: not a whole Parquet or Arrow file: {error}") from None


def open_parquet(file: Any) -> Any:
    return pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def parquet_batches(table: Any, most_rows: int = 4096, **options: Any) -> Iterator[Any]:
    """Fewer rows at a time where they are pictures or books."""
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    row_bytes = max((group.total_byte_size // (group.num_rows or 1) for group in groups), default=0)
    # Those sizes count a repeated value once, so the first rows are measured too.
    for first in islice(table.iter_batches(8, **options), 1):
        row_bytes = max(row_bytes, first.nbytes // len(first))
    if any(column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE" for column in table.schema):
        most_rows = min(most_rows, _MOST_PICTURES)
    yield from table.iter_batches(min(_BATCH_BYTES // (row_bytes or 1) + 1, most_rows), **options)


def _read_ahead(batches: Iterator[Any]) -> Iterator[Any]:
    with ThreadPoolExecutor(1) as reader:
        ahead = deque(reader.submit(next, batches, None) for _ in range(8))
        while (batch := ahead.popleft().result()) is not None:
            ahead.append(reader.submit(next, batches, None))
            yield batch


def _mapped(path: Path) -> Any:
    with pyarrow.memory_map(str(path)) as file:
        return file.read_buffer()  # it keeps the map, and needs no descriptor


def _starts_with(content: Any, magic: bytes) -> bool:
    return bool(content[: len(magic)].to_pybytes() == magic)


def _open(content: Any) -> tuple[Any, Iterator[Any]]:
    """Feather's form of Arrow has a footer. Hugging Face's is a stream."""
    if _starts_with(content, b"ARROW1"):
        file = pyarrow.ipc.open_file(content)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    stream = pyarrow.ipc.open_stream(content)
    return stream.schema, iter(stream)
