"""From tar files to shards: by their folder's index, or else by scanning them once."""

import os
import sys
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import IO, NamedTuple

from vlm_data.errors import DataError
from vlm_data.files import Storage, made_once, remove_other_versions
from vlm_data.fingerprint import digest, digest_of
from vlm_data.pool import Workers, default_workers, mapped, tracked
from vlm_data.remote.file import THREADS, DeniedError, NoRangesError, Place, RemoteFile
from vlm_data.shards.facts import VERSION, DamagedError, Summary, read_summary
from vlm_data.shards.index import Listed, facts_name, read_index
from vlm_data.shards.remote_shard import RemoteShard
from vlm_data.shards.scan import scan
from vlm_data.shards.shard import LocalShard, Shard

_WORTH_WORKERS = 256 << 20  # bytes to scan
_SAMPLED_BYTES = 1 << 20


class _Unlisted(NamedTuple):
    tar: Place
    size: int | None
    facts: Path


class ShardOpener:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._indexes: dict[Place, dict[str, Listed] | None] = {}

    def listed_in(self, folder: Place) -> dict[str, Listed] | None:
        if folder not in self._indexes:
            try:
                index = read_index(folder)
            except DeniedError:  # a signed URL opens one file alone
                index = None
            if index is not None and index.shards is None:
                raise DataError(f"{folder}: not all its shards are written. Run the same `vlm-data shard` again.")
            self._indexes[folder] = None if index is None else {shard.name: shard for shard in index.shards or ()}
        return self._indexes[folder]

    def open(self, tars: Sequence[Place]) -> list[Shard]:
        for tar in tars:
            if not tar.name.lower().endswith(".tar"):
                raise DataError(f"{tar}: a compressed tar has no random access. Decompress it, or use StreamLoader.")
        listed = {tar: (self.listed_in(tar.parent) or {}).get(tar.name) for tar in tars}
        scanned = self._scanned([tar for tar, entry in listed.items() if entry is None])
        return [
            self._shard(tar, entry.summary, tar.parent / facts_name(tar.name))
            if (entry := listed[tar])
            else self._shard(tar, _summary(scanned[tar]), scanned[tar])
            for tar in tars
        ]

    def _shard(self, tar: Place, info: Summary, facts: Place) -> Shard:
        if isinstance(tar, RemoteFile):
            return RemoteShard(tar, info, facts, self._storage.remote_cache)
        assert isinstance(facts, Path)
        return LocalShard(tar, info, facts)

    def _scanned(self, tars: list[Place]) -> dict[Place, Path]:
        if not tars:
            return {}
        with ThreadPool(min(THREADS, len(tars))) as threads:
            jobs = threads.map(self._unlisted, tars)
        missing = [job for job in jobs if not _is_readable(job.facts)]
        # Ranks that share a cache start at different places, and find the rest done.
        first = len(missing) * int(os.environ.get("RANK", "0")) // int(os.environ.get("WORLD_SIZE", "1"))
        is_long = len(missing) > 1 and sum(job.size or 0 for job in missing) > _WORTH_WORKERS
        workers = Workers(default_workers()).at_most(len(missing) * is_long)
        errors = mapped(self._scan, missing[first:] + missing[:first], workers)
        for error in tracked(errors, f"Indexing {len(missing):,} shards", len(missing), shown=is_long):
            if error is not None:
                raise error
        return {job.tar: job.facts for job in jobs}

    def _unlisted(self, tar: Place) -> _Unlisted:
        if isinstance(tar, Path):
            status = tar.stat()
            size: int | None = status.st_size
            place, version = str(tar.absolute()), repr([size, status.st_mtime_ns])
            copy = digest_of([status.st_ctime_ns, status.st_ino])  # a copy may keep size and time
        else:
            (size, place, version, is_stamped), copy = tar.status(), ""
            if not is_stamped:  # tars are padded, so an edit often keeps the size
                try:
                    version += digest(tar.read(0, _SAMPLED_BYTES))
                except NoRangesError:
                    version += digest(tar.read_whole(sys.maxsize))
        folder = self._storage.cache / "shards" / digest_of([place])
        return _Unlisted(tar, size, folder / f"{digest_of([VERSION, version])}-{copy}.facts")

    def _scan(self, job: _Unlisted) -> DataError | None:
        """The error is returned, or torch would bury its message in a worker's traceback."""
        tar, name = job.tar, str(job.tar)
        try:
            with tar.open("rb") if isinstance(tar, Path) else self._storage.remote_cache.scratch_file() as file:

                def write(out: IO[bytes]) -> None:
                    if isinstance(tar, RemoteFile):
                        tar.copy_to(file, job.size)
                    scan(file, name, out)

                made_once(job.facts, write)
                remove_other_versions(job.facts.parent, job.facts.name.partition("-")[0])
                if isinstance(tar, RemoteFile) and file.tell():  # so the first epoch need not fetch it again
                    RemoteShard(tar, _summary(job.facts), job.facts, self._storage.remote_cache).keep_all(file)
        except DataError as error:
            return error
        return None


def _summary(facts: Path) -> Summary:
    with facts.open("rb") as file:
        return read_summary(file)


def _is_readable(facts: Path) -> bool:
    try:
        _summary(facts)
    except FileNotFoundError:
        return False
    except DamagedError:
        facts.unlink(missing_ok=True)
        return False
    return True
