"""What a Loader's workers do: from record numbers to a draft."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from vlm_data.datasets import ConversationDataset
from vlm_data.draft import Draft
from vlm_data.errors import DataError, passing_bad_record
from vlm_data.fitting import LengthLimit
from vlm_data.layout import Layout
from vlm_data.mixture import Mixture, OpenSource
from vlm_data.planner import Plan, row_limit
from vlm_data.sample import Sample, Tokens
from vlm_data.schedule.packing import Room
from vlm_data.text.source import WindowSource

_REBUILD = "Run `vlm-data index --rebuild`."


class Order(NamedTuple):
    """One batch. Workers keep no state, so this is all that they know of the schedule."""

    epoch: int
    slots: list[int]
    records: list[int]
    planned: list[tuple[int, ...]]  # the costs of a packed row's samples


class Orders:
    """A rank's part of a plan. It outlives a pass, as the workers do, so each pass starts it anew."""

    def __init__(self, is_packed: bool, ahead: Callable[[Iterator[Order]], Iterator[Order]]) -> None:
        self._is_packed, self._ahead = is_packed, ahead

    def start(self, plan: Plan, rank: int, epoch: int, step: int) -> None:
        self._pass = plan, epoch, step * plan.world_size + rank

    def __iter__(self) -> Iterator[Order]:
        return self._ahead(self._orders())

    def _orders(self) -> Iterator[Order]:
        plan, epoch, first = self._pass
        for number in range(first, plan.batches.total, plan.world_size):
            slots = plan.slots(number, number + 1)
            planned = plan.costs[slots].tolist() if self._is_packed and plan.costs is not None else []
            yield Order(epoch, slots.tolist(), plan.records_in(slots).tolist(), planned)


class Drafter:
    def __init__(
        self,
        mixture: Mixture,
        room: Room | None,
        dummies: tuple[Tokens, ...],
        kinds: int,
        length: int | None,
        seed: int,
    ) -> None:
        """`kinds` are the kinds of media that a sample may have. A packed row is padded to `length`."""
        self._batcher, self._room, self._dummies, self._kinds = mixture.batcher, room, dummies, kinds
        has_documents = any(source.dataset.document_ends for source in mixture.windows)
        self._layout = Layout(
            "padded" if room is None else "packed", length, bool(mixture.windows), has_documents, mixture.objective
        )
        self._seed = seed
        is_plain = len(mixture.sources) == len(mixture.windows) == 1 and not (room or dummies or has_documents)
        self._plain_windows = mixture.windows[0] if is_plain else None
        self._mixture, self._limits = mixture, {source: row_limit(source, room) for source in mixture.sources.values()}

    def __call__(self, order: Order) -> Draft | DataError:
        if self._plain_windows is not None:
            return self._plain_windows.draft(order.records)
        try:
            samples = []
            for slot, record in zip(order.slots, order.records, strict=True):
                source, limit, index = self._locate(record)
                sample = source.sample(index, limit, (self._seed, order.epoch, slot))
                if any(side.tokens.kinds & ~self._kinds for side in sample.sides):
                    # This rank alone would call the vision tower twice.
                    assert isinstance(source, ConversationDataset)
                    cause = f"no record with its kind of media could be read when the data was indexed. {_REBUILD}"
                    sample = source.skip(DataError(cause, sample.origin))
                samples.append(sample)
            if self._room is not None and not self._room.holds(*_size(samples)[:2]):
                samples = list(map(self._as_planned, samples, order.records, order.planned, strict=True))
            return self._batcher.draft(samples, self._layout, self._dummies)
        except DataError as error:
            return error  # if raised, torch would bury the message in a worker's traceback

    def supervised(self, record: int) -> int:
        source, limit, index = self._locate(record)
        if isinstance(source, WindowSource):
            return source.supervised(index)
        with passing_bad_record():
            return sum(side.tokens.supervised for side in source.read(index, limit).sides)
        return 0

    def _locate(self, record: int) -> tuple[OpenSource, LengthLimit, int]:
        source, index = self._mixture.locate(record)
        return source, self._limits[source], index

    def _as_planned(self, sample: Sample, record: int, planned: tuple[int, ...]) -> Sample:
        """A row is over its limit only if media changed after indexing. Shrink what has outgrown its place."""
        assert self._room is not None
        tokens, supervised, patches, *_ = planned
        source, limit, index = self._locate(record)
        limit = limit.within(tokens or 1, "its length when it was indexed")
        if self._room.patches is not None:
            limit = replace(limit, max_patches=patches)
        now = _size([sample])
        fits = now.tokens <= tokens and now.patches <= limit.max_patches and bool(now.patches) == bool(patches)
        if fits or sample.error is not None or isinstance(source, WindowSource):
            return sample
        try:
            shrunk = source.read(index, limit)
        except DataError:
            pass
        else:
            if (size := _size([shrunk])).supervised == supervised and bool(size.patches) == bool(patches):
                fitted = (*{*sample.fitted, "shrunk"},)
                return replace(shrunk, fitted=fitted, augment=sample.augment, error_budget=sample.error_budget)
        then = f"had {tokens:,}" if tokens else "could not be read"
        cause = f"it has {now.tokens:,} tokens but {then} when it was indexed, and no longer fits its row."
        return source.skip(DataError(f"{cause} {_REBUILD}", sample.origin))


class _Size(NamedTuple):
    tokens: int
    patches: int
    supervised: int


def _size(samples: list[Sample]) -> _Size:
    sides = [side.tokens for sample in samples for side in sample.sides]
    tokens, patches = sum([len(side.ids) for side in sides]), sum([side.patches for side in sides])
    return _Size(tokens, patches, sum([side.supervised for side in sides]))
