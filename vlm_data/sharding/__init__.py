"""Writing a dataset as WebDataset shards.

A shard holds a fixed run of records, so any process can write any shard, and writes the same bytes. A tar gets its
name once it is whole, then its facts get theirs, and the index lists the shards once all have facts.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock

from vlm_data.errors import DataError, passing_bad_record, raising, require_positive
from vlm_data.faults import ErrorBudget, share_to_skip
from vlm_data.files import PathLike, Storage, cache_folder
from vlm_data.fingerprint import digest_of, spread
from vlm_data.opening import open_media_root, open_records
from vlm_data.pool import Workers, mapped, tracked
from vlm_data.ranks import resolve_ranks
from vlm_data.record_views import Convert, ConvertedRecords
from vlm_data.remote.file import Place
from vlm_data.remote.urls import is_url, redact
from vlm_data.sharding.job import Job, Stower
from vlm_data.shards.facts import VERSION
from vlm_data.shards.index import INDEX_NAME, ShardIndex, Source, read_index, write_index

SHARD_BYTES = 256 * 10**6

_LOCK_NAME = ".lock"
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
    media_root: PathLike | Place | None = None,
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
    stower = Stower(records, root, storage)
    folder = Path(out).expanduser().absolute()
    source = _claim(folder, _describe(stower, shard_size, records_per_shard))

    budget = (share or 0) * len(records) / world_size
    job = Job(stower, folder, source.records_per_shard, None if share is None else budget)
    numbers = range(-(-len(records) // source.records_per_shard))
    missing = [number for number in numbers[rank::world_size] if not job.is_full(number)]
    workers = Workers.or_all_cores(num_workers)
    results = mapped(job.write, missing, workers.at_most(len(missing) if len(missing) > 1 else 0))
    spent = ErrorBudget(budget)
    for skipped in tracked(raising(results), f"Writing {len(missing):,} shards", len(missing), shown=len(missing) > 1):
        spent.spend(skipped)

    with FileLock(folder / _LOCK_NAME):  # or an older list could replace another rank's newer one
        shards = list(filter(None, map(job.finished, numbers)))
        pending = len(numbers) - len(shards)
        write_index(folder, ShardIndex(VERSION, source, None if pending else shards))
    kept, size = sum(shard.records for shard in shards), sum(shard.size for shard in shards)
    return Written(len(shards), kept, size, 0 if pending else len(records) - kept, pending)


def _describe(stower: Stower, shard_size: int, per_shard: int | None) -> Source:
    records, sizes, spot_checks = stower.records, [], {}
    for index in spread(len(records), _SPOT_CHECKS):
        with passing_bad_record():
            members = stower.members(index).values()
            sizes.append(sum(len(content) + _MEMBER_OVERHEAD for content in members))
            spot_checks[index] = digest_of(members)
    per_shard = per_shard or max(shard_size * len(sizes) // max(sum(sizes), 1), 1 if sizes else 1000)
    return Source(len(records), records.digest(), per_shard, spot_checks)


def _claim(folder: Path, source: Source) -> Source:
    """Start the folder's index, or agree with the one that is there, whose shard size stands."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK_NAME):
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
