"""Fetching remote records before the workers need them.

The plan says just which records a rank will read. So each is fetched once, together with those of its neighbours that
are due soon, and no other. Workers then read from the cache, and fetch for themselves only what they miss there.
"""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Protocol

import numpy as np

from vlm_data.mixture import Mixture
from vlm_data.remote.file import THREADS
from vlm_data.schedule.locality import WINDOW_RUNS
from vlm_data.sources import Fetcher

_RUN_BYTES, _SHORTEST_RUN, _LONGEST_RUN = 1 << 20, 16, 128
_MOST_BYTES = 2 << 30  # ahead, for one rank
_CACHE_SHARE = 1 / 3  # that a node's ranks fill ahead, so that nothing is evicted before it is read
_KNOWN_SHARE, _ASKED_SHARE = 0.8, 0.2  # of all that may be ahead
_WINDOWS_AHEAD = 2.5  # a run's records are due within two


def default_run(mixture: Mixture) -> int:
    """How many records are worth a request. Saved states hold this number, so the rule stays as it is."""
    if not any(mixture.fetchers):
        return 1
    largest = max(fetcher.record_bytes for fetcher in mixture.fetchers if fetcher)
    return min(max(int(_RUN_BYTES / largest), _SHORTEST_RUN), _LONGEST_RUN)


class HasRecords(Protocol):
    @property
    def records(self) -> Sequence[int]: ...


@dataclass
class _Request:
    fetcher: Fetcher
    places: list[int] = field(default_factory=list)
    result: AsyncResult[None] | None = None


class ReadAhead:
    def __init__(self, mixture: Mixture, run: int) -> None:
        self._mixture, self._run = mixture, max(run, default_run(mixture))
        cache_size = min(fetcher.cache_size for fetcher in mixture.fetchers if fetcher)
        self._most_bytes = min(_CACHE_SHARE * cache_size / int(os.environ.get("LOCAL_WORLD_SIZE", "1")), _MOST_BYTES)

    def __call__[Order: HasRecords](self, orders: Iterable[Order]) -> Iterator[Order]:
        """Each order comes once its records are here. A failure is left for the worker to meet, in its turn.

        An order first waits among the `known`, while its requests gather neighbours, and then among the `asked`.
        """
        gathering: dict[tuple[int, int], _Request] = {}
        known: deque[tuple[Order, dict[tuple[int, int], _Request], float]] = deque()
        asked: deque[tuple[Order, list[AsyncResult[None]], float]] = deque()
        loads = defaultdict[str, float](float)

        def ask() -> None:
            order, requests, load = known.popleft()
            for key, request in requests.items():
                if request.result is None:
                    request.result = threads.apply_async(request.fetcher.fetch, [gathering.pop(key).places])
            asked.append((order, [request.result for request in requests.values() if request.result], load))
            loads["known"] -= load
            loads["asked"] += load

        def take() -> Order:
            order, results, load = asked.popleft()
            loads["asked"] -= load
            for result in results:
                result.wait()
            return order

        with ThreadPool(THREADS) as threads:  # its threads do not hold up the program's exit
            for order in orders:
                known.append((order, *self._gather(order.records, gathering)))
                loads["known"] += known[-1][2]
                while known and loads["known"] > _KNOWN_SHARE:
                    ask()
                while len(asked) > 1 and loads["asked"] > _ASKED_SHARE:
                    yield take()
            while known or asked:
                while known and (len(asked) < 2 or loads["asked"] <= _ASKED_SHARE):
                    ask()
                yield take()

    def _gather(
        self, records: Sequence[int], gathering: dict[tuple[int, int], _Request]
    ) -> tuple[dict[tuple[int, int], _Request], float]:
        """The requests that now hold these records, and their share of all that may be ahead."""
        requests, size = {}, 0.0
        sources, places = self._mixture.places(np.array(records, np.int64))
        for source, place in zip(sources.tolist(), places.tolist(), strict=True):
            if fetcher := self._mixture.fetchers[source]:
                key = source, place // self._run
                requests[key] = gathering[key] = gathering.get(key) or _Request(fetcher)
                requests[key].places.append(place)
                size += fetcher.record_bytes
        return requests, max(size / self._most_bytes, len(records) / (_WINDOWS_AHEAD * WINDOW_RUNS * self._run))
