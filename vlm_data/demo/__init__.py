"""A dataset and tiny models, made on the spot: for `vlm-data demo`, and as the recipes' defaults."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import torch
from filelock import FileLock

from vlm_data.demo.shapes import texts_in, write_shapes
from vlm_data.demo.tiny_model import write_tiny_internvl, write_tiny_qwen
from vlm_data.files import cache_folder


def demo_data() -> Path:
    """A JSONL file of conversations about drawn shapes, in the user's cache."""
    return _made("shapes", write_shapes) / "train.jsonl"


def demo_model(family: Literal["qwen", "internvl"] = "qwen") -> Path:
    """An untrained checkpoint for `demo_data`, in the user's cache. It is the same on every machine.

    Call this before ZeRO-3 is set up, which would make all ranks take part in building the model.
    """

    def write(folder: Path) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            {"qwen": write_tiny_qwen, "internvl": write_tiny_internvl}[family](folder, texts_in(demo_data()))

    return _made(family, write)


def _made(name: str, write: Callable[[Path], object]) -> Path:
    """One rank writes it, and the others wait."""
    folder = cache_folder(None) / f"demo-{version('vlm-data')}" / name
    with FileLock(folder.with_suffix(".lock")):
        if not (done := folder / ".done").exists():
            write(folder)
            done.touch()
    return folder
