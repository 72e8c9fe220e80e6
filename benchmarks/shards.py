"""Samples per second from shards, on disk and behind a slow server, beside webdataset and Megatron-Energon.

    VLM_DATA_ASSETS=... python benchmarks/shards.py [WORKLOAD ...]

Each measurement is one shuffled pass in a new process with an empty cache, from opening the data to the last batch.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import requests
from shard_pipelines import energon_hf, ours, stream, webdataset_hf
from workloads import WORKLOADS, assets, write_records

from vlm_data.report.measure import time_pass

SHARDS = 12  # so that 1, 2, 3, 4 or 6 workers of a peer get equal shares
RANKS = 4  # in the count of bytes

# Each one's data, and what reads it.
PIPELINES = {
    "webdataset": ("shards", webdataset_hf),
    "energon": ("energon", energon_hf),
    "loose": ("loose", ours),
    "shards": ("shards", ours),
    "stream": ("shards", stream),
    "remote": ("remote", ours),
    "remote-full-shuffle": ("remote", partial(ours, locality=1)),
    "loose-packed": ("loose", partial(ours, max_tokens=8192)),
    "shards-packed": ("shards", partial(ours, max_tokens=8192)),
    "remote-packed": ("remote", partial(ours, max_tokens=8192)),
}
PEERS = ("webdataset", "energon")


def time_one_pass(name: str, pipeline: str, data: str, workers: int, options: dict[str, int]) -> dict[str, float]:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as cache:
        checkpoint = assets() / "checkpoints" / workload.checkpoint
        opened = PIPELINES[pipeline][1](workload, checkpoint, data, workers, cache, **options)
        timed = time_pass(batch for open_data in [opened] for batch in open_data())  # so that opening is timed too
        return {"speed": timed.samples / timed.seconds, "samples": timed.samples, "tokens": timed.tokens}


def measure(name: str, pipeline: str, data: str, workers: int, **options: int) -> dict[str, float]:
    task = json.dumps([name, pipeline, data, workers, options])
    return json.loads(subprocess.check_output([sys.executable, __file__, "--task", task]).splitlines()[-1])


def prepare(name: str, options: argparse.Namespace, folder: Path) -> dict[str, str]:
    import vlm_data as vd

    workload = replace(WORKLOADS[name], records=WORKLOADS[name].records * options.scale)
    write_records(workload, folder / "loose.jsonl")
    start = time.perf_counter()
    written = vd.write_shards(folder / "loose.jsonl", folder / "shards", records_per_shard=workload.records // SHARDS)
    seconds, facts = time.perf_counter() - start, sum(file.stat().st_size for file in folder.glob("shards/*.facts"))
    print(
        f"{name}: {written.records:,} records and {written.size / 1e6:,.0f} MB written in {seconds:.1f} s. "
        f"Facts add {facts / written.size:.1%}."
    )
    if "energon" in options.pipelines:
        shutil.copytree(folder / "shards", folder / "energon", ignore=shutil.ignore_patterns("*.json", "*.facts"))
        settings = ["--non-interactive", "--split-ratio", "1,0,0", "--sample-type", "CrudeWebdataset"]
        command = [Path(sys.executable).with_name("energon"), "prepare", folder / "energon", *settings]
        subprocess.run(command, check=True, capture_output=True)
    return {"loose": str(folder / "loose.jsonl"), "shards": str(folder / "shards"), "energon": str(folder / "energon")}


def compare(name: str, options: argparse.Namespace, folder: Path, url: str) -> None:
    places = prepare(name, options, folder) | {"remote": f"{url}/shards"}
    size = sum(tar.stat().st_size for tar in folder.glob("shards/*.tar"))

    def one_pass(pipeline: str, workers: int, **ranks: int) -> dict[str, float]:
        result = measure(name, pipeline, places[PIPELINES[pipeline][0]], workers, **ranks)
        return result | requests.get(f"{url}/counts", timeout=10).json()

    best = dict.fromkeys(options.pipelines, options.workers[0])
    if len(options.workers) > 1:
        best = {p: max(options.workers, key=lambda workers: one_pass(p, workers)["speed"]) for p in best}
    rounds = [{p: one_pass(p, best[p]) for p in best} for _ in range(options.repeats)]
    work = {(result["samples"], result["tokens"]) for result in rounds[0].values()}
    assert len(work) == 1, f"The work differs: {rounds[0]}"
    speeds = {p: statistics.median(results[p]["speed"] for results in rounds) for p in best}
    peer = max((speeds[p] for p in PEERS if p in speeds), default=float("nan"))
    print("| Pipeline | Workers | Samples/s | To the best peer | Requests | Bytes, to a node's share |")
    for p in best:
        remote = "|"
        if p.startswith("remote"):
            most = max(one_pass(p, best[p], rank=rank, world_size=RANKS)["bytes"] for rank in range(RANKS))
            remote = f"{rounds[0][p]['requests']:,} | {most * RANKS / size:.2f}x"
        print(f"| {p} | {best[p]} | {speeds[p]:,.1f} | {speeds[p] / peer:.2f}x | {remote} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["photos"], help="those of throughput.py without video")
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2, 3])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="so many times the records")
    parser.add_argument("--latency", type=float, default=0.05, help="seconds for each request")
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        print(json.dumps(time_one_pass(*options.task)))
        return
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, Path(__file__).with_name("slow_server.py"), folder, str(options.latency)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
                try:
                    compare(name, options, Path(folder), server.stdout.readline().strip())
                finally:
                    server.kill()


if __name__ == "__main__":
    main()
