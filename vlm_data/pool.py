"""A function mapped over jobs in worker processes. Torch's DataLoader does the work, and notices a killed worker."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from rich.console import Console
from rich.progress import track
from torch.utils.data import DataLoader, Dataset

from vlm_data.ranks import cores_per_rank
from vlm_data.schedule.arrays import Integers

_MOST_DEFAULT_WORKERS = 8
FEW_PARTS = 4  # not worth starting workers for

# A forked process that let go of its copy of a DataLoader would stop its parent's workers.
_pools: WeakSet[DataLoader[Any]] = WeakSet()
_inherited: list[DataLoader[Any]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_pools))


class Workers(NamedTuple):
    number: int
    context: BaseContext | str | None = None

    @classmethod
    def or_all_cores(cls, number: int | None) -> Workers:
        """For a job that has this process's share of the cores to itself."""
        return cls(cores_per_rank() if number is None else number)

    def at_most(self, number: int) -> Workers:
        return self._replace(number=min(self.number, number))

    def for_parts(self, count: int) -> Workers:
        return self.at_most(count if count > FEW_PARTS else 0)


@dataclass(frozen=True, eq=False)
class Parts:
    """Records' numbers, cut into jobs for workers."""

    indices: Integers | range
    least: int = 64

    def __len__(self) -> int:
        return -(-len(self.indices) // self._size)

    def __getitem__(self, number: int) -> Integers | range:
        return self.indices[number * self._size : (number + 1) * self._size]

    @property
    def _size(self) -> int:
        return min(max(len(self.indices) // 256, self.least), 128 * self.least)


def default_workers() -> int:
    return min(cores_per_rank(), _MOST_DEFAULT_WORKERS)


def _default_context() -> str | None:
    """Python's own on Linux is forkserver, whose workers import torch anew and run an unguarded script again."""
    return "fork" if sys.platform == "linux" and multiprocessing.get_start_method(True) != "spawn" else None


def mapped[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: Workers, **options: Any
) -> Iterable[Result]:
    """Results come in order. Each pass over them is a new pass over `jobs`."""
    if not workers.number and not options.get("pin_memory"):
        return _InThisProcess(function, jobs)  # a DataLoader would take as long as a batch of windows does
    pool = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=jobs,
        collate_fn=_unchanged,
        num_workers=workers.number,
        multiprocessing_context=(workers.context or _default_context()) if workers.number else None,
        generator=torch.Generator(),  # or each pass would draw from the training's own random stream
        **options,
    )
    _pools.add(pool)
    return pool


def tracked[Result](results: Iterable[Result], label: str, total: int, *, shown: bool) -> Iterable[Result]:
    """With a progress bar, from one process of each node."""
    return track(
        results,
        label,
        total=total,
        auto_refresh=False,  # no thread of its own while workers fork
        console=Console(stderr=True),
        disable=not shown or os.environ.get("LOCAL_RANK", "0") != "0",
    )


def one_ahead[Result](started: Iterable[Result]) -> Iterator[Result]:
    """Each item comes only once the next has been drawn, so that the work which drawing starts runs meanwhile."""
    held: list[Result] = []
    for item in started:
        yield from held
        held = [item]
    yield from held


@dataclass
class _InThisProcess[Job, Result]:
    function: Callable[[Job], Result]
    jobs: Iterable[Job]

    def __iter__(self) -> Iterator[Result]:
        return map(self.function, self.jobs)


class _Calls[Job, Result](Dataset[Result]):
    def __init__(self, function: Callable[[Job], Result]) -> None:
        self._function = function

    def __getitem__(self, job: Job) -> Result:
        return self._function(job)


def _unchanged(result: Any) -> Any:
    return result
