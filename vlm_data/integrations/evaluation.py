"""One of Trainer's evaluations. Its own takes every batch to be as large as any other, and as heavy."""

from typing import Any

import torch
from accelerate import Accelerator

from vlm_data.batch import Batch
from vlm_data.integrations.accelerate import gather
from vlm_data.loader import Loader


class Evaluation:
    """While it is entered, it stands in for Accelerate's own loader, which `batch_eval_metrics` asks for its end."""

    remainder = 0  # no sample is repeated to fill the last batch

    def __init__(self, accelerator: Accelerator, loader: Loader) -> None:
        self._accelerator, self._loader = accelerator, loader
        self._totals = torch.zeros(2, device=accelerator.device)  # the loss, and what it is a mean over
        self._batch = Batch()

    def __enter__(self) -> Evaluation:
        self._accelerator.gradient_state._add_dataloader(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._accelerator.gradient_state._remove_dataloader(self)

    @property
    def end_of_dataloader(self) -> bool:
        return self._loader.epoch > 0

    def add(self, batch: Batch, loss: torch.Tensor | None) -> None:
        if loss is not None:
            self._totals[0] += loss.float() * (batch.num_items_in_batch or 0)
            self._totals[1] += batch.num_items
        self._batch = batch

    def gather(self, tensors: Any) -> Any:
        return gather(self._accelerator, tensors, self._batch)

    def mean_loss(self) -> float:
        loss, items = self._accelerator.reduce(self._totals, "sum")
        return float(loss / items)
