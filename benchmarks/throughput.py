"""Samples per second, beside the HF processor, TRL's collator, ms-swift and qwen-vl-utils.

    VLM_DATA_ASSETS=... python benchmarks/throughput.py [WORKLOAD ...] [--swift .venv/swift/bin/python]

Each measurement is one pass in a new process, from the start of the workers.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import psutil
from passes import call, call_cold, check_same_output, pixel_shapes, timed
from pipelines import PEERS, PIPELINES, contenders
from workloads import WORKLOADS, write_records

from vlm_data.report.measure import PeakMemory

COLUMNS = ["Workload", "Pipeline", "Workers", "Samples/s", "To the best peer", "Own ms a batch"]


def compare(name: str, options: argparse.Namespace, folder: Path) -> None:
    workload, data = WORKLOADS[name], str(folder / f"{name}.jsonl")
    write_records(replace(workload, records=workload.records * options.scale), Path(data))
    pythons = defaultdict(lambda: sys.executable, swift=options.swift)
    pipelines = [p for p in contenders(workload) if p in options.pipelines and pythons[p]]
    call(sys.executable, check_same_output, name, data)
    if "swift" in pipelines and workload.images:  # it resizes with Pillow, so its values differ a little
        ours, theirs = (call(pythons[p], pixel_shapes, name, p, data) for p in ("loader", "swift"))
        if ours != theirs:
            print(f"{name}: ms-swift is left out, as it makes {theirs} pixels and not {ours}.", file=sys.stderr)
            pipelines.remove("swift")

    def run(pipeline: str, workers: int, seconds: float) -> list[float]:
        return call(pythons[pipeline], timed, name, pipeline, data, workers, options.device, seconds)

    def best_workers(pipeline: str) -> int:
        counts = options.workers if pipeline in PEERS else options.own_workers
        return counts[0] if len(counts) == 1 else max(counts, key=lambda n: run(pipeline, n, options.seconds / 2)[0])

    best = {pipeline: best_workers(pipeline) for pipeline in pipelines}
    # Fresh passes, taken in turns, so that neither a lucky trial nor a slow minute favours anyone.
    rounds = [{p: run(p, best[p], options.seconds) for p in pipelines} for _ in range(options.repeats)]
    speeds, own = ({p: statistics.median(result[p][part] for result in rounds) for p in pipelines} for part in (0, 1))
    peer = max((speeds[p] for p in PEERS if p in speeds), default=float("nan"))
    for p in pipelines:
        cells = [name, p, best[p], f"{speeds[p]:,.1f}", f"{speeds[p] / peer:.2f}x", f"{own[p]:,.1f}"]
        if options.memory:  # in a pass of its own, since sampling slows it
            with PeakMemory(without=[psutil.Process(), *psutil.Process().children()]) as peak:
                call_cold(pythons[p], timed, name, p, data, best[p], options.device, options.seconds / 2)
            cells.append(f"{peak.total / 1e6:,.0f}")
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    cores = psutil.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--swift", help="the Python of an environment with ms-swift, which is left out without one")
    parser.add_argument("--workers", nargs="+", type=int, default=[0, cores], help="to try for each peer")
    parser.add_argument("--own-workers", nargs="+", type=int, default=[cores], help="and for the others")
    parser.add_argument("--seconds", type=float, default=6, help="after which a pass ends")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="also measure each pipeline's peak memory")
    parser.add_argument("--device", default="cpu", help="where every batch has to arrive (not yet run on a GPU)")
    parser.add_argument("--scale", type=int, default=1, help="so many times the records, for a large machine")
    options = parser.parse_args()
    columns = COLUMNS + ["Peak MB"] * options.memory
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()
