"""What a model is given."""

from collections import Counter
from typing import Any
from weakref import WeakValueDictionary

import torch

from vlm_data.errors import DataError, Origin

IGNORE_INDEX = -100

_by_ids: "WeakValueDictionary[int, Batch]" = WeakValueDictionary()


class Batch(dict[str, Any]):
    """Model arguments and nothing else, ready for `model(**batch)`.

    Attributes:
        origins: each sample's source, record, row and span, in order.
        fitted: how many samples were "shrunk", "shortened" or "truncated" to fit.
        skipped: the error of each sample that `on_error="skip"` left out.
        num_items_in_batch: from a `Loader`, what the summed loss is divided by. A key too, if the model takes it.
        shift_labels: the targets, in batches with windows of text. A key too, if the model takes it.
        ends_window: from a `Loader`, whether the optimizer steps after this batch.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.origins: list[Origin | None] = []
        self.fitted: Counter[str] = Counter()
        self.skipped: list[DataError] = []
        self.num_items_in_batch: float | None = None
        self.ends_window = True
        # Trainers cast a batch by making another from its items. The ids are the same tensor in both.
        if (ids := self.get("input_ids")) is not None:
            if (first := _by_ids.get(id(ids))) is not None and first.get("input_ids") is ids:
                vars(self).update(vars(first))
            else:
                _by_ids[id(ids)] = self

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
    ) -> "Batch":
        """Return the batch on `device`. A dtype applies to pixels only."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        moved = Batch(self)
        vars(moved).update(vars(self))
        for key, value in self.items():
            if isinstance(value, torch.Tensor):
                is_pixels = key.startswith("pixel_values")
                moved[key] = value.to(device, dtype if is_pixels else None, non_blocking=non_blocking)
        return moved
