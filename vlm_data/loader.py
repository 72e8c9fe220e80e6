"""The tuned path: a rank's part of the schedule, through worker processes, to finished batches on a device."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset

from vlm_data.batch import Batch
from vlm_data.collate import Collator
from vlm_data.datasets import ConversationDataset
from vlm_data.device import finish_on
from vlm_data.draft import Draft
from vlm_data.errors import DataError, require_positive
from vlm_data.ranks import cores_per_rank, resolve_ranks
from vlm_data.sample import Sample
from vlm_data.schedule import Schedule

_MOST_DEFAULT_WORKERS = 8


class Loader:
    """Padded batches, ready for `model(**batch)`.

    A plain iterable and not a DataLoader, so that frameworks do not shard or slice it again. A full pass moves
    to the next epoch; `iter()` restarts the current one, so a peek loses nothing.

    Args:
        num_workers: processes that read and decode. Default: this rank's share of the cores, at most 8.
        device: where batches arrive. Pixels go to a GPU as uint8 and are normalised there.
        dtype: of the pixels.
        rank, world_size: default to torch.distributed's.
        dummy_media: as in `Collator`.

    Attributes:
        epoch: the one that the next pass will give.
        stats: the "samples" handed out so far, and how many were "shrunk", "shortened" or "truncated" to fit.
    """

    def __init__(
        self,
        dataset: ConversationDataset | Subset[Sample],
        *,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        num_workers: int | None = None,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        rank: int | None = None,
        world_size: int | None = None,
        dummy_media: bool | None = None,
        multiprocessing_context: BaseContext | str | None = None,
    ) -> None:
        whole: object = dataset
        while isinstance(whole, Subset):
            whole = whole.dataset
        if not isinstance(whole, ConversationDataset):
            raise TypeError(f"Loader takes a ConversationDataset or a Subset of one, not {type(whole).__name__}.")
        if not dtype.is_floating_point:
            raise ValueError(f"dtype must be a floating-point type, not {dtype}.")
        require_positive(batch_size=batch_size)

        self.dataset = dataset
        self.epoch = 0
        self.stats: Counter[str] = Counter()
        self._processor = whole.processor
        self._batch_size, self._shuffle, self._seed = batch_size, shuffle, seed
        self._num_workers, self._context = num_workers, multiprocessing_context
        self._device, self._dtype = torch.device(device), dtype
        self._rank, self._world_size, self._dummy_media = rank, world_size, dummy_media
        self._batches = _RankBatches()
        self._passes = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._schedule()[0].steps

    def __iter__(self) -> Iterator[Batch]:
        self._passes += 1
        this_pass, epoch = self._passes, self.epoch
        schedule, rank = self._schedule()
        self._batches.plan = schedule, rank, epoch
        for step, batch in enumerate(finish_on(self._device, self._dtype, self._drafts), 1):
            self.stats.update(batch.fitted, samples=len(batch.origins))
            if step == schedule.steps:
                self.set_epoch(epoch + 1)  # now, since trainers stop at len() and never resume the generator
                yield batch
                return
            yield batch
            if self._passes != this_pass:
                raise RuntimeError("A newer pass over this Loader has taken its workers. Make a second Loader.")

    def _schedule(self) -> tuple[Schedule, int]:
        """Worked out at each use, since a Loader may be made before torch.distributed starts."""
        rank, world_size = resolve_ranks(self._rank, self._world_size)
        return Schedule(len(self.dataset), self._batch_size, world_size, self._shuffle, self._seed), rank

    @cached_property
    def _drafts(self) -> DataLoader[Draft | DataError]:
        schedule, _ = self._schedule()
        workers = self._num_workers
        if workers is None:
            workers = min(cores_per_rank(), _MOST_DEFAULT_WORKERS, schedule.steps)
        dummy_media = schedule.world_size > 1 if self._dummy_media is None else self._dummy_media
        return DataLoader(
            _Drafts(self.dataset, Collator(self._processor, dummy_media=dummy_media)),
            batch_size=None,
            sampler=self._batches,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=self._device.type == "cuda",
            multiprocessing_context=self._context if workers else None,
            generator=torch.Generator(),  # or each pass would draw from the training's own random stream
        )


class _RankBatches:
    """The sampler. It outlives a pass, as the workers do, so each pass sets its plan."""

    plan: tuple[Schedule, int, int]  # with the rank and the epoch

    def __iter__(self) -> Iterator[list[int]]:
        schedule, rank, epoch = self.plan
        order = schedule.order(epoch)
        for step in range(schedule.steps):
            yield order[schedule.span(step, rank)].tolist()


class _Drafts(Dataset[Draft | DataError]):
    def __init__(self, dataset: Dataset[Sample], collator: Collator) -> None:
        self._dataset, self._collator = dataset, collator

    def __getitem__(self, indices: list[int]) -> Draft | DataError:
        try:
            return self._collator.draft([self._dataset[index] for index in indices])
        except DataError as error:
            return error  # if raised, torch would bury the message in a worker's traceback


def _unchanged(draft: Any) -> Any:
    return draft
