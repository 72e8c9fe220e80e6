"""Samples to a batch, as the `collate_fn` of a stock DataLoader."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, cast

import torch

from vlm_data.batch import Batch
from vlm_data.draft import Draft
from vlm_data.faults import ErrorBudget
from vlm_data.layout import Layout
from vlm_data.objective import common_objective
from vlm_data.processor import Processor
from vlm_data.ranks import launched_world_size
from vlm_data.sample import Sample


class Collator:
    """Pads on the right, or with `packed=True` puts all the samples into one row.

    Args:
        dummy_media: give a batch a tiny image or video, where it has none, so that every rank runs the vision
            tower equally often. They change no loss. Default: only in a run of several ranks.
    """

    def __init__(self, processor: Processor, *, packed: bool = False, dummy_media: bool | None = None) -> None:
        self._processor = processor
        self._packed = packed
        self._dummy_media = dummy_media
        self._had_several_ranks = False
        self._budget = ErrorBudget()

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        if not samples or not all(isinstance(sample, Sample) for sample in samples):
            raise TypeError(
                "Collator takes a list of one or more items of a ConversationDataset. A TokenDataset needs none."
            )
        dummy_media = self._has_several_ranks() if self._dummy_media is None else self._dummy_media
        dummies = self._processor.dummies(dummy_media)
        objective = common_objective(sample.objective for sample in samples)
        layout = Layout("packed" if self._packed else "padded", objective=objective)
        draft = self._processor.draft(samples, layout, dummies)
        self._budget.spend(draft.skipped, draft.allowance)
        return draft.finish() if torch.utils.data.get_worker_info() is None else cast(Batch, _TravellingBatch(draft))

    def _has_several_ranks(self) -> bool:
        return self._had_several_ranks or launched_world_size() > 1

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group, and not every launcher sets WORLD_SIZE."""
        return vars(self) | {"_had_several_ranks": self._has_several_ranks()}


class _TravellingBatch(MutableMapping[str, Any]):
    """Leaves its worker as a draft and is a `Batch` once unpickled.

    A user's own `collate_fn` may look inside it first. It is then finished on the spot, so they never see uint8.
    """

    def __init__(self, draft: Draft) -> None:
        self._content: Draft | Batch = draft

    def _finished(self) -> Batch:
        self._content = _finish(self._content)
        return self._content

    def __reduce__(self) -> tuple[Any, ...]:
        return _finish, (self._content,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finished(), name)

    def __getitem__(self, key: str) -> Any:
        return self._finished()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._finished()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._finished()[key]

    def __or__(self, other: dict[str, Any]) -> dict[str, Any]:
        return self._finished() | other

    def __iter__(self) -> Iterator[str]:
        return iter(self._finished())

    def __len__(self) -> int:
        return len(self._finished())


def _finish(content: Draft | Batch) -> Batch:
    return content.finish() if isinstance(content, Draft) else content
