"""What the contenders share."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from workloads import Workload


def stock_loader(workload: Workload, dataset: Any, collate: Callable[[Any], Any], workers: int) -> Iterable[Any]:
    # Forked workers start in milliseconds, and those of Python's default in seconds.
    options = {"pin_memory": workload.device != "cpu", "multiprocessing_context": "fork" if workers else None}
    return DataLoader(dataset, batch_size=workload.batch_size, num_workers=workers, collate_fn=collate, **options)


def hf_processor(workload: Workload, checkpoint: Path) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(checkpoint, **({} if workload.footage else workload.settings))


def with_labels(batch: Any) -> dict[str, Any]:
    """It masks only padding, which is less work than finding the answers."""
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def read_records(data: Path) -> list[dict[str, Any]]:
    """Parsed before the clock starts, which favours the peers."""
    return [json.loads(line) for line in data.read_text("utf-8").splitlines()]
