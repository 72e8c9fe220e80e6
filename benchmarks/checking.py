"""`vlm-data check` beside `vlm-data index` with an empty cache, each as a whole command.

    VLM_DATA_ASSETS=... python benchmarks/checking.py [RECORDS ...]

The last row has a text-only model, for which every record with an image is bad and has to be listed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from workloads import QWEN_SETTINGS, assets, write_mix

from vlm_data.report.measure import PeakMemory

VISION = ["--model", assets() / "checkpoints/qwen2.5-vl", "--max-pixels", str(QWEN_SETTINGS["max_pixels"])]
COMMANDS = {  # with the exit status of each
    "index": (["index", *VISION], 0),
    "check": (["check", *VISION, "--world-size", "8"], 0),
    "check, 70% bad": (["check", "--model", assets() / "checkpoints/qwen3", "--world-size", "8"], 1),
}


def run(name: str, data: Path) -> tuple[float, int]:
    """Seconds and peak bytes."""
    arguments, status = COMMANDS[name]
    with tempfile.TemporaryDirectory() as cache, PeakMemory(without=[psutil.Process()], every=0.5) as peak:
        command, start = [Path(sys.executable).with_name("vlm-data"), *arguments, data], time.perf_counter()
        ended = subprocess.run([*command, "--cache-dir", cache], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        assert ended.returncode == status, ended.stderr
        return time.perf_counter() - start, peak.total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", nargs="*", type=int, default=[100_000, 1_000_000])
    print("| Records | Command | Seconds | Records/s | To `index` | Peak MB |\n" + "|---" * 6 + "|")
    for count in parser.parse_args().records:
        with tempfile.TemporaryDirectory() as folder:
            write_mix(data := Path(folder) / "mix.jsonl", count)
            runs = {name: run(name, data) for name in COMMANDS}
            for name, (seconds, peak) in runs.items():
                figures = f"{seconds:.0f} | {count / seconds:,.0f} | {runs['index'][0] / seconds:.2f}x"
                print(f"| {count:,} | {name} | {figures} | {peak / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
