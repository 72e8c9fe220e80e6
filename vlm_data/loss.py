"""The loss from logits: by token, and for a model that takes no `num_items_in_batch`."""

import torch
from torch.nn.functional import cross_entropy, pad

from vlm_data.batch import IGNORE_INDEX, Batch


def token_losses(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Float32 [rows, length]: the loss of each label in its own place, and 0 where there is none."""
    labels: torch.Tensor = batch["labels"].to(logits.device)[:, 1:]
    supervised = labels != IGNORE_INDEX
    losses = cross_entropy(logits[:, :-1][supervised].float(), labels[supervised], reduction="none")
    return pad(losses.new_zeros(labels.shape).masked_scatter(supervised, losses), (1, 0))


def batch_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """What a Hugging Face model gives as `loss` for this batch."""
    return token_losses(logits, batch).sum() / (batch.num_items_in_batch or (batch["labels"] != IGNORE_INDEX).sum())
