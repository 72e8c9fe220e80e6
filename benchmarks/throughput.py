"""Samples per second and peak memory, beside the HF processor, TRL's collator and qwen-vl-utils.

    VLM_DATA_ASSETS=... python benchmarks/throughput.py [WORKLOAD ...]

Each measurement is one whole pass in a new process, from the start of the workers to the last batch.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from pipelines import PEERS, PIPELINES, VIDEO_PEERS, contenders
from workloads import WORKLOADS, assets, write_records

from vlm_data.report.measure import PeakMemory, time_pass


def time_one_pass(name: str, pipeline: str, data: Path, workers: int, device: str) -> float:
    workload = replace(WORKLOADS[name], device=device)
    batches = PIPELINES[pipeline](workload, assets() / "checkpoints" / workload.checkpoint, data, workers)
    return len(batches.dataset) / time_pass(batches, device).seconds


def check_same_output(name: str, data: Path) -> None:
    """A ratio means nothing unless the work is the same."""
    import torch

    workload = WORKLOADS[name]
    arguments = (workload, assets() / "checkpoints" / workload.checkpoint, data, 0)
    ours = next(iter(PIPELINES["loader"](*arguments)))
    # Under Qwen3's template our earlier answers keep their empty think block, so we make more tokens than HF.
    keys = {"pixel_values", "image_grid_thw", "video_grid_thw"} | ({"input_ids"} if name != "text-qwen3" else set())
    for peer in VIDEO_PEERS if workload.footage else ["hf"]:
        theirs = next(iter(PIPELINES[peer](*arguments)))
        for key in keys & theirs.keys():
            torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=1e-5)
        if workload.footage:  # qwen-vl-utils resizes in floats, which moves values by a level or so
            difference = (ours["pixel_values_videos"] - theirs["pixel_values_videos"]).abs().mean()
            assert difference < 0.005, f"{peer} differs by {difference} on average."


def measure_speed(name: str, pipeline: str, data: Path, workers: int, device: str) -> float:
    return float(subprocess.check_output(_command("time", name, pipeline, str(data), workers, device)).split()[-1])


def measure_memory(name: str, pipeline: str, data: Path, workers: int, device: str) -> float:
    """Peak MB in a pass of its own, since sampling slows it: the process tree's PSS, with all shared memory."""
    with PeakMemory(with_own=False) as peak:
        measure_speed(name, pipeline, data, workers, device)
    return peak.total / 1e6


def compare(name: str, options: argparse.Namespace, folder: Path) -> None:
    workload, data, trial = WORKLOADS[name], folder / f"{name}.jsonl", folder / "trial.jsonl"
    write_records(replace(workload, records=workload.records * options.scale), data)
    write_records(replace(workload, records=workload.records * options.scale // 4), trial)
    subprocess.run(_command("check", name, str(data)), check=True)
    pipelines = [pipeline for pipeline in contenders(workload) if pipeline in options.pipelines]
    time_pass = partial(measure_speed, name, device=options.device)
    best = {p: max(options.workers, key=partial(time_pass, p, trial)) for p in pipelines}
    # Fresh passes, taken in turns, so that neither a lucky trial nor a slow minute favours anyone.
    rounds = [{p: time_pass(p, data, best[p]) for p in pipelines} for _ in range(options.repeats)]
    speeds = {p: statistics.median(speed[p] for speed in rounds) for p in pipelines}
    peer = max((speeds[p] for p in PEERS if p in speeds), default=float("nan"))
    for p in pipelines:
        memory = measure_memory(name, p, trial, best[p], options.device)
        print(f"| {name} | {p} | {best[p]} | {speeds[p]:,.1f} | {speeds[p] / peer:.2f}x | {memory:,.0f} |", flush=True)


def _command(*task: object) -> list[str]:
    return [sys.executable, __file__, "--task", json.dumps(task)]


def main() -> None:
    cores = psutil.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--workers", nargs="+", type=int, default=sorted({0, cores // 2, cores, cores + 1}))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="where every batch has to arrive (not yet run on a GPU)")
    parser.add_argument("--scale", type=int, default=1, help="so many times the records, for a large machine")
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    match arguments.task:
        case ["time", name, pipeline, data, workers, device]:
            print(time_one_pass(name, pipeline, Path(data), workers, device))
        case ["check", name, data]:
            check_same_output(name, Path(data))
        case _:
            print("| Workload | Pipeline | Workers | Samples/s | To the best peer | Peak MB |\n" + "|---" * 6 + "|")
            with tempfile.TemporaryDirectory() as folder:
                for name in arguments.workloads:
                    compare(name, arguments, Path(folder))


if __name__ == "__main__":
    main()
