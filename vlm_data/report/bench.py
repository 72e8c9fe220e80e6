"""A dataset's loading speed on this machine."""

import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vlm_data.datasets import ConversationDataset
from vlm_data.device import require_float
from vlm_data.errors import DataError
from vlm_data.loader import Loader
from vlm_data.mixture import Mixture, Source
from vlm_data.planner import Batching, room_before_indexing
from vlm_data.pool import tracked
from vlm_data.ranks import cores_per_rank
from vlm_data.report.comparison import Comparison, compare_with
from vlm_data.report.drawing import by_samples, random_records, thinned
from vlm_data.report.peer import Peer
from vlm_data.report.runs import Advice, Run, advise, run
from vlm_data.report.stages import time_stages

_USUAL_BATCH, _MOST_DEFAULT_WORKERS, _STAGED, _SLOWEST = 8, 16, 50_000, 5


@dataclass(frozen=True)
class SlowRecord:
    origin: str
    seconds: float
    stage: str  # the one that took longest


@dataclass(frozen=True)
class BenchReport:
    """Stages are in seconds a sample on one core. They, `slowest` and `skipped` are from `timed` of the `records`."""

    records: int
    batch_size: int | None
    max_tokens: int | None
    device: str
    runs: list[Run]
    repeats: bool  # whether the data is so small that a run came to records twice
    padding: float  # the share of a batch's places, or of a row's `max_tokens`, that holds no token
    stages: dict[str, float]
    own_seconds: float  # of the training process, for each batch
    timed: int
    skipped: int
    slowest: list[SlowRecord]
    comparison: Comparison | None
    advice: Advice | None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def bench(
    dataset: Source | Mixture,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    workers: Sequence[int] | None = None,
    seconds: float = 3.0,
    step_time: float | None = None,
    compare: bool = False,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> BenchReport:
    """Time a `Loader` on random records. Bad ones are skipped and counted.

    Args:
        batch_size, max_tokens: as in `Loader`. Default: padded batches of 8.
        workers: the counts to try. Default: 0, and the powers of two up to this process's cores or 16.
        seconds: how long each count is timed.
        step_time: the seconds that the model takes for one batch, to learn whether it would wait.
        compare: time the Hugging Face processor too.
        device: where batches arrive. Default: a GPU if there is one, which has not been run.
    """
    mixture, most = Mixture.of(dataset), min(cores_per_rank(), _MOST_DEFAULT_WORKERS)
    counts = sorted({0, most, *(2**power for power in range(most.bit_length()))} if workers is None else set(workers))
    batch_size = _USUAL_BATCH if batch_size is None and max_tokens is None else batch_size
    batching = Batching(batch_size, max_tokens, None, False, True, seed, False)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    require_float(dtype)
    if not counts or counts[0] < 0 or not 0 < seconds < math.inf or not (step_time is None or 0 < step_time < math.inf):
        raise ValueError("workers must be counts from 0 on, and seconds and step_time above 0.")
    if device.type != "cpu" and not (device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()):
        raise ValueError(f"There is no device {device} to time. Give cpu, or one of this machine's CUDA devices.")
    room_before_indexing(mixture, batching)
    if compare and mixture.windows:
        raise ValueError("The Hugging Face processor does not cut text into windows, so there is nothing to compare.")
    peer = Peer(mixture.batcher) if compare else None  # type: ignore[arg-type]

    with _quiet(), tempfile.TemporaryDirectory() as scratch:
        mixture = by_samples(mixture)
        own = _skipping(Mixture(mixture.datasets, mixture.weights), scratch)
        records = random_records(own, _STAGED, seed)
        (stages,) = tracked(
            map(partial(time_stages, own, records, batching, device, dtype), [seconds]), "Timing stages", 1, shown=True
        )
        if len(stages.skipped) > len(stages.records) or not stages.samples:
            raise DataError(
                "most records that were tried are bad, so timing would mislead. `vlm-data check` lists them."
            )
        worker_seconds = sum(stages.seconds.values()) - stages.own_seconds
        options: dict[str, Any] = {"device": device, "dtype": dtype, "seed": seed, "world_size": 1}
        runs, fills = [], []
        for number, count in enumerate(tracked(counts, "Timing worker counts", len(counts), shown=True), 1):
            # Other records for each run, since the system caches what has been read.
            size = max(count, 1) * stages.samples * (1.5 * seconds / worker_seconds + 6 / stages.batches)
            some = _skipping(thinned(mixture, math.ceil(size), seed + number), scratch)
            loader = Loader(some, batch_size=batch_size, max_tokens=max_tokens, num_workers=count, **options)
            len(loader)  # indexing is no part of the run
            runs.append(run(loader, count, str(device), seconds))
            fills.append(loader.stats)
            del loader
        comparison = None if peer is None else compare_with(peer, own, records, batching, runs, options, seconds)

    slowest = sorted(stages.records.items(), key=lambda record: -sum(record[1].values()))[:_SLOWEST]
    own_seconds, places = stages.own_seconds / stages.batches, sum(one["tokens"] / (one["fill"] or 1) for one in fills)
    return BenchReport(
        records=sum(mixture.sizes),
        batch_size=batch_size,
        max_tokens=max_tokens,
        device=str(device),
        runs=runs,
        repeats=max(one["samples"] for one in fills) > sum(mixture.sizes),
        padding=1 - sum(one["tokens"] for one in fills) / (places or 1),
        stages={stage: spent / stages.samples for stage, spent in stages.seconds.items()},
        own_seconds=own_seconds,
        timed=len(stages.records.keys() | stages.skipped),
        skipped=len(stages.skipped),
        slowest=[
            SlowRecord(str(origin), sum(times.values()), max(times, key=times.__getitem__)) for origin, times in slowest
        ],
        comparison=comparison,
        advice=None if step_time is None else advise(runs, step_time, own_seconds, worker_seconds / stages.batches),
    )


def _skipping(mixture: Mixture, scratch: str) -> Mixture:
    """A mixture's sources are its own copies. Tables of random subsets are of no later use."""
    for source in mixture.sources.values():
        if isinstance(source, ConversationDataset):
            source.error_budget, source.cache_dir = 1.0, Path(scratch)
    return mixture


@contextmanager
def _quiet() -> Iterator[None]:
    """Skipped and fitted records would be logged in every run."""
    logger = logging.getLogger("vlm_data")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
