"""Samples' tokens as the integer inputs of a model: padded rows, one packed row, or a prompt for `generate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vlm_data.batch import IGNORE_INDEX
from vlm_data.families.base import Family
from vlm_data.sample import KIND_CODES, Tokens


def padded(family: Family, pad_id: int, samples: Sequence[Tokens], dummies: Sequence[Tokens]) -> dict[str, Any]:
    """One row a sample, padded on the right. Padding is masked by position, since its id may be the end token's."""
    lengths = np.array([len(sample.ids) for sample in samples])
    width = int(lengths.max())
    places = [(row, 0, sample) for row, sample in enumerate(samples)]
    if dummies:
        # The batch has no other media of a dummy's kind, so it may go into any row's padding.
        row = int(lengths.argmin())
        end = int(lengths[row])
        for dummy in dummies:
            places.append((row, end, dummy))
            end += len(dummy.ids)
        width = max(width, end)
    inputs = _fill(family, pad_id, (len(samples), width), places)
    inputs["attention_mask"] = torch.from_numpy((np.arange(width) < lengths[:, None]).astype(np.int64))
    return inputs


def packed(
    family: Family, pad_id: int, samples: Sequence[Tokens], dummies: Sequence[Tokens], length: int | None
) -> dict[str, Any]:
    """One row, padded to `length`. With an attention mask or a cache, HF models would let samples see each other."""
    segments = [*samples, *(dummy for dummy in dummies if len(dummy.ids))]
    if length is not None and (spare := length - sum(len(segment.ids) for segment in segments)):
        segments.append(Tokens.blank(spare, pad_id))
    lengths = np.array([len(segment.ids) for segment in segments])
    bounds = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    places = [(0, start, segment) for start, segment in zip(bounds.tolist(), segments, strict=False)]
    inputs = _fill(family, pad_id, (1, int(bounds[-1])), places)
    inputs["labels"].numpy()[0, bounds[:-1]] = IGNORE_INDEX  # the loss shifts across boundaries
    inputs["use_cache"] = False
    if family.takes_extra_keys:
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.from_numpy(bounds)
        inputs["max_length_q"] = inputs["max_length_k"] = int(lengths.max())
        inputs["seq_idx"] = torch.from_numpy(np.arange(len(segments), dtype=np.int32).repeat(lengths)[None])
    return inputs


def prompt(family: Family, sample: Tokens) -> dict[str, Any]:
    input_ids = torch.from_numpy(sample.ids.astype(np.int64))[None]
    token_kinds = torch.zeros_like(input_ids)
    for start, plan in sample.media:
        for offset in plan.step_starts:
            token_kinds[0, start + offset : start + offset + plan.step.tokens] = KIND_CODES[plan.kind]
    extras = family.generation_inputs(token_kinds, [plan for _, plan in sample.media])
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **extras}


def _fill(
    family: Family, pad_id: int, shape: tuple[int, int], places: Sequence[tuple[int, int, Tokens]]
) -> dict[str, Any]:
    """`places` gives each sample's row and offset."""
    input_ids = np.full(shape, pad_id, np.int64)
    labels = np.full(shape, IGNORE_INDEX, np.int64)
    positions = np.empty((*family.position_axes, *shape), np.int64)
    positions[...] = np.arange(shape[1])
    for row, offset, sample in places:
        end = offset + len(sample.ids)
        input_ids[row, offset:end] = sample.ids
        for start, stop in sample.answers:
            labels[row, offset + start : offset + stop] = sample.ids[start:stop]
        if offset or sample.media:
            positions[..., row, offset:end] = family.positions(len(sample.ids), sample.media)
    return {
        "input_ids": torch.from_numpy(input_ids),
        "labels": torch.from_numpy(labels),
        "position_ids": torch.from_numpy(positions),
    }
