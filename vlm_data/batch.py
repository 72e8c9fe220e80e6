"""What a model is given."""

from collections import Counter
from typing import Any, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

from vlm_data.errors import DataError, Origin

IGNORE_INDEX = -100

_attributes_by_ids = WeakIdKeyDictionary()


class Displays(Protocol):
    def html(self, item: Any) -> str | None: ...


class Batch(dict[str, Any]):
    """Model arguments and nothing else, ready for `model(**batch)`.

    Attributes:
        origins: each sample's source, record, row and span, in order.
        fitted: how many samples were "shrunk", "shortened" or "truncated" to fit.
        skipped: the error of each sample that `on_error="skip"` left out.
        tokens: how many its samples have, without padding and dummies.
        supervised: how many of those count in the loss.
        num_items: what its own loss is a mean over: those tokens, or with weighting or pairs, its samples' counts.
        num_items_in_batch: from a `Loader`, what the summed loss is divided by. A key too, if the model takes it.
        shift_labels: the targets, in batches with windows of text. A key too, if the model takes it.
        ends_window: from a `Loader`, whether the optimizer steps after this batch.
        labels: no key but an attribute, where the model's own loss would be wrong: with weights or preferences.
        loss_weights: with `loss_weighting`, the weight of each place of `token_losses`.
        chosen: from a `PreferenceDataset`, whether each of `origins` is a chosen answer.
    """

    viewer: Displays | None = None
    laid_out: Any = None  # for that: its `Layout`, and its samples' `Tokens`

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.origins: list[Origin | None] = []
        self.fitted: Counter[str] = Counter()
        self.skipped: list[DataError] = []
        self.tokens = self.supervised = 0
        self.num_items_in_batch: float | None = None
        self.num_items: float = 0
        self.ends_window = True
        self.loss_weights: torch.Tensor | None = None
        self.chosen: list[bool] | None = None
        # Trainers cast a batch by making another from its items. The ids are the same tensor in both.
        if isinstance(ids := self.get("input_ids"), torch.Tensor):
            vars(self).update(_attributes_by_ids.get(ids, ()))
            _attributes_by_ids[ids] = vars(self)

    @property
    def samples(self) -> int:
        """A preference pair is one."""
        return len(self.origins) if self.chosen is None else int(self.num_items)

    def _repr_html_(self) -> str | None:
        return None if self.viewer is None else self.viewer.html(self)

    def __getattr__(self, key: str) -> Any:
        """`batch.input_ids`, as with HF's batches."""
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def to(
        self,
        device: torch.device | str | int | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> Batch:
        """Return the batch on `device`. A dtype applies to pixels only."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        items = dict(self)
        for key, value in self.items():
            if isinstance(value, torch.Tensor):
                is_pixels = key.startswith("pixel_values")
                items[key] = value.to(device, dtype if is_pixels else None, non_blocking=non_blocking)
        moved = Batch(items)
        vars(moved).update(vars(self))
        return moved
