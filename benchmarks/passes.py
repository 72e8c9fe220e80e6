"""Runs each pass in a new process, which is forked from one that has done the imports, in any Python environment."""

import gc
import json
import math
import multiprocessing
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import process_time
from typing import Any

from pipelines import PIPELINES, VIDEO_PEERS
from workloads import WORKLOADS, assets

from vlm_data.report.measure import time_pass

_ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(__file__).parents[1]),  # a peer's has no vlm_data
    "LOG_LEVEL": "ERROR",  # ms-swift's
}


def batches_of(name: str, pipeline: str, data: str, workers: int, device: str = "cpu") -> Any:
    workload = replace(WORKLOADS[name], device=device)
    return PIPELINES[pipeline](workload, assets() / "checkpoints" / workload.checkpoint, Path(data), workers)


def timed(name: str, pipeline: str, data: str, workers: int, device: str, seconds: float) -> tuple[float, float]:
    """Samples a second, and the milliseconds of this process's own CPU time that a batch takes."""
    batches = batches_of(name, pipeline, data, workers, device)
    time_pass([], device)
    before = process_time()
    # A packed pass starts by indexing all records, so a part of it would say little.
    result = time_pass(batches, device, math.inf if pipeline == "packed" else seconds, max(workers, 1))
    samples = result.samples or result.batches * WORKLOADS[name].batch_size
    return samples / result.seconds, (process_time() - before) * 1000 / result.batches


def pixel_shapes(name: str, pipeline: str, data: str) -> list[str]:
    return [
        f"{list(value.shape)} {value.dtype}"
        for key, value in next(iter(batches_of(name, pipeline, data, 0))).items()
        if "pixel" in key
    ]


def check_same_output(name: str, data: str) -> None:
    """A ratio means nothing unless the work is the same."""
    import torch

    workload, ours = WORKLOADS[name], next(iter(batches_of(name, "loader", data, 0)))
    # Under Qwen3's template our earlier answers keep their empty think block, so we make more tokens than HF.
    keys = {"pixel_values", "image_grid_thw", "video_grid_thw"} | ({"input_ids"} if name != "text-qwen3" else set())
    for peer in VIDEO_PEERS if workload.footage else ["hf"]:
        theirs = next(iter(batches_of(name, peer, data, 0)))
        for key in keys & theirs.keys():
            torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=1e-5)
        if workload.footage:  # qwen-vl-utils resizes in floats, which moves values by a level or so
            difference = (ours["pixel_values_videos"] - theirs["pixel_values_videos"]).abs().mean()
            assert difference < 0.005, f"{peer} differs by {difference} on average."


def call(python: str, function: Any, *arguments: object) -> Any:
    server = _server(python)
    print(json.dumps([function.__name__, *arguments]), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def call_cold(python: str, function: Any, *arguments: object) -> None:
    """With only the imports that it needs, for measuring memory."""
    command = [python, __file__, json.dumps([function.__name__, *arguments])]
    subprocess.run(command, env=_ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)


@cache
def _server(python: str) -> Any:
    return subprocess.Popen(
        [python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=_ENVIRONMENT
    )


def _answer(line: str) -> None:
    name, *arguments = json.loads(line)
    print(json.dumps(globals()[name](*arguments)), file=_answers, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    _answers, sys.stdout = sys.stdout, sys.stderr
    if sys.argv[1:]:
        sys.exit(_answer(sys.argv[1]))
    own = ["swift.model", "swift.template"] if find_spec("swift") else ["vlm_data.loader"]
    for module in [*own, "transformers.models.qwen2_5_vl.processing_qwen2_5_vl"]:
        import_module(module)
    if find_spec("trl") and not find_spec("swift"):
        import_module("trl.trainer.sft_trainer")
    gc.freeze()
    while line := sys.stdin.readline():
        (child := multiprocessing.get_context("fork").Process(target=_answer, args=[line])).start()
        child.join()
        if child.exitcode:
            sys.exit(f"{line.strip()} failed.")
