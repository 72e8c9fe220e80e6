"""Finishing drafts on the training device. The CUDA branch has not been run on a GPU."""

from collections.abc import Iterable, Iterator

import torch

from vlm_data.batch import Batch
from vlm_data.draft import Draft
from vlm_data.errors import DataError


def finish_on(device: torch.device, dtype: torch.dtype, drafts: Iterable[Draft | DataError]) -> Iterator[Batch]:
    """Yield finished batches. An error in `drafts` is raised in its turn."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    for draft in drafts:
        if isinstance(draft, DataError):
            raise draft
        yield draft.finish(device, dtype) if stream is None else _finish_beside_compute(draft, dtype, stream)


def _finish_beside_compute(draft: Draft, dtype: torch.dtype, stream: torch.cuda.Stream) -> Batch:
    """Copy and normalise on a side stream, while the GPU still works through the previous step's queue."""
    with torch.cuda.stream(stream):
        batch = draft.finish(stream.device, dtype)
    compute = torch.cuda.current_stream(stream.device)
    compute.wait_stream(stream)
    for value in batch.values():
        if isinstance(value, torch.Tensor):
            value.record_stream(compute)  # or the allocator could reuse it while the model still reads it
    return batch
