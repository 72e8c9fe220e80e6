"""Writing a dataset as WebDataset shards.

A shard holds a fixed run of records, so any process can write any shard, and writes the same bytes. A tar gets its
name once it is whole, then its facts get theirs, and the index lists the shards once all have facts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from filelock import FileLock

from vlm_data.errors import DataError, StorageError, passing_bad_record, require_positive
from vlm_data.faults import ErrorBudget, share_to_skip
from vlm_data.files import PathLike, Storage, cache_folder, remove_unfinished, written_whole
from vlm_data.fingerprint import digest_of
from vlm_data.media.locate import MediaRoot
from vlm_data.opening import open_media_root, open_records
from vlm_data.pool import Workers, mapped, tracked
from vlm_data.ranks import cores_per_rank, resolve_ranks
from vlm_data.record_views import Convert, ConvertedRecords
from vlm_data.remote.file import Place
from vlm_data.remote.urls import is_url, redact
from vlm_data.sharding.stow import stow
from vlm_data.shards.facts import VERSION, DamagedError, read_summary
from vlm_data.shards.index import INDEX_NAME, Listed, ShardIndex, Source, facts_name, read_index, write_index
from vlm_data.shards.scan import scan
from vlm_data.sources import Records

SHARD_BYTES = 256 * 10**6

_SPOT_CHECKS = 32
_MEMBER_OVERHEAD = 768  # a header, and half a block of padding


class Written(NamedTuple):
    """What the folder holds when `write_shards` returns."""

    shards: int
    records: int
    size: int  # bytes
    skipped: int
    pending: int  # shards that other ranks have yet to write


def write_shards(
    data: Any,
    out: PathLike,
    *,
    convert: Convert | None = None,
    media_root: PathLike | None = None,
    shard_size: int = SHARD_BYTES,
    records_per_shard: int | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    error_budget: float = 0.01,
    num_workers: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    cache_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Written:
    """Write `data` into the folder `out`, or go on with that. Arguments not listed are `ConversationDataset`'s.

    Args:
        shard_size: about how many bytes a shard has, unless `records_per_shard` is given.
        on_error: with "skip", bad records are logged and left out.
        num_workers: processes, each writing a shard at a time. Default: this rank's share of the cores.
        rank, world_size: this process writes every `world_size`-th shard. Default: the launcher's.
    """
    if is_url(out):
        raise ValueError(f"Shards are written to a disk, not to {redact(str(out))}. Write them, then copy the folder.")
    require_positive(shard_size=shard_size, records_per_shard=1 if records_per_shard is None else records_per_shard)
    share = share_to_skip(on_error, error_budget)
    rank, world_size, _ = resolve_ranks(rank, world_size, None)
    storage = Storage(cache_folder(cache_dir), options=storage_options or {})
    root, records = open_media_root(media_root, storage), open_records(data, storage)
    records = records if convert is None else ConvertedRecords(records, convert)
    stower = _Stower(records, root, storage)
    folder = Path(out).expanduser().absolute()
    source = _claim(folder, _describe(stower, shard_size, records_per_shard))

    budget = (share or 0) * len(records) / world_size
    job = _Job(stower, folder, source.records_per_shard, None if share is None else budget)
    numbers = range(-(-len(records) // source.records_per_shard))
    missing = [number for number in numbers[rank::world_size] if job.finished(number) is None]
    workers = Workers(cores_per_rank() if num_workers is None else num_workers)
    results = mapped(job.write, missing, workers.at_most(len(missing) if len(missing) > 1 else 0))
    spent = ErrorBudget(budget)
    for skipped in tracked(results, f"Writing {len(missing):,} shards", len(missing), shown=len(missing) > 1):
        if isinstance(skipped, DataError):
            raise skipped
        spent.spend(skipped)

    shards = list(filter(None, map(job.finished, numbers)))
    if not (pending := len(numbers) - len(shards)):
        write_index(folder, ShardIndex(VERSION, source, shards))
    kept, size = sum(shard.records for shard in shards), sum(shard.size for shard in shards)
    return Written(len(shards), kept, size, 0 if pending else len(records) - kept, pending)


@dataclass(frozen=True)
class _Job:
    stower: _Stower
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

    def write(self, number: int) -> list[DataError] | DataError:
        """The errors of the records left out, or the one that stops it, which torch would bury if it were raised."""
        tar = self._tar(number)
        lock = tar.with_name(f".{tar.name}.lock")
        try:
            with FileLock(lock):  # a launcher that sets no RANK has all its processes write every shard
                skipped = [] if self.finished(number) else self._write_with_facts(number, tar)
        except DataError as error:
            return error.bare()
        lock.unlink(missing_ok=True)
        return skipped

    def _write_with_facts(self, number: int, tar: Path) -> list[DataError]:
        facts = tar.with_name(facts_name(tar.name))
        facts.unlink(missing_ok=True)
        remove_unfinished(tar)
        remove_unfinished(facts)
        with written_whole(tar) as out:
            skipped = self._write_tar(number, out)
        with tar.open("rb") as written, written_whole(facts) as out:
            scan(written, str(tar), out)
        return skipped

    def _write_tar(self, number: int, out: BinaryIO) -> list[DataError]:
        from webdataset import TarWriter

        skipped, budget = [], ErrorBudget(self.budget or 0, logs=False)
        with TarWriter(out, encoder=False, mtime=0) as writer:
            for index in range(len(self.stower.records))[number * self.per_shard : (number + 1) * self.per_shard]:
                try:
                    writer.write({"__key__": f"{index:09}", **self.stower.members(index)})
                except DataError as error:
                    if self.budget is None or isinstance(error, StorageError):
                        raise
                    skipped.append(error.bare())
                    budget.spend([error])
        return skipped

    def _tar(self, number: int) -> Path:
        return self.folder / f"shard-{number:06}.tar"


class _Stower(NamedTuple):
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


def _describe(stower: _Stower, shard_size: int, per_shard: int | None) -> Source:
    records, sizes, spot_checks = stower.records, [], {}
    # Not at even steps, which would all land on one kind of record in data that takes turns.
    for index in sorted({spot * 0x9E3779B1 % 2**32 * len(records) >> 32 for spot in range(_SPOT_CHECKS)}):
        with passing_bad_record():
            members = stower.members(index).values()
            sizes.append(sum(len(content) + _MEMBER_OVERHEAD for content in members))
            spot_checks[index] = digest_of(members)
    per_shard = per_shard or max(shard_size * len(sizes) // max(sum(sizes), 1), 1 if sizes else 1000)
    return Source(len(records), records.digest(), per_shard, spot_checks)


def _claim(folder: Path, source: Source) -> Source:
    """Start the folder's index, or agree with the one that is there, whose shard size stands."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if (index := read_index(folder)) is None:
            if other := next(folder.glob("[!.]*"), None):
                raise DataError(f"{folder} already holds {other.name} and no {INDEX_NAME}. Name a new folder.")
            write_index(folder, ShardIndex(VERSION, source, None))
            return source
    begun = index.source
    agrees = all(begun.spot_checks.get(spot, digest) == digest for spot, digest in source.spot_checks.items())
    if (begun.records, begun.digest) != (source.records, source.digest) or not agrees:
        raise DataError(f"{folder} holds shards of other data. Name a new folder, or delete that one.")
    return begun
