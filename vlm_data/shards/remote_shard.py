"""A shard behind a URL. What is read of it goes through the cache."""

import io
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import IO

from vlm_data.errors import StorageError
from vlm_data.remote.cache import Cache
from vlm_data.remote.file import REQUEST_BYTES, MissingError, NoRangesError, Place, RemoteFile
from vlm_data.shards.facts import MAX_FACTS_BYTES, DamagedError, Entry, Member, Summary, read_entries
from vlm_data.shards.shard import Shard

logger = logging.getLogger("vlm_data")

_MOST_GAP = 4096  # between members that one request fetches: padding and headers

type Run = list[Member]  # neighbours in the tar
type Numbered = tuple[int, Member]  # with its record's number
type Contents = dict[int, memoryview]  # of members that are whole, by where they start


class RemoteShard(Shard):
    def __init__(self, file: RemoteFile, info: Summary, facts: Place, cache: Cache) -> None:
        super().__init__(str(file), info, facts)
        self._file, self.folder, self.cache = file, file.parent, cache
        self._cached_name = f"{info.digest}-{info.size}"

    def read(self, entry: Entry, member: Member) -> bytes:
        if member.is_whole(content := self._cached([member])):
            return content
        if (fetched := self.fetch([entry]).get(member.start)) is None:
            raise self._changed(entry, member)
        return bytes(fetched)

    def fetch(self, entries: Sequence[Entry]) -> Contents:
        """Bring what is missing of them into the cache."""
        found, missing = self._sorted_out(entries)
        try:
            for run in missing:
                found |= self._keep(run, self._request(run))
        except NoRangesError:
            with self.cache.lock("whole"):  # one at a time, since each is in memory
                found, missing = self._sorted_out(entries)
                if missing:
                    logger.warning("%s is fetched whole, since its server sends no ranges.", self.name)
                    with self.cache.scratch_file() as copy:
                        self._file.copy_to(copy, None)
                        self._check_size(copy.tell())
                        self.keep_all(copy)
                        for run in missing:
                            found |= _whole_members(run, _read_run(copy, run, run[0].start))
        return found

    def keep_all(self, copy: IO[bytes]) -> None:
        for run in _runs(_numbered(self.entries(range(self.info.records)) if self.info.records else [])):
            self._keep(run, _read_run(copy, run, run[0].start))

    def _entries(self, numbers: Sequence[int]) -> list[Entry]:
        if isinstance(self._facts, Path):
            return super()._entries(numbers)
        name = f"{self._cached_name}.facts"
        with suppress(DamagedError), self.cache.open(name) as file:
            return read_entries(file, self.info, numbers)
        with self.cache.lock(name[:3]):  # so that one fetches it, and the others find it
            with suppress(DamagedError), self.cache.open(name) as file:
                return read_entries(file, self.info, numbers)
            self._check_remote_size()
            content = self._facts.read_whole(MAX_FACTS_BYTES)
            entries = read_entries(io.BytesIO(content), self.info, numbers)
            self.cache.write([(name, 0, content)])
        return entries

    def _sorted_out(self, entries: Sequence[Entry]) -> tuple[Contents, list[Run]]:
        """What the cache has of them, and what it lacks."""
        found: Contents = {}
        for run in _runs(_numbered(entries)):
            for part in self._by_region(run):
                found |= _whole_members(part, self._cached(part))
        return found, list(_runs(item for item in _numbered(entries) if item[1].start not in found))

    def _by_region(self, run: Run) -> list[Run]:
        """The members that start in one region of the tar are one file in the cache."""
        return [list(part) for _, part in groupby(run, lambda member: member.start // self.cache.region)]

    def _in_cache(self, member: Member) -> tuple[str, int]:
        start = member.start % self.cache.region
        return f"{self._cached_name}.{member.start - start}", start

    def _cached(self, part: Run) -> bytes:
        name, start = self._in_cache(part[0])
        with self.cache.open(name) as file:
            return _read_run(file, part, start)

    def _keep(self, run: Run, content: bytes) -> Contents:
        view, first = memoryview(content), run[0].start
        parts = self._by_region(run)
        self.cache.write([(*self._in_cache(one[0]), view[one[0].start - first : one[-1].end - first]) for one in parts])
        return _whole_members(run, content)

    def _request(self, run: Run) -> bytes:
        content = b""
        with suppress(MissingError):
            content = self._file.read(run[0].start, run[-1].end)
        if len(content) != run[-1].end - run[0].start:
            self._check_remote_size()
        return content

    def _check_remote_size(self) -> None:
        try:
            self._check_size(self._file.status().size)
        except MissingError:
            raise StorageError(f"{self.name}: the shard is missing.") from None


def _numbered(entries: Sequence[Entry]) -> Iterator[Numbered]:
    return ((entry.number, member) for entry in entries for member in entry.members)


def _runs(members: Iterable[Numbered]) -> Iterator[Run]:
    """Each is one request, which holds no other record."""
    run: Run = []
    last = 0
    for number, member in sorted(members, key=lambda item: item[1].start):
        is_next = run and abs(number - last) <= 1 and member.start - run[-1].end <= _MOST_GAP
        if run and not (is_next and member.end - run[0].start <= REQUEST_BYTES):
            yield run
            run = []
        run.append(member)
        last = number
    if run:
        yield run


def _read_run(file: IO[bytes], run: Run, start: int) -> bytes:
    file.seek(start)
    return file.read(run[-1].end - run[0].start)


def _whole_members(run: Run, content: bytes) -> Contents:
    view, first = memoryview(content), run[0].start
    parts = ((member, view[member.start - first : member.end - first]) for member in run)
    return {member.start: part for member, part in parts if member.is_whole(part)}
