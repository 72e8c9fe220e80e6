"""The documents of text files and files of records, read in order and in bounded memory."""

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

from vlm_data.errors import DataError, Origin
from vlm_data.sources import ENDINGS as RECORD_ENDINGS
from vlm_data.sources import ENDINGS_OF, open_file
from vlm_data.sources.arrow_file import open_parquet, parquet_batches
from vlm_data.sources.csv_file import CsvFile
from vlm_data.sources.data_file import MAX_RECORD_BYTES, TOO_LARGE
from vlm_data.sources.json_file import PARSE_ERRORS, explain
from vlm_data.sources.text_file import BLOCK, CODECS
from vlm_data.text.encoding import Document

ENDINGS = (*RECORD_ENDINGS, *(f".txt{codec}" for codec in ("", *CODECS)))
_MOST_ROWS = 256  # of a Parquet file at a time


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
            with path.open("rb") as self._file:
                yield from _naming(path, self._documents(path, self._file))
            self._finished += path.stat().st_size

    def _documents(self, path: Path, file: io.BufferedReader) -> Iterator[Document]:
        codec = CODECS.get(path.suffix.lower())
        kind = (path.with_suffix("") if codec else path).suffix.lower()
        if kind in (".npy", ".bin"):
            raise DataError(
                f"{path}: it is not read as text. Save ids as an uncompressed .bin file of uint16 or uint32."
            )
        if kind in ENDINGS_OF["CSV"] + ENDINGS_OF["Arrow"]:
            yield from self._records(path)
            return
        if kind == ".parquet":
            yield from self._parquet(path, file, codec)
            return
        stream = _unpacked(file, codec)
        start = stream.peek().removeprefix(codecs.BOM_UTF8).lstrip()[:2]
        if kind == ".txt" or (kind not in ENDINGS_OF["JSON"] and start != b'{"'):  # shards have names such as part-0.gz
            yield _naming(path, _text_blocks(path, stream))
        elif start[:1] == b"[" or (kind == ".json" and not codec):
            yield from self._records(path)
        else:
            yield from self._json_lines(path, stream)

    def _records(self, path: Path) -> Iterator[str]:
        """For what is not read as a stream. Nothing unpacked is kept, since the tokens are."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            file = open_file(path, Path(cache))
            empty = dict.fromkeys(file.columns, "") if isinstance(file, CsvFile) else None  # its rows leave those out
            for record, origin in map(file.read, range(len(file))):
                yield self._text_of(empty | record if empty else record, origin)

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

    def _parquet(self, path: Path, file: io.BufferedReader, codec: str | None) -> Iterator[str]:
        with tempfile.TemporaryFile() as plain:
            is_packed = codec and not file.peek().startswith(b"PAR1")  # a.parquet.gzip often tells only of columns
            if is_packed:
                shutil.copyfileobj(_unpacked(file, codec), plain)
            table = open_parquet(plain if is_packed else file)
            if self._field not in (names := table.schema_arrow.names):
                raise DataError(f"{path}: {self._lacks_field(names)}")
            batches = parquet_batches(table, _MOST_ROWS, columns=[self._field], use_threads=False)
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


def _unpacked(file: io.BufferedReader, codec: str | None) -> io.BufferedReader:
    return io.BufferedReader(pyarrow.CompressedInputStream(file, codec), BLOCK) if codec else file


def _text_blocks(path: Path, stream: BinaryIO) -> Iterator[str]:
    """As `open(path, encoding="utf-8-sig")` reads it, but an error can name its line."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    line, block = 1, b"?"
    while block:
        block = stream.read(BLOCK)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise DataError(f"{path}:{line}: {explain(error)}") from None
        line += block.count(b"\n")
        yield text


def _naming[Text](path: Path, texts: Iterator[Text]) -> Iterator[Text]:
    try:
        yield from texts
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise DataError(f"{path}: the file cannot be read: {error}") from None
