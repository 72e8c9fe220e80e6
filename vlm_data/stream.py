"""Batches from an iterable that the user made. Its records are not known ahead, so the ranks confer at every step."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import batched, islice
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import DeviceMesh

from vlm_data.batch import Batch
from vlm_data.datasets import ConversationDataset
from vlm_data.device import finish_on, require_float
from vlm_data.draft import Draft
from vlm_data.errors import DataError, Origin, raising, require_positive
from vlm_data.faults import ErrorBudget
from vlm_data.fingerprint import digest_of
from vlm_data.formats.members import with_members
from vlm_data.index.build import cost_of
from vlm_data.layout import Layout
from vlm_data.planner import Batching, row_limit
from vlm_data.pool import Workers, default_workers, mapped
from vlm_data.processor import Processor
from vlm_data.ranks import Group, has_group, resolve_ranks
from vlm_data.sample import Sample, Tokens
from vlm_data.schedule.arrays import COSTS, chance, ranked
from vlm_data.schedule.packing import Room, pack
from vlm_data.sources import Record, Records
from vlm_data.tally import HasStats, Tally

_COMPARED = 64  # records, to see that ranks have different ones


class StreamLoader(HasStats):
    """As `Loader`, for a `webdataset` pipeline, a Hugging Face streaming dataset or any other iterable of records.

    The iterable shuffles, and gives each rank its own records. A pass goes on until every rank's has ended, and a rank
    that has run out gets filler with no loss. There is no `len()` and no saved position.

    Args:
        records: it is iterated in this process. They may be WebDataset samples, decoded or not.
        buffer_size: how many samples are packed at a time.
        options: `ConversationDataset`'s, such as `convert`, `max_length` and `on_error`. The rest are `Loader`'s.
    """

    def __init__(
        self,
        records: Iterable[Any],
        processor: Processor,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        max_patches: int | None = None,
        buffer_size: int = 512,
        seed: int = 0,
        num_workers: int | None = None,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        world_size: int | None = None,
        group: Group | None = None,
        accumulate: int = 1,
        dummy_media: bool | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        **options: Any,
    ) -> None:
        require_float(dtype)
        require_positive(buffer_size=buffer_size, accumulate=accumulate)
        if isinstance(records, str | Path | Mapping):
            raise TypeError(f"records must be an iterable of them, not {type(records).__name__}.")
        if options.get("split_turns"):
            raise ValueError("split_turns counts every record's answers first, which a stream does not allow.")
        if world_size not in (None, 1):
            raise ValueError("world_size may only be 1, for one rank alone. For some of the ranks, give their group.")
        self.records, self.accumulate, self._tally = records, accumulate, Tally()
        self._batching = Batching(batch_size, max_tokens, max_patches, False, True, operator.index(seed), dummy_media)
        self._current = _CurrentRecord()
        self._dataset = ConversationDataset(self._current, processor, **options)
        self._workers = Workers(default_workers() if num_workers is None else num_workers, multiprocessing_context)
        self._buffer_size, self._device, self._dtype = buffer_size, torch.device(device), dtype
        self._group, self._world_size = group.get_group() if isinstance(group, DeviceMesh) else group, world_size
        self._epoch, self._first_records = 0, list[str]()

    def set_epoch(self, epoch: int) -> None:
        """It is passed on to an iterable that has this method, as Hugging Face's do."""
        self._epoch = epoch
        if hasattr(self.records, "set_epoch"):
            self.records.set_epoch(epoch)

    def __iter__(self) -> Iterator[Batch]:
        rank, world_size, _ = resolve_ranks(None, self._world_size, self._group)
        if world_size > 1 and not has_group():
            raise RuntimeError("A StreamLoader's ranks agree on when to stop, so start torch.distributed first.")
        processor, objective = self._dataset.processor, self._dataset.objective
        dummies = processor.dummies(self._batching.has_dummy(world_size))
        room = self._batching.room(dummies)
        drafter = _Drafter(processor, Layout("packed" if room else "padded", objective=objective), dummies)
        budget = ErrorBudget()
        samples = self._samples(rank, room, budget)
        groups = self._rows(samples, room) if room else batched(samples, self._batching.batch_size or 1, strict=False)
        drafts = mapped(drafter, groups, self._workers, pin_memory=self._device.type == "cuda")
        batches = finish_on(self._device, self._dtype, self._in_step(drafts, drafter, world_size, budget))
        yield from self._tally.counting(batches, self._batching.max_tokens)
        self._epoch += 1

    def _samples(self, rank: int, room: Room | None, budget: ErrorBudget) -> Iterator[Sample]:
        limit, self._first_records = row_limit(self._dataset, room), []
        for number, item in enumerate(self.records):
            self._current.item, self._current.number = item, number
            sample = self._dataset.sample(0, limit, (self._batching.seed, self._epoch, rank, number))
            budget.spend([sample.error] if sample.error else [], sample.error_budget or 0)
            if number < _COMPARED:
                self._first_records.append(digest_of([item]))
            yield sample

    def _rows(self, samples: Iterator[Sample], room: Room) -> Iterator[list[Sample]]:
        """The next buffer fills as this one's rows go out, so that no step waits for a whole one."""
        random, work = chance(self._batching.seed, self._epoch), self._dataset.processor.work
        waiting = list(islice(samples, self._buffer_size))
        while waiting:
            costs = np.array([cost_of(sample, work) for sample in waiting], COSTS)
            packed = pack(random.permutation(len(waiting)), costs, room, random)
            order = ranked(packed.reduce(costs["tokens"]))
            emptiest, *rows = ([waiting[at] for at in packed.part(row, row + 1).samples] for row in order)
            waiting = emptiest + list(islice(samples, 0 if rows else self._buffer_size))
            if not rows and len(waiting) == len(emptiest):
                yield emptiest
                return
            for row in random.permutation(len(rows)):
                yield rows[row]
                waiting += islice(samples, len(rows[row]))

    def _in_step(
        self, drafts: Iterable[Draft | DataError], drafter: _Drafter, world_size: int, budget: ErrorBudget
    ) -> Iterator[Draft]:
        """A window at a time. A rank's error reaches the others, who would otherwise wait for it."""
        own, is_first = raising(drafts), True
        while True:
            window, failure = [], None
            try:
                for draft in islice(own, self.accumulate):
                    budget.spend(draft.skipped)
                    window.append(draft)
            except Exception as error:
                failure = error
            first = self._first_records if is_first else []
            reports = [_Report(len(window), sum(draft.items for draft in window), _told(failure), first)] * world_size
            if world_size > 1:
                distributed.all_gather_object(reports, reports[0], self._group)  # has not been run over NCCL
            if failure is not None:
                raise failure
            _check(reports)
            if not (steps := max(report.batches for report in reports)):
                if is_first:
                    raise DataError("the stream gave no records. A generator can be read only once.")
                return
            window += raising(drafter([]) for _ in range(steps - len(window)))
            for draft in window:
                draft.divide_loss_by(max(sum(report.items for report in reports), 1) / world_size / self.accumulate)
                draft.ends_window = draft is window[-1]
                yield draft
            is_first = False


class _Report(NamedTuple):
    batches: int
    items: float
    fault: str | None
    first_records: list[str]


def _told(error: Exception | None) -> str | None:
    """Another library's message may hold a URL's secrets."""
    return None if error is None else str(error) if isinstance(error, DataError) else type(error).__name__


def _check(reports: list[_Report]) -> None:
    for rank, report in enumerate(reports):
        if report.fault is not None:
            raise RuntimeError(f"The stream of rank {rank} failed: {report.fault}")
    firsts = [report.first_records for report in reports]
    if len(firsts) > 1 and firsts[0] and firsts.count(firsts[0]) == len(firsts):
        raise ValueError(
            "Every rank's stream gives the same records. Split it, with webdataset's nodesplitter=split_by_node or "
            "datasets.distributed.split_dataset_by_node."
        )


@dataclass
class _Drafter:
    processor: Processor
    layout: Layout
    dummies: tuple[Tokens, ...]

    def __call__(self, samples: Iterable[Sample]) -> Draft | DataError:
        try:
            return self.processor.draft(list(samples), self.layout, self.dummies)
        except DataError as error:
            return error  # if raised, torch would bury the message in a worker's traceback


class _CurrentRecord(Records):
    """The stream's latest item as a dataset of one, so that it is read as any record is."""

    def __init__(self) -> None:
        self.item: Any = None
        self.number, self.folders = 0, [Path.cwd()]

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> Record:
        key = self.item.get("__key__") if isinstance(self.item, Mapping) else None
        origin = Origin("the stream" if key is None else f"the stream's sample {key}", self.number)
        return with_members(Record(self.item, origin, self.folders[0]))

    def digest(self) -> str:
        return ""
