"""A DataLoader's batch of windows, which stays in one piece unless a user's `collate_fn` takes it apart."""

from collections import UserList
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from vlm_data.schedule.arrays import Integers

type Pair = tuple[torch.Tensor, torch.Tensor]


class _Row(tuple[torch.Tensor, torch.Tensor]):
    """`default_collate` picks its way by the type of a batch's first item."""


class Stacked(UserList[Pair]):
    """A list of items, which are made from the rows of `arrays` when they are first needed."""

    def __init__(self, items: Iterable[Pair] | None = None, arrays: Sequence[Integers] = ()) -> None:
        self.arrays = arrays
        if items is not None:
            self.data = list(items)

    @property
    def is_whole(self) -> bool:
        return "data" not in vars(self)

    @cached_property
    def data(self) -> list[Pair]:  # type: ignore[override]
        return list(zip(*map(torch.from_numpy, self.arrays), strict=True))

    def __copy__(self) -> Stacked:
        return Stacked(self.data)

    def __getitem__(self, index: Any) -> Any:
        if self.is_whole and index == 0:
            return _Row([torch.from_numpy(array[0]) for array in self.arrays])
        return self.data[index]


def _collate(items: Sequence[Pair], **_: Any) -> Any:
    if isinstance(items, Stacked) and items.is_whole:
        return list(map(torch.from_numpy, items.arrays))
    return default_collate(list(map(tuple, items)))


default_collate_fn_map[_Row] = _collate
