"""A dataset without some of its records. The others stay as they are stored."""

import gzip
import os
from collections.abc import Callable, Iterable, Sequence
from compression import zstd
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray

from vlm_data.datasets import ConversationDataset
from vlm_data.files import PathLike, written_whole
from vlm_data.mixture import OpenSource
from vlm_data.remote.file import Place
from vlm_data.remote.urls import is_url
from vlm_data.sharding import write_shards
from vlm_data.sources import ENDINGS, ENDINGS_OF, FileRecords, SelectedRecords, container_of
from vlm_data.sources.arrow_file import ArrowFile
from vlm_data.sources.csv_file import CsvFile
from vlm_data.sources.json_file import JsonFile
from vlm_data.sources.text_file import CODECS

_OPENERS: dict[str, Callable[..., Any]] = {"gzip": gzip.open, "zstd": zstd.open}
# Arrow is written as a stream, which is not Feather.
_ENDINGS = {JsonFile: ENDINGS_OF["JSON"], CsvFile: ENDINGS_OF["CSV"], ArrowFile: (".parquet", ".arrow")}

type Kept = Iterable[tuple[Any, NDArray[np.bool]]]  # each file, and which of its records


class CleanCopy:
    """Making one refuses what cannot be written, so that this is known before the data is read."""

    def __init__(self, sources: Sequence[OpenSource], output: PathLike) -> None:
        if len(sources) > 1 or not isinstance(sources[0], ConversationDataset):
            raise ValueError("A copy is made of one dataset of records. Check a mixture's sources one by one.")
        self._dataset, self._path = sources[0], Path(output).expanduser()
        if is_url(output) or not self._path.parent.is_dir():
            raise ValueError("The copy goes into a folder on disk that exists.")
        if os.path.lexists(self._path):
            raise FileExistsError(f"{output} exists, and a copy is never written over anything. Name a new one.")
        stored = self._dataset.records.stored
        self._files = stored.files if isinstance(stored, FileRecords) and self._path.suffix else []
        kinds = {type(file) for file in self._files}
        is_packed = container_of(self._path.name)[1] and kinds != {ArrowFile}
        self._ending = Path(self._path.stem if is_packed else self._path.name).suffix.lower()
        endings = _ENDINGS.get(next(iter(kinds)), ()) if len(kinds) == 1 else ()
        if self._ending not in endings and (self._files or self._path.name.lower().endswith((*ENDINGS, ".tar"))):
            own = f"a {' or '.join(endings[:2])} file, or " if endings else ""
            raise ValueError(f"The copy of this data is {own}a folder of shards, whose name has no ending.")
        if len({file.header for file in self._files if isinstance(file, CsvFile)}) > 1:
            raise ValueError("The CSV files have different headers. Copy them one by one.")
        schemas = [file.rows.schema for file in self._files if isinstance(file, ArrowFile)]
        if not all(schema.equals(schemas[0]) for schema in schemas):
            raise ValueError("The files have different columns. Copy them one by one.")

    @property
    def media_root(self) -> Place | None:
        """What a copy in another folder than its media needs."""
        root = self._dataset.media_folders[0]
        is_beside = isinstance(root, Path) and root.samefile(self._path.parent)
        return root if self._files and not is_beside else None

    def write(self, is_bad: NDArray[np.bool], *, has_media: bool) -> Path:
        """With `split_turns`, a record goes if any of its samples is bad."""
        dataset, records = self._dataset, self._dataset.records
        places, keep = records.places(np.arange(len(records))), np.zeros(len(records.stored), bool)
        keep[places] = True
        keep[places[is_bad]] = False
        if not keep.any():
            raise ValueError("Every record is bad, so no copy is written.")
        if not self._files:
            stored, firsts = np.unique(places, return_index=True)
            options: dict[str, Any] = {"cache_dir": dataset.cache_dir, "storage_options": dataset.storage.options}
            write_shards(
                SelectedRecords(records, firsts[keep[stored]]),
                self._path,
                media_root=dataset.media_root,
                world_size=1,
                **options,
            )
            return self._path
        if has_media and len(set(map(str, dataset.media_folders))) > 1:
            raise ValueError("The files' media paths start in different folders. Copy them one by one, or as shards.")
        kept = zip(self._files, np.split(keep, np.cumsum([len(file) for file in self._files])[:-1]), strict=True)
        codec = CODECS.get(self._path.suffix.lower())
        with written_whole(self._path) as file, _OPENERS[codec](file, "wb") if codec else nullcontext(file) as out:
            if isinstance(self._files[0], ArrowFile):
                _write_table(kept, self._files[0].rows.schema, out, self._ending)
            else:
                out.writelines(_text(kept, self._files[0], self._ending))
        return self._path


def _text(kept: Kept, first: Any, ending: str) -> Iterable[bytes]:
    records = (file.read_bytes(int(index))[0] for file, keep in kept for index in np.flatnonzero(keep))
    if isinstance(first, CsvFile):
        yield first.header + b"\n"
        yield from (row + b"\n" for row in records)
    elif ending == ".json":
        yield b"[\n" + next(records).strip()
        yield from (b",\n" + record.strip() for record in records)
        yield b"\n]\n"
    else:
        for record in records:
            yield (msgspec.json.format(record, indent=0) if b"\n" in record else record) + b"\n"


def _write_table(kept: Kept, schema: Any, out: Any, ending: str) -> None:
    opened = pyarrow.parquet.ParquetWriter if ending == ".parquet" else pyarrow.ipc.new_stream
    with opened(out, schema) as writer:
        for file, keep in kept:
            for rows in file.rows.batches:
                if (own := keep[: len(rows)]).any():
                    writer.write_batch(pyarrow.RecordBatch.from_arrays(rows.filter(own).flatten(), schema=schema))
                keep = keep[len(rows) :]
