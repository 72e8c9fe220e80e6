"""A `TokenDataset` as one of a `Loader`'s sources."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from vlm_data.batch import IGNORE_INDEX
from vlm_data.batcher import Batcher
from vlm_data.draft import Draft
from vlm_data.errors import DataError, Origin
from vlm_data.families.base import Family
from vlm_data.fingerprint import digest
from vlm_data.fitting import LengthLimit
from vlm_data.layout import Layout
from vlm_data.sample import Sample, Tokens
from vlm_data.schedule.arrays import COSTS, Costs, Integers
from vlm_data.text.dataset import TokenDataset

_MOST_WINDOWS = 2**31 - 1
_TEXT, _PADDED = Family(None), Layout("padded")


class WindowSource:
    """It is its own cost table, since all windows cost the same.

    Attributes:
        batcher: that of the whole mixture.
    """

    error_budget = objective = None

    def __init__(self, dataset: TokenDataset, name: int | str, chosen: Integers | None) -> None:
        self.dataset, self._name, self._chosen = dataset, name, chosen
        self._windows, self._file = dataset.windows, dataset.windows.file
        self.limit = LengthLimit(dataset.max_length, "error", 1)
        self.batcher = Batcher(dataset.pad_id, dataset.viewer)
        if len(self) > _MOST_WINDOWS:
            raise ValueError(f"A Loader takes up to {_MOST_WINDOWS:,} windows, not {len(self):,}. Raise the stride.")

    def __len__(self) -> int:
        return len(self.dataset if self._chosen is None else self._chosen)

    @property
    def digests(self) -> dict[str, str]:
        return {}

    @property
    def identity(self) -> dict[str, Any]:
        windows = self._windows
        data = windows.digest if self._chosen is None else f"{windows.digest}-{digest(self._chosen)}"
        options = {
            "stride": windows.stride,
            "score_once": windows.seen > 0,
            "isolate_documents": self.dataset.document_ends,
        }
        return {"records": len(self), "data": data, **options}

    def costs(self, limit: LengthLimit | None = None) -> Costs:
        length, seen = self._windows.length, self._windows.seen
        if limit is not None and limit.max_length < length:
            raise ValueError(f"A window has {length:,} tokens, and max_tokens leaves {limit.max_length:,}.")
        work = min(self.batcher.work.estimate(length, []), np.iinfo(np.int32).max)
        costs = np.broadcast_to(np.array((length, length - seen, 0, work, 0), COSTS), len(self))
        if seen:
            costs = costs.copy()
            costs["supervised"][0 if self._chosen is None else self._chosen == 0] = length
        return costs

    def supervised(self, index: int) -> int:
        return self._windows.length - self._windows.seen * bool(self._number(index))

    def origin(self, index: int) -> Origin:
        return Origin(self._file, int(self._number(index)), None, self._name)

    def sample(self, index: int, limit: LengthLimit, seed: object = None) -> Sample:
        return self.read(index, limit)

    def read(self, index: int, limit: LengthLimit | None, *, verify: bool = False) -> Sample:
        origin = self.origin(index)
        window = self._windows.view[origin.record].astype(np.int32)
        ids, ends = window[:-1], self.dataset.document_ends
        if any(id_ is not None and id_ in ids for id_ in (self.batcher.image_token_id, self.batcher.video_token_id)):
            raise DataError("the text holds the model's image or video placeholder. Take it out of the text.", origin)
        documents = tuple((np.flatnonzero(np.isin(ids[:-1], ends)) + 1).tolist()) if ends else ()
        scored = [(1 + len(ids) - self.supervised(index), len(ids))]
        return Sample(Tokens(ids, scored, [], int(window[-1]), documents), [], origin)

    def draft(self, indices: list[int]) -> WindowDraft:
        numbers = self._number(indices)
        draft = WindowDraft(*self._windows.take(numbers), self._windows.seen, numbers, self._file, self._name)
        draft.viewer = self.batcher.viewer
        return draft

    def _number(self, index: Any) -> Any:
        return index if self._chosen is None else self._chosen[index].tolist()


class WindowDraft(Draft):
    """A batch of one source's windows alone. It needs no mask, no positions and no work for each sample."""

    def __init__(
        self, inputs: Integers, targets: Integers, seen: int, numbers: list[int], file: str | None, name: int | str
    ) -> None:
        self._inputs, self._targets = inputs, targets
        self._numbers, self._file, self._name = numbers, file, name
        self.supervised = targets.size - (seen and seen * (len(numbers) - numbers.count(0)))
        self._family, self._pixels, self._fitted, self._samples = _TEXT, {}, [], []
        self._layout, self.items, self._chosen, self._tokens = _PADDED, self.supervised, None, inputs.size
        self.skipped, self.allowance, self._num_items = [], 0, None

    def _integer_inputs(self) -> dict[str, Any]:
        labels = np.empty_like(self._targets)
        labels[:, 0] = IGNORE_INDEX
        np.positive(self._targets[:, :-1], out=labels[:, 1:])  # a plain copy by this offset is slow on AMD's cores
        return {
            "input_ids": torch.from_numpy(self._inputs),
            "labels": torch.from_numpy(labels),
            "shift_labels": torch.from_numpy(self._targets),
        }

    def _placed_origins(self) -> Iterator[Origin | None]:
        span = 0, self._inputs.shape[1]
        return (Origin(self._file, number, None, self._name, row, span) for row, number in enumerate(self._numbers))
