"""Random access to WebDataset shards, on a disk or behind a URL.

Each tar has a file of `facts`: its records' text, and each member's place, checksum and header. `vlm-data shard` puts
that beside the tar and lists both in an `index`. For anyone else's tar, `scan` makes it once, in the cache.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, groupby
from multiprocessing.pool import ThreadPool

from vlm_data.errors import DataError, Origin
from vlm_data.fingerprint import digest_of
from vlm_data.formats.members import split_sample
from vlm_data.media.stored import StoredMedium
from vlm_data.remote.file import THREADS
from vlm_data.shards.facts import Entry, Member
from vlm_data.shards.remote_shard import RemoteShard
from vlm_data.shards.shard import Shard
from vlm_data.sources import Fetcher, Record, Records


class ShardRecords(Records):
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._firsts = [0, *accumulate(shard.info.records for shard in shards)]
        self.folders = list(dict.fromkeys(shard.folder for shard in shards))
        if not len(self):
            raise DataError(f"{shards[0].name}: the shard holds no records.")
        if remote := [shard for shard in shards if isinstance(shard, RemoteShard)]:
            mean = sum(shard.info.size for shard in shards) / len(self)
            self.fetcher = Fetcher(self._fetch, self._fetch_facts, mean, remote[0].cache.size)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Record:
        number = self._shard_of(index)
        shard, index = self._shards[number], index - self._firsts[number]
        (entry,), origin = shard.entries([index]), Origin(shard.name, index)
        contents = {
            member.name: _InShard(shard, entry, member) if member.text is None else member.text
            for member in entry.members
        }
        try:
            fields, members = split_sample(entry.key, contents)
        except DataError as error:
            raise error.at(origin) from None
        return Record(fields, origin, shard.folder, members=members, verify=partial(_verify_text, shard, entry))

    def digest(self) -> str:
        return digest_of([shard.info.digest for shard in self._shards])

    def _shard_of(self, index: int) -> int:
        return bisect_right(self._firsts, index) - 1

    def _fetch(self, indices: Sequence[int]) -> None:
        for number, own in groupby(sorted(set(indices)), self._shard_of):
            if isinstance(shard := self._shards[number], RemoteShard):
                shard.fetch(shard.entries([index - self._firsts[number] for index in own]))

    def _fetch_facts(self, indices: Sequence[int]) -> None:
        shards = [self._shards[number] for number in set(map(self._shard_of, indices))]
        with ThreadPool(THREADS) as threads:
            for _ in threads.imap_unordered(lambda shard: shard.entries([0]), shards):
                pass  # unlike `map`, this ends at the first error


class _InShard(StoredMedium):
    def __init__(self, shard: Shard, entry: Entry, member: Member) -> None:
        self._shard, self._entry, self._member, self.checksum = shard, entry, member, member.checksum
        self.name, self.image, self.videos = f"{entry.key}.{member.name}", member.image, member.videos

    def read(self) -> bytes:
        return self._shard.read(self._entry, self._member)


def _verify_text(shard: Shard, entry: Entry) -> None:
    """The text comes from the facts, so an edit to the tar would otherwise go unseen."""
    for member in entry.members:
        if member.text is not None:
            shard.read(entry, member)
