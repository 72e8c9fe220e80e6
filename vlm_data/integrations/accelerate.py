"""Accelerate, with or without DeepSpeed. `accelerator.prepare` leaves a Loader alone, so this does its part."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from vlm_data.batch import Batch
from vlm_data.loader import Loader
from vlm_data.ranks import resolve_ranks

_MICRO_BATCH = "train_micro_batch_size_per_gpu"


def prepare(accelerator: Accelerator, loader: Loader, *, train: bool = True) -> Loader:
    """Give `loader` its device, ranks and accumulation count, register its state, and return it.

    With `train=False`, for evaluation, it gets only its device and ranks.
    With DeepSpeed, call this before `accelerator.prepare`, which needs the micro-batch size.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"This takes a vlm_data.Loader. Give a {type(loader).__name__} to accelerator.prepare.")
    config = _deepspeed_config(accelerator)
    if config.get(_MICRO_BATCH) == "auto":
        config[_MICRO_BATCH] = loader.batch_size or 1
    if train:
        accelerator.register_for_checkpointing(_Link(accelerator, loader))
    else:
        loader.attach(_device(accelerator), data_parallel_ranks(accelerator))
    return loader


def gather(accelerator: Accelerator, tensors: Any, batch: Batch) -> Any:
    """In place of `gather_for_metrics`: all ranks' rows of tensors that have a row for each of `batch`'s.

    Ranks may have different numbers of rows, and filler is left out.
    """
    own = len(batch["input_ids"]) if batch.origins else 0
    rows = accelerator.gather(torch.tensor([own], device=accelerator.device))
    most = max(int(rows.max()), 1)
    is_real = (torch.arange(most, device=rows.device) < rows[:, None]).flatten()

    def gather_rows(tensor: torch.Tensor) -> Any:
        padded = tensor.new_zeros((most, *tensor.shape[1:]))
        padded[: len(tensor)] = tensor[:most]
        return accelerator.gather(padded)[is_real]

    return recursively_apply(gather_rows, tensors)


def data_parallel_ranks(accelerator: Accelerator) -> tuple[int, int]:
    """Neighbouring processes that share a model by tensor parallelism share their batches too."""
    sharing = _deepspeed_config(accelerator).get("tensor_parallel", {}).get("autotp_size") or 1
    if (parallelism := accelerator.parallelism_config) is not None:
        if parallelism.cp_size * parallelism.sp_size > 1:
            raise ValueError("Context and sequence parallelism would cut rows apart from their media. Turn them off.")
        sharing = max(sharing, parallelism.tp_size)
    rank, world_size = accelerator.process_index, accelerator.num_processes
    if accelerator.deepspeed_plugin is not None:  # on CPUs, Accelerate may not know of DeepSpeed's other processes
        rank, world_size, _ = resolve_ranks(None, None, None)
    return rank // sharing, world_size // sharing


class _Link:
    """Keeps a loader and an accelerator in step."""

    def __init__(self, accelerator: Accelerator, loader: Loader) -> None:
        self._accelerator, self._loader = accelerator, loader
        self._attach()

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict(whole_windows=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._attach()
        self._loader.load_state_dict(state)

    def _attach(self) -> None:
        accelerator = self._accelerator
        accumulate = _deepspeed_config(accelerator).get("gradient_accumulation_steps")  # Accelerate obeys this one
        if not isinstance(accumulate, int):
            accumulate = accelerator.gradient_accumulation_steps
        self._loader.attach(_device(accelerator), data_parallel_ranks(accelerator), accumulate, self._mark_windows)

    def _mark_windows(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """`accelerator.accumulate` adds one to `step`, and syncs where the accumulation count divides it."""
        self._attach()  # the count may have changed
        accelerator, accumulate = self._accelerator, self._loader.accumulate
        before, accelerator.step = accelerator.step, 0
        size = skipped = 0
        try:
            for batch in batches:
                size += 1
                if batch.ends_window:  # count what a short window lacks as done
                    accelerator.step += accumulate - size
                    size, skipped = 0, skipped + accumulate - size
                yield batch
        finally:
            if accelerator.step == skipped:  # nothing was trained: an evaluation, within another loader's pass
                accelerator.step = before


def _device(accelerator: Accelerator) -> torch.device | None:
    return accelerator.device if accelerator.device_placement else None


def _deepspeed_config(accelerator: Accelerator) -> dict[str, Any]:
    plugin = accelerator.deepspeed_plugin
    config: dict[str, Any] = {} if plugin is None else plugin.deepspeed_config
    return config
