"""The callback that Lightning adds to its trainers, through an entry point. Without a Loader it does nothing.

Every Lightning program imports this module, so it imports none of the library.
"""

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from vlm_data.loader import Loader


def attach(strategy: Any, loader: Loader, accumulate: int | None = None) -> None:
    ranks = getattr(strategy, "distributed_sampler_kwargs", None) or {"rank": 0, "num_replicas": 1}
    loader.attach(strategy.root_device, (ranks["rank"], ranks["num_replicas"]), accumulate)


class _Settled(NamedTuple):
    """The fit loop, with its loaders' positions, just after an optimizer step."""

    global_step: int
    fit_loop: dict[str, Any]


class Hooks:
    def __init__(self) -> None:
        self._settled: _Settled | None = None
        self._lengths: list[int] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._settled, self._lengths = None, []

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if loop := (checkpoint.get("loops") or {}).get("fit_loop"):
            self._settled = _Settled(checkpoint.get("global_step", 0), loop)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if loaders := _loaders_in(trainer.train_dataloader):
            # Lightning leaves this out where `estimated_stepping_batches` has set the loaders up early.
            trainer.fit_loop._load_combined_loader_states()
            self.on_train_epoch_start(trainer, pl_module)  # and this in a resumed epoch
            for loader in loaders if trainer.fit_loop.restarting else ():
                _check_resumed(trainer, loader)
            if self._settled is None:
                self._settle(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        loaders = _loaders_in(trainer.train_dataloader)
        before = list(map(len, loaders))
        accumulate = trainer.accumulate_grad_batches if pl_module.automatic_optimization else None
        for loader in loaders:
            attach(trainer.strategy, loader, accumulate)
            loader.set_epoch(0 if trainer.overfit_batches else trainer.current_epoch)
        lengths = list(map(len, loaders))
        if loaders and not lengths == before == self._lengths:
            _count_again(trainer.fit_loop)
            _check_length(trainer, min(lengths))
        self._lengths = lengths

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        by_hand = not pl_module.automatic_optimization and getattr(batch, "ends_window", True)
        if self._settled is not None and (by_hand or self._settled.global_step != trainer.global_step):
            self._settle(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Checkpoints hold no gradients, and Lightning counts an epoch that it stops in as done. So go back."""
        if self._lengths and self._settled is not None and self._settled.global_step == trainer.global_step:
            checkpoint["loops"]["fit_loop"] = self._settled.fit_loop

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        _start_evaluation(trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        _start_evaluation(trainer, trainer.test_dataloaders)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        _start_evaluation(trainer, trainer.predict_dataloaders)

    def _settle(self, trainer: Any) -> None:
        if self._lengths:
            self._settled = _Settled(trainer.global_step, _resumable(trainer.fit_loop.state_dict()))


def _resumable(loop: dict[str, Any]) -> dict[str, Any]:
    """Close an epoch after its last batch. Lightning would carry its counts into the next, and cut that short."""
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
    if batches["is_last_batch"]:
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        batches["total"]["completed"] = batches["total"]["processed"]
        for span, counts in epochs.items():
            epochs[span] = dict.fromkeys(counts, counts["started"])
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1  # the loggers' step
    return loop


def _count_again(loop: Any) -> None:
    """Lightning counts batches once, before a loader has its ranks or its position, and would stop at that count."""
    source = loop._data_source.instance
    loop._data_source.instance, loop._combined_loader = loop._combined_loader, None
    loop.setup_data()
    loop._data_source.instance = source


def _check_length(trainer: Any, shortest: int) -> None:
    batches = trainer.num_training_batches
    if shortest < batches:
        raise ValueError("Lightning would cycle a Loader that is shorter than another. Join the data in a Mixture.")
    if trainer.strategy.handles_gradient_accumulation and (extra := batches % trainer.accumulate_grad_batches):
        raise ValueError(
            "This strategy accumulates across the end of an epoch, which would weigh the loss wrongly. "
            f"Set limit_train_batches={batches - extra}, or use Accelerate or HF Trainer."
        )


def _check_resumed(trainer: Any, loader: Loader) -> None:
    """Lightning goes by its own count of batches, to step the optimizer and to end the epoch."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    if batches.current.processed and not loader.step and not batches.is_last_batch:
        raise ValueError("This checkpoint is mid-epoch and has no Loader's position. Load only its weights.")
    if loader.step % (accumulate := trainer.accumulate_grad_batches):
        raise ValueError(f"accumulate_grad_batches={accumulate} would cut a window at the saved batch {loader.step}.")


def _start_evaluation(trainer: Any, dataloaders: object) -> None:
    for loader in _loaders_in(dataloaders):
        counted = len(loader)
        attach(trainer.strategy, loader)
        if len(loader) != counted:
            raise ValueError("Only some ranks are data-parallel here. Use DataModule, or give the Loader their group.")
        loader.set_epoch(0)  # the same draw and augmentation each time


def _loaders_in(dataloaders: object) -> list[Loader]:
    if isinstance(dataloaders, Mapping):
        dataloaders = list(dataloaders.values())
    if isinstance(dataloaders, list | tuple):
        return [loader for part in dataloaders for loader in _loaders_in(part)]
    module = sys.modules.get("vlm_data.loader")
    return [dataloaders] if module is not None and isinstance(dataloaders, module.Loader) else []


def for_lightning() -> Any:
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return _callback("pytorch_lightning")


def _callback(package: str) -> Any:
    return _callback_class(package)()


@cache
def _callback_class(package: str) -> Any:
    """Lightning comes as two packages, each with its own `Callback`. `ddp_spawn` pickles it."""
    members = {"__reduce__": lambda self: (_callback, (package,), vars(self))}
    return type("LoaderCallback", (Hooks, import_module(package).Callback), members)
