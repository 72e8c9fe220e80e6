"""Timed runs at one worker count each, and what they mean for a GPU with a known step time."""

import gc
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

from vlm_data.buffers import release_freed_memory
from vlm_data.report.measure import PeakMemory, time_pass

_HEADROOM = 1.2  # batches vary, and training takes some of the cores
NOTICEABLE = 0.02  # a share of the time
_LONGEST_PAUSE = 2.0


@dataclass(frozen=True)
class Run:
    workers: int
    samples_per_second: float
    tokens_per_second: float
    batch_seconds: float
    start_seconds: float | None  # until each worker has delivered a batch
    peak_memory: int  # bytes, of all processes
    shared_memory: int  # of that


@dataclass(frozen=True)
class Advice:
    step_time: float
    workers: int  # the fewest of those tried that do as well as any
    waits: bool  # with those
    wait_share: float
    least_wait_share: float  # with any number of them, from the training process's own time
    workers_needed: int | None  # an estimate, where none of the counts that were tried keeps up


def run(loader: Iterable[Any], workers: int, device: str, seconds: float, pass_length: int | None = None) -> Run:
    """The speed once the workers are under way, or with `pass_length`, that of whole passes from their start.

    Memory is taken after that, with queues as full as in training.
    """
    gc.collect()  # the last run's workers end with their loader
    release_freed_memory()
    memory, in_round = PeakMemory(), max(workers, 1)
    batches = chain.from_iterable(repeat(loader))
    start = None if pass_length else time_pass(batches, device, 0, in_round).seconds
    timed = time_pass(batches, device, seconds, pass_length or in_round)
    batch_seconds = timed.seconds / timed.batches
    with memory:
        time.sleep(min(2 * workers * batch_seconds, _LONGEST_PAUSE))
        for _ in islice(batches, in_round):
            pass
    speeds = timed.samples / timed.seconds, timed.tokens / timed.seconds
    return Run(workers, *speeds, batch_seconds, start, memory.total, memory.shared)


def fastest(runs: Sequence[Run]) -> Run:
    return max(runs, key=lambda one: one.samples_per_second)


def advise(runs: Sequence[Run], step_time: float, own_seconds: float, worker_seconds: float) -> Advice:
    """A batch takes `worker_seconds` in a worker, beside the step, and `own_seconds` in the training process."""

    def wait_share(one: Run, headroom: float = 1) -> float:
        loading = one.batch_seconds * headroom
        return 1 - step_time / (max(step_time + own_seconds, loading) if one.workers else step_time + loading)

    least = min(wait_share(one, _HEADROOM) for one in runs)
    best = min(
        (one for one in runs if wait_share(one, _HEADROOM) <= least + NOTICEABLE / 2), key=lambda one: one.workers
    )
    cycle = step_time + own_seconds
    waits, is_behind = wait_share(best) > NOTICEABLE, not best.workers or best.batch_seconds > cycle
    needed = max(math.ceil(_HEADROOM * worker_seconds / cycle), best.workers + 1) if waits and is_behind else None
    return Advice(step_time, best.workers, waits, wait_share(best), own_seconds / cycle, needed)
