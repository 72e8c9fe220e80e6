"""Writing one shard, in any process."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock

from vlm_data.errors import DataError, StorageError
from vlm_data.faults import ErrorBudget
from vlm_data.files import Storage, remove_unfinished, written_whole
from vlm_data.media.locate import MediaRoot
from vlm_data.remote.file import Place
from vlm_data.sharding.stow import stow
from vlm_data.shards.facts import DamagedError, read_entries, read_summary
from vlm_data.shards.index import Listed, facts_name
from vlm_data.shards.scan import scan
from vlm_data.sources import Records


@dataclass(frozen=True)
class Job:
    stower: Stower
    folder: Path
    per_shard: int
    budget: float | None  # how many records may be skipped

    def finished(self, number: int) -> Listed | None:
        tar = self._tar(number)
        try:
            with tar.with_name(facts_name(tar.name)).open("rb") as file:
                summary = read_summary(file)
            return Listed(tar.name, *summary) if tar.stat().st_size == summary.size else None
        except FileNotFoundError, DamagedError:
            return None

    def is_full(self, number: int) -> bool:
        return (listed := self.finished(number)) is not None and listed.records == len(self._indices(number))

    def write(self, number: int) -> list[DataError] | DataError:
        """The errors of the records left out, or the one that stops it, which torch would bury if it were raised."""
        tar = self._tar(number)
        lock = tar.with_name(f".{tar.name}.lock")
        was_stopped = lock.exists()  # a killed writer leaves its lock. Only then is the whole folder searched.
        try:
            with FileLock(lock):  # a launcher that sets no RANK has all its processes write every shard
                skipped = self._still_skipped(number)
                skipped = self._write_with_facts(number, tar, was_stopped) if skipped is None else skipped
        except DataError as error:
            return error.bare()
        lock.unlink(missing_ok=True)
        return skipped

    def _still_skipped(self, number: int) -> list[DataError] | None:
        """What a finished shard left out is tried again, and counts again. None if it is to be written."""
        if (listed := self.finished(number)) is None:
            return None
        try:
            with (self.folder / facts_name(listed.name)).open("rb") as file:
                entries = read_entries(file, listed.summary, range(listed.records)) if listed.records else []
        except DamagedError:
            return None
        left_out = sorted(set(self._indices(number)) - {int(entry.key) for entry in entries})
        skipped: list[DataError] = []
        return None if any(self._samples(left_out, skipped)) else skipped

    def _write_with_facts(self, number: int, tar: Path, was_stopped: bool) -> list[DataError]:
        facts = tar.with_name(facts_name(tar.name))
        facts.unlink(missing_ok=True)
        if was_stopped:
            remove_unfinished(tar)
            remove_unfinished(facts)
        with written_whole(tar) as out:
            skipped = self._write_tar(number, out)
        with tar.open("rb") as written, written_whole(facts) as out:
            scan(written, str(tar), out)
        return skipped

    def _write_tar(self, number: int, out: BinaryIO) -> list[DataError]:
        skipped: list[DataError] = []
        with tarfile.open(fileobj=out, mode="w") as tar:
            for index, members in self._samples(self._indices(number), skipped):
                for name, content in sorted(members.items()):
                    header = tarfile.TarInfo(f"{index:09}.{name}")
                    header.size, header.mode = len(content), 0o444
                    header.uname = header.gname = "bigdata"  # as webdataset writes them
                    tar.addfile(header, io.BytesIO(content))
        return skipped

    def _samples(self, indices: Sequence[int], skipped: list[DataError]) -> Iterator[tuple[int, dict[str, bytes]]]:
        budget = ErrorBudget(self.budget or 0, logs=False)
        for index in self.stower.records.fetching(indices):
            try:
                yield index, self.stower.members(index)
            except DataError as error:
                if self.budget is None or isinstance(error, StorageError):
                    raise
                skipped.append(error.bare())
                budget.spend([error])

    def _indices(self, number: int) -> range:
        return range(len(self.stower.records))[number * self.per_shard : (number + 1) * self.per_shard]

    def _tar(self, number: int) -> Path:
        return self.folder / f"shard-{number:06}.tar"


class Stower(NamedTuple):
    records: Records
    media_root: Place | None
    storage: Storage

    def members(self, index: int) -> dict[str, bytes]:
        record = self.records[index]
        try:
            if record.verify is not None:
                record.verify()
            return stow(record, MediaRoot(self.media_root or record.folder, self.storage.options))
        except DataError as error:
            raise error.at(record.origin) from None
