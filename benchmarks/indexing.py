"""Building a cost table, beside getting lengths from the HF processor; and starting from one.

    VLM_DATA_ASSETS=... python benchmarks/indexing.py [speed] [start] [memory]

Each measurement runs in a new process. Imports and loading the processor come before the clock starts.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
from pipelines import hf_inputs
from stock import hf_processor, read_records, stock_loader
from workloads import QWEN_SETTINGS, WORKLOADS, assets, write_mix

import vlm_data as vd
from vlm_data.index import Index
from vlm_data.pool import Workers

CHECKPOINT = "checkpoints/qwen2.5-vl"
RECORDS = 30_000
HF_RECORDS = {"mix": 600, "photo": 1500, "document": 400, "text": 15_000}  # the first ones, for about ten seconds


def time_hf(data: str, workers: int, count: int) -> dict[str, Any]:
    processor = hf_processor(WORKLOADS["photos"], assets() / CHECKPOINT)
    records = read_records(Path(data))[:count]
    start = time.perf_counter()
    batches = stock_loader(
        WORKLOADS["photos"], records, lambda some: list(map(len, hf_inputs(processor, some)["input_ids"])), workers
    )
    lengths = [length for batch in batches for length in batch]
    return {"speed": count / (time.perf_counter() - start), "lengths": lengths}


def time_index(data: str, workers: int, count: int) -> dict[str, Any]:
    processor = vd.Processor.from_pretrained(assets() / CHECKPOINT, **QWEN_SETTINGS)
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        costs = Index(vd.ConversationDataset(data, processor, cache_dir=cache), Workers(workers)).costs()
        return {"speed": len(costs) / (time.perf_counter() - start), "lengths": costs["tokens"][:count].tolist()}


def time_start(data: str) -> dict[str, Any]:
    processor = vd.Processor.from_pretrained(assets() / CHECKPOINT, **QWEN_SETTINGS)
    start = time.perf_counter()
    next(iter(_loader(processor, data, world_size=8)))
    return {"seconds": time.perf_counter() - start, "private": _private_mb(psutil.Process())}


def watch_workers(data: str) -> dict[str, Any]:
    loader = _loader(vd.Processor.from_pretrained(assets() / CHECKPOINT, **QWEN_SETTINGS), data, world_size=1)
    tenth = len(loader) // 10
    sizes = [max(map(_private_mb, psutil.Process().children())) for _ in islice(loader, tenth - 1, None, tenth)]
    return {"sizes": sizes}


def speed(folder: Path, worker_counts: list[int]) -> None:
    print("| Records | HF, samples/s | Workers | Index, samples/s | Workers | Ratio |\n" + "|---" * 6 + "|")
    for name, count in HF_RECORDS.items():
        write_mix(data := folder / f"{name}.jsonl", RECORDS, None if name == "mix" else {name: 1})
        runs = [{w: _run(task, str(data), w, count) for w in worker_counts} for task in ("time_hf", "time_index")]
        assert runs[0][worker_counts[0]]["lengths"] == runs[1][worker_counts[0]]["lengths"]
        theirs, ours = (max((run["speed"], workers) for workers, run in side.items()) for side in runs)
        figures = f"{theirs[0]:,.0f} | {theirs[1]} | {ours[0]:,.0f} | {ours[1]} | {ours[0] / theirs[0]:.1f}x"
        print(f"| {name} | {figures} |", flush=True)


def start(folder: Path) -> None:
    print("| Records | File, MB | First batch, s | Private MB |\n" + "|---" * 4 + "|")
    for count in (100_000, 1_000_000):
        write_mix(data := folder / f"{count}.jsonl", count)
        _, *runs = (_run("time_start", str(data)) for _ in range(4))  # the first builds the table
        seconds, private = (statistics.median(run[key] for run in runs) for key in ("seconds", "private"))
        print(f"| {count:,} | {data.stat().st_size / 1e6:,.0f} | {seconds:.2f} | {private:,.0f} |", flush=True)


def memory(folder: Path) -> None:
    write_mix(data := folder / "epoch.jsonl", 1_000_000, {"text": 0.98, "photo": 0.02})
    sizes = _run("watch_workers", str(data))["sizes"]
    print("The larger worker's private MB after each tenth of an epoch:", ", ".join(f"{size:.0f}" for size in sizes))


def _loader(processor: vd.Processor, data: str, world_size: int) -> vd.Loader:
    dataset = vd.ConversationDataset(data, processor, overflow="truncate", cache_dir=Path(data).with_name("cache"))
    return vd.Loader(dataset, max_tokens=8192, num_workers=2, rank=0, world_size=world_size)


def _private_mb(process: psutil.Process) -> float:
    """Heap and stacks, with pages that a fork shares counted in each process."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Anonymous:")) * 1024 / 1e6


def _run(*task: object) -> dict[str, Any]:
    return json.loads(subprocess.check_output([sys.executable, __file__, "--task", json.dumps(task)]).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["speed", "start", "memory"])
    parser.add_argument("--workers", nargs="+", type=int, default=[0, psutil.cpu_count(), psutil.cpu_count() + 1])
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        tasks = {task.__name__: task for task in (time_hf, time_index, time_start, watch_workers)}
        print(json.dumps(tasks[arguments.task[0]](*arguments.task[1:])))
        return
    with tempfile.TemporaryDirectory() as folder:
        if "speed" in arguments.parts:
            speed(Path(folder), arguments.workers)
        if "start" in arguments.parts:
            start(Path(folder))
        if "memory" in arguments.parts:
            memory(Path(folder))


if __name__ == "__main__":
    main()
