"""The documents of text, JSON and Parquet files, read in order and in bounded memory."""

import codecs
import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow
import pyarrow.parquet

from vlm_data.errors import DataError, Origin
from vlm_data.sources.json_file import MAX_RECORD_BYTES, PARSE_ERRORS, TOO_LARGE, JsonFile, explain
from vlm_data.text.encoding import Document

_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_JSON = (".jsonl", ".json", ".ndjson")
_TABLES = (".csv", ".tsv", ".arrow")
ENDINGS = tuple(kind + codec for kind in (".txt", *_JSON, ".parquet") for codec in ("", *_CODECS))
_BLOCK = 1 << 18
_PARQUET_ROWS = 256  # at a time. Each may be a book.


class Corpus:
    """A text file is one document. In the others, each record's `field` is one."""

    def __init__(self, paths: Sequence[Path], field: str) -> None:
        self._paths, self._field = paths, field
        self.size = sum(path.stat().st_size for path in paths)
        self._finished = 0
        self._file: BinaryIO | None = None

    @property
    def position(self) -> int:
        """How many of the `size` bytes have been read."""
        return self._finished + (0 if self._file is None or self._file.closed else self._file.tell())

    def __iter__(self) -> Iterator[Document]:
        for path in self._paths:
            codec = _CODECS.get(path.suffix.lower())
            kind = (path.with_suffix("") if codec else path).suffix.lower()
            if kind in _TABLES:
                raise DataError(f"{path}: {kind} tables are not read. Save it as JSONL or Parquet.")
            with path.open("rb") as self._file:
                if kind == ".parquet":
                    yield from _naming(path, self._parquet(path, self._file, codec))
                elif kind == ".json" and not codec:
                    records = JsonFile(path)
                    yield from (self._text_of(*records.read(index)) for index in range(len(records)))
                elif kind in _JSON:
                    yield from _naming(path, self._json_lines(path, _unpacked(self._file, codec)))
                else:
                    yield _naming(path, _text_blocks(path, _unpacked(self._file, codec)))
            self._finished += path.stat().st_size

    def _json_lines(self, path: Path, stream: BinaryIO) -> Iterator[str]:
        decode, record = msgspec.json.Decoder().decode, 0
        for number, line in enumerate(iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b""), 1):
            try:
                if len(line) > MAX_RECORD_BYTES:
                    raise DataError(TOO_LARGE)
                if (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
                    yield self._text_of(decode(line), None)
                    record += 1
            except (DataError, *PARSE_ERRORS) as error:
                cause = error.cause if isinstance(error, DataError) else explain(error)
                raise DataError(cause, Origin(str(path), record, number)) from None

    def _parquet(self, path: Path, file: BinaryIO, codec: str | None) -> Iterator[str]:
        with tempfile.TemporaryFile() as plain:
            is_plain = file.read(4) == b"PAR1"  # a name such as a.parquet.gzip often tells only of the columns
            file.seek(0)
            if codec and not is_plain:
                shutil.copyfileobj(_unpacked(file, codec), file := plain)
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            if self._field not in (names := table.schema_arrow.names):
                raise DataError(f"{path}: {self._lacks_field(names)}")
            batches = table.iter_batches(_PARQUET_ROWS, columns=[self._field], use_threads=False)
            for row, text in enumerate(text for batch in batches for text in batch.column(0).to_pylist()):
                yield text if isinstance(text, str) else self._text_of({self._field: text}, Origin(str(path), row))

    def _text_of(self, record: Any, origin: Origin | None) -> str:
        if not isinstance(record, dict):
            raise DataError(f"a record must be an object, not {type(record).__name__}.", origin)
        if isinstance(text := record.get(self._field), str):
            return text
        if self._field not in record:
            raise DataError(self._lacks_field(record), origin)
        raise DataError(f'"{self._field}" is {"null" if text is None else type(text).__name__}, not text.', origin)

    def _lacks_field(self, names: Iterable[str]) -> str:
        return f'there is no "{self._field}". Name the text field, one of {list(names)!r:.200}.'


def _unpacked(file: BinaryIO, codec: str | None) -> BinaryIO:
    return io.BufferedReader(pyarrow.CompressedInputStream(file, codec), _BLOCK) if codec else file


def _text_blocks(path: Path, stream: BinaryIO) -> Iterator[str]:
    """As `open(path, encoding="utf-8-sig")` reads it, but an error can name its line."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    line, block = 1, b"?"
    while block:
        block = stream.read(_BLOCK)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise DataError(f"{path}:{line}: {explain(error)}") from None
        line += block.count(b"\n")
        yield text


def _naming(path: Path, texts: Iterator[str]) -> Iterator[str]:
    try:
        yield from texts
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise DataError(f"{path}: the file cannot be read: {error}") from None
