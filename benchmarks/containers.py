"""Opening each kind of data file, beside `datasets.load_dataset`, and the Loader's speed on it, beside JSONL.

    VLM_DATA_ASSETS=... python benchmarks/containers.py [opening] [loading] [--records N ...] [--kinds KIND ...]

Each opening runs in a new process. Imports and loading the processor come before the clock starts.
"""

import argparse
import csv
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import batched, islice
from pathlib import Path
from typing import Any

import datasets
import psutil
import pyarrow
import pyarrow.parquet
from workloads import QWEN_SETTINGS, assets, novel_sentences

import vlm_data as vd
from vlm_data.demo import demo_model

BUILDERS = {"jsonl": "json", "json": "json", "jsonl.gz": "json", "jsonl.zst": "json", "csv": "csv"}
BUILDERS |= {"parquet": "parquet", "arrow": "arrow"}
PHOTOS = 1000


def conversations(count: int, photos: bool = False) -> Iterator[dict[str, Any]]:
    chance, sentences = random.Random(0), novel_sentences()
    files = sorted((assets() / "data/images/coco").iterdir())
    for number in range(count):
        texts = [" ".join(chance.choices(sentences, k=chance.randint(1, most))) for most in (2, 5)]
        record = {"messages": [{"role": "user", "content": texts[0]}, {"role": "assistant", "content": texts[1]}]}
        yield record | ({"image": str(files[number % len(files)])} if photos else {})


def write(kind: str, records: Iterator[dict[str, Any]], path: Path) -> Path:
    """Tables hold their images' bytes. A CSV cell holds the messages as JSON."""
    if kind in ("parquet", "arrow"):
        embedded = (r | {"image": {"bytes": Path(r["image"]).read_bytes()}} if "image" in r else r for r in records)
        table = pyarrow.Table.from_batches(
            map(pyarrow.RecordBatch.from_pylist, map(list, batched(embedded, 1000, strict=False)))
        )
        if kind == "parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=100_000, use_dictionary=False)
        else:
            with pyarrow.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table)
    elif kind == "csv":
        with path.open("w", encoding="utf-8", newline="") as out:
            writer = csv.writer(out)
            for number, record in enumerate(records):
                writer.writerows([list(record)] * (number == 0))
                writer.writerow((record | {"messages": json.dumps(record["messages"], ensure_ascii=False)}).values())
    else:
        with pyarrow.output_stream(path) as out:  # which compresses by the name's ending
            for number, record in enumerate(records):
                before = ("[" if number == 0 else ",") if kind == "json" else ""
                out.write(f"{before}{json.dumps(record, ensure_ascii=False)}\n".encode())
            out.write(b"]" * (kind == "json"))
    return path


def time_opening(side: str, kind: str, path: str, cache: str) -> dict[str, float]:
    """Up to having read the last record."""
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to the hub, which is no part of opening a file
    processor, open_ours = vd.Processor.from_pretrained(demo_model()), vd.ConversationDataset
    processor([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}])
    before, start = _private_mb(), time.perf_counter()
    if side == "ours":
        data = open_ours(path, processor, cache_dir=cache, overflow="truncate")
    else:
        data = datasets.load_dataset(BUILDERS[kind], data_files=path, split="train", cache_dir=cache)
    data[len(data) - 1]
    return {"seconds": time.perf_counter() - start, "held": _private_mb() - before, "records": len(data)}


def opening(folder: Path, count: int, kinds: list[str], repeats: int) -> None:
    for kind in kinds:
        path, cache = write(kind, conversations(count), folder / f"data.{kind}"), folder / "cache"
        runs: dict[tuple[str, int], list[dict[str, float]]] = {}
        for side in ["theirs", "ours"] * repeats:
            subprocess.run(["sync"], check=True)  # or one side would wait for the other's writing
            for time_ in (1, 2):
                runs.setdefault((side, time_), []).append(_run(side, kind, str(path), str(cache)))
            shutil.rmtree(cache, ignore_errors=True)
        assert all(run["records"] == count for some in runs.values() for run in some)
        seconds = {key: statistics.median(run["seconds"] for run in some) for key, some in runs.items()}
        cells = [f"{count:,}", kind, f"{path.stat().st_size / 1e6:,.1f}"]
        cells += [
            f"{seconds['theirs', 1]:.3f}",
            f"{seconds['ours', 1]:.3f}",
            f"{seconds['theirs', 1] / seconds['ours', 1]:.1f}x",
        ]
        cells += [f"{seconds['theirs', 2]:.3f}", f"{seconds['ours', 2]:.3f}", f"{runs['ours', 2][0]['held']:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        path.unlink()


def loading(folder: Path, count: int, kinds: list[str], repeats: int, photos: bool) -> None:
    """Shuffled batches of 8 from two workers. Each pass forks them anew, so their word caches are empty."""
    data: dict[str, Any] = {kind: write(kind, conversations(count, photos), folder / f"data.{kind}") for kind in kinds}
    if "arrow" in data:
        data["Dataset"] = datasets.Dataset.from_file(str(data["arrow"]))
    processor = vd.Processor.from_pretrained(assets() / "checkpoints/qwen2.5-vl", **QWEN_SETTINGS)
    processor([{"role": "user", "content": "Q"}])
    opened = {name: vd.ConversationDataset(one, processor, cache_dir=folder / "cache") for name, one in data.items()}
    subprocess.run(["sync"], check=True)
    rates: dict[str, list[float]] = {name: [] for name in data}
    for seed in range(repeats * (2 if photos else 8)):
        for name, dataset in random.Random(seed).sample(list(opened.items()), len(opened)):
            batches = iter(vd.Loader(dataset, batch_size=8, num_workers=2, seed=seed))
            next(batches)
            start = time.perf_counter()
            samples = sum(len(batch.origins) for batch in islice(batches, 1000))
            rates[name].append(samples / (time.perf_counter() - start))
            del batches
    shares = {
        name: statistics.median(own / base for own, base in zip(rounds, rates[kinds[0]], strict=True))
        for name, rounds in rates.items()
    }
    cells = " | ".join(f"{share:.0%}" for share in list(shares.values())[1:])
    print(
        f"| {count:,} {'photos' if photos else 'chats'} | {statistics.median(rates[kinds[0]]):,.0f} | {cells} |",
        flush=True,
    )
    shutil.rmtree(folder / "cache", ignore_errors=True)


def _private_mb() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def _run(*task: str) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, __file__, "--task", *task]).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["opening", "loading"])
    parser.add_argument("--records", nargs="+", type=int, default=[1000, 1_000_000])
    parser.add_argument("--kinds", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--task", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        print(json.dumps(time_opening(*arguments.task)))
        return
    kinds = arguments.kinds
    with tempfile.TemporaryDirectory() as folder:
        if "opening" in arguments.parts:
            print("| Records | File | MB | datasets, s | Ours, s | Ratio | datasets again | Ours again | Held MB |")
            print("|---" * 9 + "|")
            for count in arguments.records:
                opening(Path(folder), count, kinds, arguments.repeats)
        if "loading" in arguments.parts:
            names = [f"{kinds[0]}, samples/s", *kinds[1:], *["Dataset"] * ("arrow" in kinds)]
            print(f"| Records | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
            for count, photos in [*((count, False) for count in arguments.records), (PHOTOS, True)]:
                loading(Path(folder), count, kinds, arguments.repeats, photos)


if __name__ == "__main__":
    main()
