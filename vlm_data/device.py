"""Finishing drafts on the training device."""

from collections.abc import Iterable, Iterator
from functools import cache

import torch

from vlm_data.batch import Batch
from vlm_data.draft import Draft
from vlm_data.errors import DataError, raising
from vlm_data.pool import one_ahead


def require_float(dtype: torch.dtype) -> None:
    if not dtype.is_floating_point:
        raise ValueError(f"dtype must be a floating-point type, not {dtype}.")


def finish_on(device: torch.device, dtype: torch.dtype, drafts: Iterable[Draft | DataError]) -> Iterator[Batch]:
    """An error in `drafts` is raised in its turn."""
    if device.type == "cuda":
        batches = _finish_beside_compute(device, dtype, drafts)
    else:
        batches = (draft if isinstance(draft, DataError) else draft.finish(device, dtype) for draft in drafts)
    return raising(batches)


def _finish_beside_compute(
    device: torch.device, dtype: torch.dtype, drafts: Iterable[Draft | DataError]
) -> Iterator[Batch | DataError]:
    """Copy and normalise the next batch on a side stream, while the model works on this one."""
    side = _side_stream(torch.cuda.current_device() if device.index is None else device.index)

    def start(draft: Draft | DataError) -> tuple[Batch | DataError, torch.cuda.Event]:
        with torch.cuda.stream(side):
            return draft if isinstance(draft, DataError) else draft.finish(side.device, dtype), side.record_event()

    for batch, ready in one_ahead(map(start, drafts)):
        compute = torch.cuda.current_stream(side.device)
        compute.wait_event(ready)
        for value in () if isinstance(batch, DataError) else batch.values():
            if isinstance(value, torch.Tensor):
                value.record_stream(compute)  # or the allocator could reuse it while the model still reads it
        yield batch


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """One for each GPU, since the allocator keeps separate memory for every stream."""
    return torch.cuda.Stream(index)
