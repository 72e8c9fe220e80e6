"""Several batches of text to a trip between processes, since a trip costs half as much as making one."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from vlm_data.draft import Draft
from vlm_data.errors import DataError
from vlm_data.pool import Workers, mapped

_BUNDLE = 4
_SURE_AFTER = 16  # batches without pixels


class Bundled[Order]:
    """As `mapped`, for drafts. Orders go one by one at first, and for good once there have been pixels."""

    def __init__(
        self, draft: Callable[[Order], Draft | DataError], orders: Iterable[Order], workers: Workers, **options: Any
    ) -> None:
        self._draft, self._bundles, self._without_pixels = draft, _Bundles(orders), 0.0
        self._results = mapped(partial(_draft_bundle, draft), self._bundles, workers, **options)

    def __iter__(self) -> Iterator[Draft | DataError]:
        for drafts, left in self._results:
            self._without_pixels += -math.inf if _has_pixels(drafts[-1]) else len(drafts)
            self._bundles.size = _BUNDLE if self._without_pixels >= _SURE_AFTER else 1
            yield from drafts
            yield from map(self._draft, left)


class _Bundles[Order]:
    def __init__(self, orders: Iterable[Order]) -> None:
        self._orders, self.size = orders, 1

    def __iter__(self) -> Iterator[list[Order]]:
        orders = iter(self._orders)
        while bundle := list(islice(orders, self.size)):
            yield bundle


def _draft_bundle[Order](
    draft: Callable[[Order], Draft | DataError], orders: list[Order]
) -> tuple[list[Draft | DataError], list[Order]]:
    """What follows a batch with pixels is handed back, so that no more pixels are under way than without bundles."""
    drafts = []
    for order in orders:
        drafts.append(draft(order))
        if _has_pixels(drafts[-1]):
            break
    return drafts, orders[len(drafts) :]


def _has_pixels(draft: Draft | DataError) -> bool:
    return isinstance(draft, Draft) and draft.has_media
