"""Samples for the calibration pass of GPTQ and like methods."""

from dataclasses import replace
from typing import Any

import torch

from vlm_data.datasets import ConversationDataset
from vlm_data.errors import require_positive
from vlm_data.files import PathLike
from vlm_data.layout import Layout
from vlm_data.processor import Processor
from vlm_data.sample import Tokens
from vlm_data.schedule.arrays import chance, shuffled


def calibration_set(
    data: Any,
    processor: Processor,
    *,
    num_samples: int | None = 512,
    max_length: int = 8192,
    seed: int = 0,
    media_root: PathLike | None = None,
) -> list[dict[str, torch.Tensor]]:
    """Whole conversations in a seeded order, each an unpadded batch of one without labels, for `model(**sample)`.

    Args:
        data: as for `ConversationDataset`.
        num_samples: the most to take. None takes all.
        max_length: longer text is cut there. A sample with media is fitted, as with `overflow="truncate"`.
    """
    if num_samples is not None:
        require_positive(num_samples=num_samples)
    dataset = ConversationDataset(data, processor, media_root=media_root, max_length=max_length, overflow="truncate")
    samples = []
    for index in shuffled(len(dataset), chance(seed))[:num_samples].tolist():
        sample = dataset.read(index, None)
        if sample.media and len(sample) > max_length:
            sample = dataset.read(index, dataset.limit)
        sample = replace(sample, tokens=Tokens(sample.tokens.ids[:max_length], [], sample.tokens.media))
        inputs = processor.draft([sample], Layout("prompt")).finish()
        samples.append({key: inputs[key] for key in (inputs if sample.media else ("input_ids", "attention_mask"))})
    return samples
