"""Accelerate, with or without DeepSpeed. `accelerator.prepare` leaves a Loader alone, so this does its part."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from vlm_data.batch import Batch
from vlm_data.loader import Loader
from vlm_data.ranks import resolve_ranks

if TYPE_CHECKING:
    from accelerate import Accelerator

_MICRO_BATCH = "train_micro_batch_size_per_gpu"


def prepare(accelerator: "Accelerator", loader: Loader) -> Loader:
    """Give `loader` its device, ranks and accumulation count, register its state, and return it.

    With DeepSpeed, call this before `accelerator.prepare`, which needs the micro-batch size.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"This takes a vlm_data.Loader. Give a {type(loader).__name__} to accelerator.prepare.")
    config = _deepspeed_config(accelerator)
    if config.get(_MICRO_BATCH) == "auto":
        config[_MICRO_BATCH] = loader.batch_size or 1
    accelerator.register_for_checkpointing(_Link(accelerator, loader))
    return loader


def data_parallel_ranks(accelerator: "Accelerator") -> tuple[int, int]:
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

    def __init__(self, accelerator: "Accelerator", loader: Loader) -> None:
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
        device = accelerator.device if accelerator.device_placement else None
        self._loader.attach(device, data_parallel_ranks(accelerator), accumulate, self._mark_windows)

    def _mark_windows(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """`accelerator.accumulate` adds one to `step`, and syncs where the accumulation count divides it."""
        self._attach()  # the count may have changed
        accelerator, loader = self._accelerator, self._loader
        before = accelerator.step
        try:
            for batch in batches:
                accelerator.step = loader.accumulate - 1 if batch.ends_window else 0
                yield batch
        finally:
            accelerator.step = before  # this may have been an evaluation within a training step


def _deepspeed_config(accelerator: "Accelerator") -> dict[str, Any]:
    plugin = accelerator.deepspeed_plugin
    config: dict[str, Any] = {} if plugin is None else plugin.deepspeed_config
    return config
