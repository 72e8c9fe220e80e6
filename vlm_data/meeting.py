"""The ranks' one exchange, at the start. It goes through the process group's store, so no collective can time out."""

import json
import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any

import torch.distributed as distributed

from vlm_data.fingerprint import digest_of
from vlm_data.ranks import Ranks

logger = logging.getLogger("vlm_data")

_BEAT_SECONDS = 1.0
_HINT_SECONDS = 30.0
_LEAST_PATIENCE_SECONDS = 600.0
_HINT = "Every rank must make the same Loaders in the same order. A Loader for one rank alone takes world_size=1."
_meetings: Counter[tuple[int, ...]] = Counter()


class Meeting:
    """No rank leaves the `with` block before all have come to its end, and an error in one stops them all.

    Ranks wait for as long as any other shows signs of work, such as while it builds a table for hours.
    """

    def __init__(self, ranks: Ranks) -> None:
        _meetings[ranks.members] += 1
        world: Any = distributed.group.WORLD
        self._ranks, self._store = ranks, world.get_group_store()
        self._door = f"vlm_data/{digest_of([ranks.members, _meetings[ranks.members]])}"
        self._name = f"vlm_data/{uuid.uuid4().hex}"  # rank 0's becomes everyone's
        self._working = threading.Event()
        self._over = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Meeting:
        """The store may outlive a restart, so the ranks first agree on a name that no earlier run has used."""
        if self._ranks.rank == 0:
            self._wait_until(partial(self._let_in, set()))
        else:
            self._store.append(self._door, f"{self._name} ")
            self._wait_until(lambda: self._store.check([self._name]))
            self._name = self._store.get(self._name).decode()
            self._count("present", 1)
        self._working.set()
        self._heart.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        self._over.set()
        self._heart.join()
        if error is not None:
            self._store.compare_set(
                self._key("fault"), "", f"Rank {self._ranks.rank} could not start its Loader: {error}"
            )
            return
        self._count("done", 1)
        self._wait_until(lambda: self._count("done", 0) >= self._ranks.world_size)

    def first_ranks[Value](self, topic: str, own: Value) -> Value:
        """Rank 0's `own`, as JSON carries it."""
        if self._ranks.rank == 0:
            self._store.set(self._key(topic), json.dumps(own))
        self._working.clear()
        self._wait_until(lambda: self._store.check([self._key(topic)]))
        self._working.set()
        value: Value = json.loads(self._store.get(self._key(topic)))
        return value

    def _let_in(self, answered: set[str]) -> bool:
        knocks = set(self._store.get(self._door).decode().split()) if self._store.check([self._door]) else set()
        for name in knocks - answered:
            self._store.set(name, self._name)
        answered |= knocks
        return self._count("present", 0) >= self._ranks.world_size - 1

    def _key(self, topic: str) -> str:
        return f"{self._name}/{topic}"

    def _count(self, topic: str, more: int) -> int:
        return int(self._store.add(self._key(topic), more))

    def _beat(self) -> None:
        while not self._over.wait(_BEAT_SECONDS):
            if self._working.is_set():
                self._count("beats", 1)

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        beats, heard, pause, hinted = 0, time.monotonic(), 0.005, False
        while not is_ready():
            if self._store.check([self._key("fault")]):
                raise RuntimeError(self._store.get(self._key("fault")).decode())
            if beats != (beats := self._count("beats", 0)):
                heard = time.monotonic()
            silence = time.monotonic() - heard
            if silence > max(self._store.timeout.total_seconds(), _LEAST_PATIENCE_SECONDS):
                raise RuntimeError(f"No other rank has been at work on this Loader for {silence:.0f} s. {_HINT}")
            if silence > _HINT_SECONDS and not hinted:
                logger.warning("Waiting for the other ranks to make this Loader. %s", _HINT)
                hinted = True
            time.sleep(pause := min(1.5 * pause, _BEAT_SECONDS / 4))
