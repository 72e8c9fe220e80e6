"""The tuned path: a rank's part of the schedule, through worker processes, to finished batches on a device."""

import os
from collections import Counter
from collections.abc import Iterator
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset

from vlm_data.batch import Batch
from vlm_data.collate import Collator, rank_and_world_size
from vlm_data.datasets import ConversationDataset
from vlm_data.device import finish_on
from vlm_data.draft import Draft
from vlm_data.errors import DataError, require_positive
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
        launched_rank, launched_size = rank_and_world_size()
        world_size = launched_size if world_size is None else world_size
        require_positive(batch_size=batch_size, world_size=world_size)
        if rank is None:
            if world_size not in (1, launched_size):
                raise ValueError(f"world_size={world_size} is not this run's, so rank must be given too.")
            rank = launched_rank if world_size > 1 else 0
        if not 0 <= rank < world_size:
            raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")

        self.dataset = dataset
        self.stats: Counter[str] = Counter()
        self._device, self._dtype = torch.device(device), dtype
        self._batches = _RankBatches(Schedule(len(dataset), batch_size, world_size, shuffle, seed), rank)
        self._passes = 0
        if num_workers is None:
            num_workers = min(_cores_per_rank(), _MOST_DEFAULT_WORKERS, len(self))
        collator = Collator(whole.processor, dummy_media=world_size > 1 if dummy_media is None else dummy_media)
        self._drafts = DataLoader(
            _Drafts(dataset, collator),
            batch_size=None,
            sampler=self._batches,
            collate_fn=_unchanged,
            num_workers=num_workers,
            persistent_workers=num_workers > 0,
            pin_memory=self._device.type == "cuda",
            multiprocessing_context=multiprocessing_context if num_workers else None,
            generator=torch.Generator(),  # or each pass would draw from the training's own random stream
        )

    @property
    def epoch(self) -> int:
        return self._batches.epoch

    def set_epoch(self, epoch: int) -> None:
        self._batches.epoch = epoch

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        self._passes += 1
        this_pass, epoch = self._passes, self.epoch
        for step, batch in enumerate(finish_on(self._device, self._dtype, self._drafts), 1):
            self.stats.update(batch.fitted, samples=len(batch.origins))
            if step == len(self):
                self.set_epoch(epoch + 1)  # now, since trainers stop at len() and never resume the generator
                yield batch
                return
            yield batch
            if self._passes != this_pass:
                raise RuntimeError("A newer pass over this Loader has taken its workers. Make a second Loader.")


class _RankBatches:
    def __init__(self, schedule: Schedule, rank: int) -> None:
        self._schedule, self._rank = schedule, rank
        self.epoch = 0

    def __len__(self) -> int:
        return self._schedule.steps

    def __iter__(self) -> Iterator[list[int]]:
        order = self._schedule.order(self.epoch)
        for step in range(len(self)):
            yield order[self._schedule.span(step, self._rank)].tolist()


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


def _cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
