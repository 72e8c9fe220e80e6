"""Building a token file, beside `datasets.map` with a batched fast tokenizer.

    VLM_DATA_ASSETS=... python benchmarks/tokenizing.py [WORKLOAD ...] [memory]

Each measurement is in a new process with an empty cache, and starts with the tokenizer loaded.
"""

import argparse
import gzip
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from corpora import code, prose, write_corpus
from workloads import assets
from xxhash import xxh3_64_hexdigest

MB = 10**6
# Tokenizer, documents, bytes and file name.
WORKLOADS = {
    "prose": ("qwen3", lambda: prose(600), 100 * MB, "a.jsonl"),
    "code": ("qwen3", code, 100 * MB, "a.jsonl"),
    "sentences": ("qwen3", lambda: prose(20), 100 * MB, "a.jsonl"),
    "gzip": ("qwen3", lambda: prose(600), 100 * MB, "a.jsonl.gz"),
    "parquet": ("qwen3", lambda: prose(600), 100 * MB, "a.parquet"),
    "10-mb": ("qwen3", lambda: prose(600), 10 * MB, "a.jsonl"),
    "1-mb": ("qwen3", lambda: prose(600), MB, "a.jsonl"),
    "gpt2": ("openai-community/gpt2", lambda: prose(600), 100 * MB, "a.jsonl"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", lambda: prose(600), 100 * MB, "a.jsonl"),
    "internlm2": ("internvl2-original", lambda: prose(600), 100 * MB, "a.jsonl"),
    "t5": ("google-t5/t5-small", lambda: prose(600), 30 * MB, "a.jsonl"),
}


def measure(name: str, file: str, peer_processes: int | None) -> dict[str, object]:
    """Ours, or with `peer_processes` the peer, whose clock starts only after it has read the file into Arrow."""
    from vlm_data import TokenDataset
    from vlm_data.checkpoint import Checkpoint

    hf = Checkpoint.load(name if "/" in name else assets() / "checkpoints" / name).load_tokenizer()
    with tempfile.TemporaryDirectory() as cache:
        if peer_processes is None:
            start = time.perf_counter()
            ids = TokenDataset.from_files(file, hf, 1024, 1024, cache_dir=cache).tokens
            seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        else:
            import datasets

            rows = datasets.load_dataset("parquet" if "parquet" in file else "json", data_files=file, cache_dir=cache)
            start = time.perf_counter()
            column = (
                rows["train"]
                .map(
                    lambda batch: hf(batch["text"], return_attention_mask=False, return_token_type_ids=False),
                    batched=True,
                    num_proc=peer_processes or None,
                    remove_columns="text",
                )
                .data["input_ids"]
                .combine_chunks()
            )
            seconds, peak = time.perf_counter() - start, 0
            ids = np.insert(column.values.to_numpy(), column.offsets.to_numpy()[1:-1], hf.eos_token_id)
        return {"seconds": seconds, "peak": peak * 1024 / MB, "digest": xxh3_64_hexdigest(ids.astype("<u4"))}


def in_new_process(*task: object) -> dict:
    command = [sys.executable, __file__, "--task", json.dumps(task)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def saved_as(plain: Path, name: str) -> str:
    file = plain.with_name(name)
    if file.suffix == ".gz":
        with plain.open("rb") as source, gzip.open(file, "wb", compresslevel=6) as packed:
            shutil.copyfileobj(source, packed)
    elif file.suffix == ".parquet":
        from pyarrow import json as arrow_json
        from pyarrow import parquet

        parquet.write_table(arrow_json.read_json(plain), file)
    return str(file)


def speed(workload: str, folder: Path, repeats: int) -> None:
    tokenizer, documents, size, name = WORKLOADS[workload]
    write_corpus(plain := folder / "a.jsonl", documents(), size)
    file, megabytes = saved_as(plain, name), plain.stat().st_size / MB
    # The peer runs on the tokenizer's own threads, or in a process for each core.
    rounds = [[in_new_process(tokenizer, file, way) for way in (None, 0, os.cpu_count())] for _ in range(repeats)]
    assert len({result["digest"] for results in rounds for result in results}) == 1, "The ids differ."
    ours, *peers = (statistics.median(result["seconds"] for result in results) for results in zip(*rounds, strict=True))
    rates = f"{megabytes / min(peers):.1f} | {megabytes / ours:.1f} | {min(peers) / ours:.2f}x"
    print(f"| {workload} | {megabytes:.0f} | {rates} |", flush=True)


def memory(folder: Path) -> None:
    print("\n| File | MB | MB/s | Peak MB |\n|---|---|---|---|")
    for name in ("a.jsonl", "a.txt"):
        for size in (100, 300, 1000):
            write_corpus(folder / name, prose(600), size * MB)
            result = in_new_process("qwen3", str(folder / name), None)
            print(f"| {name} | {size:,} | {size / result['seconds']:.1f} | {result['peak']:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*WORKLOADS, "memory"], help=", ".join([*WORKLOADS, "memory"]))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        print(json.dumps(measure(*arguments.task)))
        return
    print("| Workload | MB | datasets.map, MB/s | Ours, MB/s | Ratio |\n" + "|---" * 5 + "|")
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            memory(Path(folder)) if part == "memory" else speed(part, Path(folder), arguments.repeats)


if __name__ == "__main__":
    main()
