"""Row fill, rank balance and steadiness, beside best-fit-decreasing and padded batches; and the schedule's own cost.

    VLM_DATA_ASSETS=... python benchmarks/scheduling.py [quality] [scale]

The costs are measured on real files, and ranks are simulated: a step takes as long as its costliest batch.
"""

import argparse
import tempfile
import time
import tracemalloc
from bisect import bisect_left, insort
from pathlib import Path

import numpy as np
from workloads import BATCH_SIZE, MIX, QWEN_SETTINGS, assets, write_mix

import vlm_data as vd
from vlm_data.index import Index
from vlm_data.pool import Workers, default_workers
from vlm_data.report.figures import epoch_of, loads_of
from vlm_data.schedule import Schedule
from vlm_data.schedule.arrays import Batches
from vlm_data.schedule.packing import Room

ROOM = Room(8192, dummy=3)
MEASURED = 50_000  # larger datasets are drawn from these


def measure_costs() -> tuple[np.ndarray, np.ndarray]:
    processor = vd.Processor.from_pretrained(assets() / "checkpoints/qwen2.5-vl", **QWEN_SETTINGS)
    with tempfile.TemporaryDirectory() as folder:
        kinds = write_mix(data := Path(folder) / "mix.jsonl", MEASURED)
        options = {"max_length": ROOM.tokens - ROOM.dummy, "overflow": "truncate", "cache_dir": folder}
        dataset = vd.ConversationDataset(data, processor, **options)
        costs = Index(dataset, Workers(default_workers())).costs(dataset.limit).copy()
    return costs, np.array([list(MIX).index(kind) for kind in kinds])


def best_fit_decreasing(tokens: np.ndarray) -> Batches:
    """Over the whole dataset, which is its best setting, and then with the rows shuffled."""
    rows: list[list[int]] = []
    open_rows: list[tuple[int, int]] = []  # free tokens and row, in order
    for sample in np.argsort(-tokens, kind="stable").tolist():
        length = int(tokens[sample])
        if (place := bisect_left(open_rows, (length, 0))) < len(open_rows):
            free, row = open_rows.pop(place)
        else:
            free, row = ROOM.tokens, len(rows)
            rows.append([])
        rows[row].append(sample)
        insort(open_rows, (free - length, row))
    packed = Batches.of_sizes(np.concatenate(rows), np.array(list(map(len, rows))))
    return packed.reordered(np.random.default_rng(0).permutation(packed.total))


def report(name: str, batches: Batches, ranks: int, costs: np.ndarray, kinds: np.ndarray, *, padded: bool) -> None:
    def by_step(values: np.ndarray) -> np.ndarray:
        return np.pad(values, (0, -len(values) % ranks)).reshape(-1, ranks)

    tokens, places, spent = map(by_step, loads_of(batches, costs, padded=padded))
    useful = spent - places + tokens
    epoch = epoch_of(batches, costs, ranks, *((None, BATCH_SIZE) if padded else (ROOM.tokens, None)))
    # How far the share of a kind, or of image tokens, strays from its share of the epoch.
    parts = [costs["tokens"] * (kinds == kind) for kind in range(len(MIX))] + [costs["patches"] // 4]
    by_part = np.stack([by_step(batches.reduce(part)).sum(1) for part in parts])[:, :-1]
    drifts = []
    for length in (1, 10, len(tokens) // 10):
        stretches = by_part[:, : by_part.shape[1] // length * length].reshape(len(parts), -1, length).sum(2)
        *of_kinds, of_images = 100 * (stretches / stretches[:-1].sum(0)).std(1)
        drifts.append(f"{max(of_kinds):.1f} / {of_images:.1f}")
    figures = [epoch.fill, epoch.balance, useful.mean(1).sum() / spent.max(1).sum()]
    print(f"| {ranks} | {name} |", " | ".join([*(f"{figure:.2%}" for figure in figures), *drifts]), "|", flush=True)


def quality(measured: np.ndarray, measured_kinds: np.ndarray) -> None:
    print("| Ranks | Batches | Fill | Balance | Useful | Drift: 1 step | 10 steps | A tenth |\n" + "|---" * 8 + "|")
    for ranks, count in [(8, MEASURED), (256, 1_000_000)]:
        picks = np.arange(count) if count == MEASURED else np.random.default_rng(0).integers(MEASURED, size=count)
        costs, kinds = measured[picks], measured_kinds[picks]
        contenders = {
            "padded, random": Schedule(count, BATCH_SIZE).plan(0, None),
            "`batch_size=8`": Schedule(count, BATCH_SIZE, ranks).plan(0, costs),
            "`batch_size=8, group_by_length=True`": Schedule(count, BATCH_SIZE, ranks, group_by_length=True).plan(
                0, costs
            ),
            "best-fit-decreasing": best_fit_decreasing(costs["tokens"]),
            "`max_tokens=8192`": Schedule(count, ROOM, ranks, ceiling=costs).plan(1, costs),
        }
        for number, (name, batches) in enumerate(contenders.items()):
            report(name, batches, ranks, costs, kinds, padded=number < 3)


def scale(measured: np.ndarray) -> None:
    print("| Samples | Ranks | Steps | First epoch, s | Later epoch, s | Peak MB | Held MB |\n" + "|---" * 7 + "|")
    for count, ranks in [(1_000_000, 8), (10_000_000, 256), (100_000_000, 1024)]:
        costs = measured.take(np.random.default_rng(0).integers(MEASURED, size=count, dtype=np.int32))
        schedule, clock = Schedule(count, ROOM, ranks, ceiling=costs), [time.perf_counter()]
        for epoch in (0, 1):
            schedule.plan(epoch, costs)
            clock.append(time.perf_counter())
        tracemalloc.start()  # in a pass of its own, since tracing slows it
        schedule = Schedule(count, ROOM, ranks, ceiling=costs)
        plan = schedule.plan(1, costs)
        held, peak = (size / 1e6 for size in tracemalloc.get_traced_memory())
        tracemalloc.stop()
        first, later = np.diff(clock)
        steps = plan.total // ranks
        print(
            f"| {count:,} | {ranks:,} | {steps:,} | {first:.1f} | {later:.1f} | {peak:,.0f} | {held:,.0f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["quality", "scale"])
    parts = parser.parse_args().parts
    costs, kinds = measure_costs()
    if "quality" in parts:
        quality(costs, kinds)
    if "scale" in parts:
        scale(costs)


if __name__ == "__main__":
    main()
