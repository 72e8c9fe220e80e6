"""The loss from logits: by token, and for a model that takes no `num_items_in_batch`."""

import torch
from torch.nn.functional import cross_entropy, pad

from vlm_data.batch import IGNORE_INDEX, Batch


def token_losses(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Float32 [rows, length]: the loss of each label in its own place, and 0 where there is none.

    Where the batch has `shift_labels`, the places are theirs.
    """
    targets = _targets(batch).to(logits.device)
    supervised = targets != IGNORE_INDEX
    losses = cross_entropy(logits[:, : targets.shape[1]][supervised].float(), targets[supervised], reduction="none")
    return pad(
        losses.new_zeros(targets.shape).masked_scatter(supervised, losses), (logits.shape[1] - targets.shape[1], 0)
    )


def batch_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """What a Hugging Face model gives as `loss` for this batch."""
    return token_losses(logits, batch).sum() / (batch.num_items_in_batch or (_targets(batch) != IGNORE_INDEX).sum())


def _targets(batch: Batch) -> torch.Tensor:
    targets: torch.Tensor = batch.get("shift_labels", getattr(batch, "shift_labels", batch["labels"][:, 1:]))
    return targets
