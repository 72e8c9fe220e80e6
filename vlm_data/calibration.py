"""Samples for the calibration pass of GPTQ and like methods."""

from dataclasses import replace
from typing import Any

import torch

from vlm_data.datasets import ConversationDataset
from vlm_data.errors import DataError, require_positive
from vlm_data.faults import ALL_BAD, ErrorBudget
from vlm_data.files import PathLike
from vlm_data.fitting import LengthLimit
from vlm_data.layout import Layout
from vlm_data.processor import Processor
from vlm_data.sample import Tokens
from vlm_data.schedule.arrays import chance, shuffled


def calibration_set(
    data: Any,
    processor: Processor | None = None,
    *,
    num_samples: int | None = 512,
    max_length: int = 8192,
    seed: int = 0,
    media_root: PathLike | None = None,
) -> list[dict[str, torch.Tensor]]:
    """Whole conversations in a seeded order, each an unpadded batch of one without labels, for `model(**sample)`.

    Args:
        data: a `ConversationDataset`, or the data and then the `processor` for one.
        num_samples: the most to take. None takes all. A record that the dataset skips does not count.
        max_length: longer text is cut there. A sample with media is fitted, as with `overflow="truncate"`.
    """
    if num_samples is not None:
        require_positive(num_samples=num_samples)
    if not isinstance(data, ConversationDataset):
        data = ConversationDataset(data, processor, media_root=media_root, max_length=max_length)  # type: ignore[arg-type]
    elif processor not in (None, data.processor) or media_root is not None:
        raise ValueError("A ConversationDataset brings its own processor and media_root.")
    limit = replace(data.limit, max_length=min(max_length, data.max_length), overflow="truncate")
    samples: list[dict[str, torch.Tensor]] = []
    budget = ErrorBudget((data.error_budget or 0) * len(data))
    for index in shuffled(len(data), chance(seed)).tolist():
        try:
            samples.append(_inputs(data, index, limit))
        except DataError as error:
            if not data.may_skip(error):
                raise
            budget.spend([error])
        if len(samples) == num_samples:
            break
    if not samples:
        raise DataError(ALL_BAD)
    return samples


def _inputs(data: ConversationDataset, index: int, limit: LengthLimit) -> dict[str, torch.Tensor]:
    sample = data.read(index, None)
    if sample.media and len(sample) > limit.max_length:
        sample = data.read(index, limit)
    sample = replace(sample, tokens=Tokens(sample.tokens.ids[: limit.max_length], [], sample.tokens.media))
    inputs = data.processor.draft([sample], Layout("prompt")).finish()
    return {key: inputs[key] for key in (inputs if sample.media else ("input_ids", "attention_mask"))}
