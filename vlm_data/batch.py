"""What a model is given."""

from collections import Counter
from typing import Any

import torch

from vlm_data.errors import Origin

IGNORE_INDEX = -100


class Batch(dict[str, Any]):
    """Model arguments and nothing else, ready for `model(**batch)`.

    Attributes:
        origins: where each sample came from, in order.
        fitted: how many samples were "shrunk", "shortened" or "truncated" to fit `max_length`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.origins: list[Origin | None] = []
        self.fitted: Counter[str] = Counter()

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
        moved.origins, moved.fitted = self.origins, self.fitted
        for key, value in self.items():
            if isinstance(value, torch.Tensor):
                moved[key] = value.to(device, dtype if value.is_floating_point() else None, non_blocking=non_blocking)
        return moved
