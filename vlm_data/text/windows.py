"""Sliding windows as a view of one run of tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from vlm_data.batch import IGNORE_INDEX
from vlm_data.fingerprint import digest
from vlm_data.text.token_file import Ids, TokenFile


@dataclass(eq=False)
class Windows:
    """Each is `length` inputs and the token after them.

    Attributes:
        seen: how many targets of each window but the first are left unscored, as an earlier window has them.
    """

    store: TokenFile | Ids
    length: int
    stride: int
    seen: int

    @property
    def tokens(self) -> Ids:
        return self.store.tokens if isinstance(self.store, TokenFile) else self.store

    @property
    def file(self) -> str | None:
        return str(self.store.path) if isinstance(self.store, TokenFile) else None

    @cached_property
    def digest(self) -> str:
        return self.store.digest if isinstance(self.store, TokenFile) else digest(self.store)

    @cached_property
    def view(self) -> Ids:
        return sliding_window_view(self.tokens, self.length + 1)[:: self.stride]

    def take(self, numbers: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Inputs and targets of one window or several. They are copies, so a user may change them."""
        rows = self.view[numbers]
        inputs, targets = rows[..., :-1].astype(np.int64), rows[..., 1:].astype(np.int64)
        if self.seen:
            targets[np.asarray(numbers) % len(self.view) > 0, : self.seen] = IGNORE_INDEX
        return inputs, targets

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "view"}
