"""The loss from logits: by token, with weights, for preferences, and for a model that takes no `num_items_in_batch`."""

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
    """What a Hugging Face model gives as `loss` for this batch, with its `loss_weights` if it has any."""
    if batch.chosen is not None:
        raise ValueError("This loss would teach the rejected answers too. Build one on vlm_data.preference_logprobs.")
    losses = token_losses(logits, batch)
    if batch.loss_weights is None:
        return losses.sum() / (batch.num_items_in_batch or (_targets(batch) != IGNORE_INDEX).sum())
    return (losses * batch.loss_weights.to(losses.device)).sum() / (batch.num_items_in_batch or batch.num_items)


def preference_logprobs(logits: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed log-probabilities of the chosen answers and of the rejected ones, each in the batch's order."""
    if batch.chosen is None:
        raise ValueError("The batch is not from a PreferenceDataset.")
    losses = token_losses(logits, batch)
    places = [(origin.row, slice(*origin.span)) for origin in batch.origins if origin and origin.span]
    # Filler has no answers, but its rank must still go through a backward pass.
    sums = -torch.stack([losses[place].sum() for place in places]) if places else losses[0, :0]
    is_chosen = torch.tensor(batch.chosen, dtype=torch.bool)
    return sums[is_chosen], sums[~is_chosen]


def _targets(batch: Batch) -> torch.Tensor:
    targets: torch.Tensor = batch.shift_labels if hasattr(batch, "shift_labels") else batch.labels[:, 1:]
    return targets
