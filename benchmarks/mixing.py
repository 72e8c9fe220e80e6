"""How well the shuffle for remote shards mixes, beside a full shuffle and webdataset's, and what else it costs.

    VLM_DATA_ASSETS=... python benchmarks/mixing.py

The data is as badly ordered as data gets: stored in blocks of one kind. Ranks are simulated.
"""

import random
import time

import numpy as np
from scheduling import MEASURED, ROOM, measure_costs
from shard_pipelines import SHUFFLE_BUFFER
from webdataset import shuffle
from workloads import BATCH_SIZE

from vlm_data.schedule import Schedule
from vlm_data.schedule.arrays import Batches
from vlm_data.schedule.locality import Locality

RECORDS, RANKS, WORKERS = 960_000, 8, 4
SHARD, BLOCK = 1500, 15_000  # records


def webdataset_order() -> Batches:
    """Shuffled shards, dealt to the ranks' workers, each with webdataset's own buffer."""
    shards = np.random.default_rng(0).permutation(RECORDS // SHARD).reshape(-1, WORKERS * RANKS).T
    streams = [
        list(
            shuffle(SHUFFLE_BUFFER, rng=random.Random(worker))(iter((own[:, None] * SHARD + np.arange(SHARD)).ravel()))
        )
        for worker, own in enumerate(shards)
    ]
    order = np.array(streams).reshape(len(streams), -1, BATCH_SIZE).swapaxes(0, 1).ravel()
    return Batches(order, np.arange(0, RECORDS + 1, BATCH_SIZE))


def report(name: str, batches: Batches, costs: np.ndarray, kinds: np.ndarray, seconds: float | None) -> None:
    batch_of = np.empty(RECORDS, np.int64)
    batch_of[batches.samples] = np.arange(batches.total).repeat(batches.sizes)
    pairs = (batches.sizes * (batches.sizes - 1)).sum()
    _, together = np.unique(batch_of * RECORDS + np.arange(RECORDS) // SHARD, return_counts=True)
    figures = [f"{(together * (together - 1)).sum() / pairs:.2%}"]
    for steps in (1, 100):
        stretch = batch_of // RANKS // steps
        tokens = np.stack([np.bincount(stretch, costs["tokens"] * (kinds == kind)) for kind in np.unique(kinds)])[
            :, :-1
        ]
        figures.append(f"{100 * (tokens / tokens.sum(0)).std(1).max():.1f}")

    tokens, useful = batches.reduce(costs["tokens"]), batches.reduce(costs["work"])
    padding = 0 if "max_tokens" in name else batches.reduce(costs["tokens"], np.maximum) * batches.sizes - tokens
    spent = (useful + padding).reshape(-1, RANKS)
    fill = tokens.sum() / (ROOM.tokens * batches.total if "max_tokens" in name else (tokens + padding).sum())
    figures += [f"{fill:.1%}", f"{spent.mean(1).sum() / spent.max(1).sum():.1%}", f"{seconds:.1f}" if seconds else ""]
    print(f"| {name} |", " | ".join(figures), "|", flush=True)


def main() -> None:
    measured, measured_kinds = measure_costs()
    chance = np.random.default_rng(0)
    picks = chance.integers(MEASURED, size=RECORDS)
    picks = chance.permutation(picks[np.argsort(measured_kinds[picks], kind="stable")].reshape(-1, BLOCK)).ravel()
    costs, kinds = measured[picks], measured_kinds[picks]
    print(
        "| Order | Pairs from one shard | Drift: 1 step | 100 steps | Fill | Balance | Planning, s |\n"
        + "|---" * 7
        + "|"
    )
    report("`webdataset`, batches of 8", webdataset_order(), costs, kinds, None)
    for name, batch in {"batch_size=8": BATCH_SIZE, "max_tokens=8192": ROOM}.items():
        for run in (1, 16, 128):
            near = Locality(run, np.arange(RECORDS) // run) if run > 1 else None
            schedule = Schedule(RECORDS, batch, RANKS, ceiling=costs, first_locality=near)
            schedule.plan(0, costs, near)
            start = time.perf_counter()
            batches = schedule.plan(1, costs, near)
            report(f"`{name}, locality={run}`", batches, costs, kinds, time.perf_counter() - start)


if __name__ == "__main__":
    main()
