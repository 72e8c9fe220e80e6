"""Samples' tokens as the integer inputs of a model: padded rows, one packed row, or a prompt for `generate`."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from vlm_data.batch import IGNORE_INDEX
from vlm_data.families.base import Family
from vlm_data.objective import POWERS, Objective
from vlm_data.sample import KIND_CODES, Tokens

type _Places = Sequence[tuple[int, int, Tokens]]  # each sample's row and offset


class Layout(NamedTuple):
    form: Literal["padded", "packed", "prompt"]
    length: int | None = None  # what a packed row is padded to
    has_targets: bool = False  # `shift_labels`, which a window's last target needs
    has_documents: bool = False  # a sample may hold several, so padded rows need boundaries too
    objective: Objective = None

    def places(self, samples: Sequence[Tokens]) -> _Places:
        return (_in_one_row(samples, None, 0) if self.form == "packed" else _in_rows(samples, ()))[1]

    def inputs(
        self, family: Family, pad_id: int, samples: Sequence[Tokens], dummies: Sequence[Tokens]
    ) -> dict[str, Any]:
        if self.form == "prompt":
            return _prompt(family, *samples)
        shape, places = (
            _in_one_row([*samples, *dummies], self.length, pad_id)
            if self.form == "packed"
            else _in_rows(samples, dummies)
        )
        inputs = _fill(family, pad_id, shape, places)
        if self.has_targets:
            inputs["shift_labels"] = _targets(inputs["labels"], places)
        if self.objective not in (None, "preference"):
            inputs["loss_weights"] = _loss_weights(shape, places, POWERS[self.objective], self.has_targets)
        if self.form == "packed" or self.has_documents:
            return inputs | _boundaries(family, shape, places)
        # Padding is masked by position, since its id may be the end token's.
        mask = np.zeros(shape, np.int64)
        for row, sample in enumerate(samples):
            mask[row, : len(sample.ids)] = 1
        return inputs | {"attention_mask": torch.from_numpy(mask)}


def _in_rows(samples: Sequence[Tokens], dummies: Sequence[Tokens]) -> tuple[tuple[int, int], _Places]:
    """The batch has no other media of a dummy's kind, so it may go into any row's padding."""
    places = [(row, 0, sample) for row, sample in enumerate(samples)]
    lengths = [len(sample.ids) for sample in samples]
    row = lengths.index(min(lengths))
    for dummy in dummies:
        places.append((row, lengths[row], dummy))
        lengths[row] += len(dummy.ids)
    return (len(samples), max(lengths)), places


def _in_one_row(segments: Sequence[Tokens], length: int | None, pad_id: int) -> tuple[tuple[int, int], _Places]:
    places, end = [], 0
    for segment in segments:
        places.append((0, end, segment))
        end += len(segment.ids)
    if length is not None:
        places.append((0, end, Tokens.blank(length - end, pad_id)))
    return (1, length or end), places


def _prompt(family: Family, sample: Tokens) -> dict[str, Any]:
    input_ids = torch.from_numpy(sample.ids.astype(np.int64))[None]
    token_kinds = torch.zeros_like(input_ids)
    for start, plan in sample.media:
        for offset in plan.step_starts:
            token_kinds[0, start + offset : start + offset + plan.step.tokens] = KIND_CODES[plan.kind]
    extras = family.generation_inputs(token_kinds, [plan for _, plan in sample.media])
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **extras}


def _fill(family: Family, pad_id: int, shape: tuple[int, int], places: _Places) -> dict[str, Any]:
    input_ids = np.full(shape, pad_id, np.int64)
    labels = np.full(shape, IGNORE_INDEX, np.int64)
    positions = np.empty((*family.position_axes, *shape), np.int64)
    positions[...] = np.arange(shape[1])
    for row, offset, sample in places:
        end = offset + len(sample.ids)
        input_ids[row, offset:end] = sample.ids
        for start, stop in sample.answers:
            labels[row, offset + start : offset + stop] = sample.ids[start:stop]
        if offset and offset < end:
            labels[row, offset] = IGNORE_INDEX  # the loss shifts across boundaries
        if sample.documents:
            bounds = np.array([0, *sample.documents, end - offset])
            positions[..., row, offset:end] = np.arange(end - offset) - bounds[:-1].repeat(np.diff(bounds))
        elif offset or sample.media:
            positions[..., row, offset:end] = family.positions(len(sample.ids), sample.media)
    return {
        "input_ids": torch.from_numpy(input_ids),
        "labels": torch.from_numpy(labels),
        "position_ids": torch.from_numpy(positions),
    }


def _targets(labels: torch.Tensor, places: _Places) -> torch.Tensor:
    targets = np.full(labels.shape, IGNORE_INDEX, np.int64)
    targets[:, :-1] = labels.numpy()[:, 1:]
    for row, offset, sample in places:
        if sample.next_id is not None:
            targets[row, offset + len(sample.ids) - 1] = sample.next_id
    return torch.from_numpy(targets)


def _loss_weights(shape: tuple[int, int], places: _Places, power: float, has_targets: bool) -> torch.Tensor:
    """In the places of the labels, or of the targets where there are any."""
    weights = np.zeros((shape[0], shape[1] + 1), np.float32)
    for row, offset, sample in places:
        own, share = weights[row, offset:], (sample.supervised or 1) ** (power - 1)
        for start, stop in sample.answers:
            own[start or 1 : stop] = share
        for start, stop, weight in sample.weights:
            own[start:stop] *= weight
        if sample.next_id is not None:
            own[len(sample.ids)] = share
    return torch.from_numpy((weights[:, 1:] if has_targets else weights[:, :-1]).copy())


def _boundaries(family: Family, shape: tuple[int, int], places: _Places) -> dict[str, Any]:
    """Over all rows end to end. With an attention mask or a cache, HF models would let samples see each other."""
    if not family.takes_extra_keys:
        return {"use_cache": False}
    rows, width = shape
    starts = {row * width + offset + start for row, offset, sample in places for start in (0, *sample.documents)}
    bounds = np.array(sorted(starts | {rows * width}), np.int32)
    lengths = np.diff(bounds)
    return {
        "use_cache": False,
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.from_numpy(bounds)),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
        "seq_idx": torch.from_numpy(np.arange(len(lengths), dtype=np.int32).repeat(lengths).reshape(shape)),
    }
