"""A LightningDataModule, and Fabric. What happens during `fit` is in `lightning_hooks`."""

from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule

from vlm_data.integrations.lightning_hooks import Hooks, attach, for_lightning
from vlm_data.loader import Loader
from vlm_data.mixture import Mixture, Source

Data = Source | Mixture


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Loaders that take their ranks, device and accumulation count from the trainer.

    Args:
        train, validation, test: what `Loader` takes. Only `train` is shuffled.
        options: `Loader`'s keywords, such as `max_tokens` or `batch_size`.
    """

    def __init__(
        self, train: Data | None = None, validation: Data | None = None, test: Data | None = None, **options: Any
    ) -> None:
        super().__init__()
        in_order: dict[str, Any] = options | {"shuffle": False, "accumulate": 1}
        self.train_loader = None if train is None else Loader(train, **options)
        self.val_loader = None if validation is None else Loader(validation, **in_order)
        self.test_loader = None if test is None else Loader(test, **in_order)

    def setup(self, stage: str) -> None:
        """The entry point's callback is missing where a trainer's list was replaced, or an install is out of date."""
        if self.trainer is not None and not any(isinstance(callback, Hooks) for callback in self.trainer.callbacks):
            self.trainer.callbacks.insert(0, for_lightning())

    def train_dataloader(self) -> Loader:
        if self.train_loader is None:
            raise ValueError("This DataModule was given no training data.")
        return self._attached(self.train_loader)

    def val_dataloader(self) -> Loader | list[Loader]:
        return [] if self.val_loader is None else self._attached(self.val_loader)

    def test_dataloader(self) -> Loader | list[Loader]:
        return [] if self.test_loader is None else self._attached(self.test_loader)

    def _attached(self, loader: Loader) -> Loader:
        if self.trainer is not None:
            attach(self.trainer.strategy, loader)
        return loader


def prepare(fabric: Fabric, loader: Loader) -> Loader:
    """In place of `fabric.setup_dataloaders`, after `launch`: give `loader` its device and ranks, and return it."""
    attach(fabric.strategy, loader)
    return loader
