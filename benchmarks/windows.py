"""Shuffled batches of windows, beside a nanoGPT-style `get_batch` and a `datasets` DataLoader.

    python benchmarks/windows.py

All read the same 100 million tokens from the page cache, and give int64 inputs and targets. Each pass has a new
order. A loader's time includes its shuffle.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import torch
from torch.utils.data import DataLoader

import vlm_data as vd

TOKENS = 100_000_000
SHAPES = [(6, 512), (12, 1024), (64, 256), (8, 8192), (64, 2048)]
REPEATS = 5


def memmap_batches(file: Path, rows: int, length: int) -> Iterator[tuple[torch.Tensor, ...]]:
    """nanoGPT's way: random starts, a slice and a cast for each, then a stack. It maps the file again for every
    batch, and this does so only once, which is faster."""
    tokens = np.memmap(file, np.uint16, "r")
    for _ in range(len(tokens) // (rows * length)):
        starts = torch.randint(len(tokens) - length, (rows,)).tolist()
        yield tuple(
            torch.stack([torch.from_numpy(tokens[at + shift : at + shift + length].astype(np.int64)) for at in starts])
            for shift in (0, 1)
        )


def arrow_batches(windows: datasets.Dataset, rows: int, workers: int) -> Iterator[tuple[torch.Tensor, ...]]:
    context = "fork" if workers else None
    for batch in DataLoader(windows, rows, shuffle=True, num_workers=workers, multiprocessing_context=context):
        yield batch["ids"][:, :-1], batch["ids"][:, 1:]


def contenders(file: Path, rows: int, length: int) -> dict[str, Callable[[], Iterable[object]]]:
    dataset = vd.TokenDataset.from_files(file, None, length, length, dtype="uint16")
    cut = pyarrow.FixedSizeListArray.from_arrays(dataset.windows.view.astype(np.int32).ravel(), length + 1)
    datasets.Dataset(pyarrow.table({"ids": cut})).save_to_disk(folder := file.with_name(f"arrow{length}"))
    arrow, loader = datasets.load_from_disk(folder).with_format("torch"), vd.Loader(dataset, batch_size=rows)
    return {
        "nanoGPT": lambda: memmap_batches(file, rows, length),
        "datasets": lambda: arrow_batches(arrow, rows, 0),
        "datasets, 2 workers": lambda: arrow_batches(arrow, rows, 2),
        "DataLoader": lambda: DataLoader(dataset, batch_size=rows, shuffle=True),
        "Loader": lambda: loader,
    }


def batches_a_second(make: Callable[[], Iterable[object]]) -> float:
    """Over a whole pass, or its first three seconds."""
    start, count = time.perf_counter(), 0
    for _ in make():
        count += 1
        if time.perf_counter() - start > 3:
            break
    return count / (time.perf_counter() - start)


def main() -> None:
    datasets.disable_progress_bars()
    print("| Batch | nanoGPT | datasets | Ours in a DataLoader | Loader |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        np.random.default_rng(0).integers(0, 50_257, TOKENS, np.uint16).tofile(file := Path(folder) / "train.bin")
        for rows, length in SHAPES:
            ways = contenders(file, rows, length)
            rounds = [{name: batches_a_second(make) for name, make in ways.items()} for _ in range(REPEATS)]
            nano, *arrow, stock, loader = (statistics.median(speeds[name] for speeds in rounds) for name in ways)
            ours = " | ".join(f"{speed:,.0f} ({speed / max(nano, *arrow):.2f}x)" for speed in (stock, loader))
            print(f"| {rows} x {length:,} | {nano:,.0f} | {max(arrow):,.0f} | {ours} |", flush=True)


if __name__ == "__main__":
    main()
