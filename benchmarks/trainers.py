"""Batches per second through Accelerate, Lightning, Fabric and Trainer, beside the bare Loader.

    VLM_DATA_ASSETS=... python benchmarks/trainers.py [WORKLOAD ...]

The model is one weight, so that nothing hides the cost of a step.
"""

import argparse
import contextlib
import gc
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from accelerate import Accelerator
from workloads import WORKLOADS, assets, write_records

import vlm_data as vd

CASES = {  # a workload, and the size of its batches
    "photos": (replace(WORKLOADS["photos"], records=1600), {"batch_size": 8}),
    "documents": (replace(WORKLOADS["documents"], records=400), {"batch_size": 8}),
    "text-packed": (WORKLOADS["text"], {"max_tokens": 8192}),
    "text": (WORKLOADS["text"], {"batch_size": 8}),
}


class OneWeight(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.times: list[float] = []

    def forward(self, **batch: Any) -> dict[str, torch.Tensor]:
        self.times.append(time.perf_counter())
        return {"loss": self.weight * 1}

    def training_step(self, batch: vd.Batch) -> torch.Tensor:
        return self(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Ready:
    """One finished batch, again and again: what a loop costs with no loader."""

    def __init__(self, batch: vd.Batch) -> None:
        self._batch = dict(batch)

    def __len__(self) -> int:
        return 1000

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return repeat(self._batch, len(self))


def bare(model: OneWeight, batches: Any) -> None:
    optimizer = model.configure_optimizers()
    for batch in batches:
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def with_accelerate(model: OneWeight, batches: Any) -> None:
    accelerator = Accelerator(cpu=True)
    if isinstance(batches, vd.Loader):
        vd.integrations.accelerate.prepare(accelerator, batches)
    model, optimizer = accelerator.prepare(model, model.configure_optimizers())
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()


def with_fabric(model: OneWeight, batches: Any) -> None:
    fabric = lightning.Fabric(accelerator="cpu")
    if isinstance(batches, vd.Loader):
        vd.integrations.lightning.prepare(fabric, batches)
    model, optimizer = fabric.setup(model, model.configure_optimizers())
    for batch in batches:
        fabric.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


def with_lightning(model: OneWeight, batches: Any) -> None:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(model, batches)


def with_trainer(model: OneWeight, batches: Any) -> None:
    options = {"num_train_epochs": 1, "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        args = transformers.TrainingArguments(folder, use_cpu=True, optim="sgd", max_grad_norm=0, **options)
        if not isinstance(batches, vd.Loader):
            trainer = transformers.Trainer(model, args)
            trainer.get_train_dataloader = lambda: batches
        else:
            trainer = vd.integrations.trainer.Trainer(model, args, train_dataset=batches)
        trainer.train()


LOOPS: dict[str, Callable[[OneWeight, Any], None]] = {
    "bare": bare,
    "accelerate": with_accelerate,
    "fabric": with_fabric,
    "lightning": with_lightning,
    "trainer": with_trainer,
}


def speed(loop: str, batches: Any) -> float:
    gc.collect()  # ends the workers of the pass before
    LOOPS[loop](model := OneWeight(), batches)
    assert len(model.times) == len(batches)
    return (len(model.times) - 1) / (model.times[-1] - model.times[0])


def compare(name: str, options: argparse.Namespace, folder: Path) -> None:
    workload, size = CASES[name]
    write_records(workload, data := folder / f"{name}.jsonl")
    processor = vd.Processor.from_pretrained(assets() / "checkpoints" / workload.checkpoint, **workload.settings)
    dataset = vd.ConversationDataset(data, processor, cache_dir=folder)

    def loader() -> vd.Loader:
        return vd.Loader(dataset, num_workers=options.workers, **size)

    ready = Ready(next(iter(loader())))
    rounds = []
    for number in range(options.repeats):  # in turns, and each round starts with another
        order = list(LOOPS)[number % len(LOOPS) :] + list(LOOPS)[: number % len(LOOPS)]
        rounds.append({loop: (speed(loop, loader()), 1000 / speed(loop, ready)) for loop in order})
    for loop in LOOPS:
        rate, own = (statistics.median(result[loop][part] for result in rounds) for part in (0, 1))
        ratio = statistics.median(result[loop][0] / result["bare"][0] for result in rounds)
        print(f"| {name} | {loop} | {rate:,.1f} | {ratio:.1%} | {own:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    print("| Workload | Loop | Batches/s | To the bare loader | The loop alone, ms a step |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()
