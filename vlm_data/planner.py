"""From a mixture and a Loader's settings to an epoch's batches, by way of the cost tables and the schedule."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from vlm_data.buffers import release_freed_memory
from vlm_data.datasets import ConversationDataset
from vlm_data.draft import FILLER_LENGTH
from vlm_data.errors import require_positive
from vlm_data.fingerprint import as_json
from vlm_data.fitting import LengthLimit
from vlm_data.index import Index
from vlm_data.mixture import Mixture, OpenSource, Share
from vlm_data.pool import Workers
from vlm_data.sample import BOTH_KINDS, KIND_CODES, Tokens
from vlm_data.schedule import Schedule
from vlm_data.schedule.arrays import Batches, Costs, Integers
from vlm_data.schedule.draw import Draw
from vlm_data.schedule.locality import Locality
from vlm_data.schedule.packing import Room
from vlm_data.state import Leg


@dataclass(frozen=True)
class Batching:
    """The settings that decide a plan."""

    batch_size: int | None
    max_tokens: int | None
    max_patches: int | None
    group_by_length: bool
    shuffle: bool
    seed: int
    dummy_media: bool | None
    locality: int = 1  # which is a full shuffle

    def __post_init__(self) -> None:
        if (self.batch_size is None) == (self.max_tokens is None):
            raise ValueError("Give either batch_size, for padded batches, or max_tokens, for packed rows.")
        sizes = {name: getattr(self, name) for name in ("batch_size", "max_tokens", "max_patches", "locality")}
        require_positive(**{name: size for name, size in sizes.items() if size is not None})
        if self.max_tokens is None and self.max_patches is not None:
            raise ValueError("max_patches is a limit on packed rows, and needs max_tokens.")
        if self.batch_size is None and self.group_by_length:
            raise ValueError("group_by_length needs batch_size. Packed rows have no padding to save.")
        if self.locality > 1 and not self.shuffle:
            raise ValueError("locality is a kind of shuffle, and cannot apply with shuffle=False.")

    def has_dummy(self, world_size: int) -> bool:
        return world_size > 1 if self.dummy_media is None else self.dummy_media

    def room(self, dummies: Sequence[Tokens]) -> Room | None:
        if self.max_tokens is None:
            return None
        tokens, patches = int(self.max_tokens), self.max_patches
        if tokens < (least := sum(len(dummy.ids) for dummy in dummies) + FILLER_LENGTH):
            raise ValueError(f"max_tokens is {tokens}, and a row must hold {least} at least.")
        if (least := sum(dummy.patches for dummy in dummies)) > (patches or least):
            raise ValueError(f"max_patches is {patches}, and the smallest media that a row needs have {least}.")
        # A row with one kind of media still needs the other's dummy, so every row leaves room for that.
        for dummy in dummies[1:]:
            tokens, patches = tokens - len(dummy.ids), patches and patches - dummy.patches
        return Room(tokens, patches, len(dummies[0].ids) if dummies else 0)


class Plan(NamedTuple):
    """The batches of a leg, for all its ranks."""

    batches: Batches  # of slots
    world_size: int
    records: Integers | None  # in each slot, if not its own number
    costs: Costs | None  # of each slot

    @property
    def steps(self) -> int:
        return self.batches.total // self.world_size

    def slots(self, start: int, stop: int) -> Integers:
        """Of a run of batches."""
        return self.batches.samples[self.batches.bounds[start] : self.batches.bounds[min(stop, self.batches.total)]]

    def slots_after(self, steps: int) -> Integers:
        if steps >= self.steps:
            raise ValueError(f"The saved state has taken {steps} steps of {self.steps}, so it is damaged.")
        return self.slots(steps * self.world_size, self.batches.total)

    def records_in(self, slots: Integers) -> Integers:
        return slots if self.records is None else self.records[slots]


def row_limit(dataset: OpenSource, room: Room | None) -> LengthLimit:
    """What a sample is fitted to."""
    limit = dataset.limit if room is None else dataset.limit.within(room.tokens - room.dummy, "max_tokens")
    return replace(limit, max_patches=(room and room.patches) or sys.maxsize)


def room_before_indexing(mixture: Mixture, batching: Batching, world_size: int = 1) -> Room | None:
    """As if the data had one kind of media. A row that is too short for that, or for a window, is refused."""
    room = batching.room(mixture.batcher.dummies(batching.has_dummy(world_size), both_kinds=False))
    for source in mixture.windows:
        source.costs(row_limit(source, room))
    return room


class CostTables(Protocol):
    @property
    def digests(self) -> dict[str, str]: ...

    def costs(self, limit: LengthLimit | None = None) -> Costs: ...


class Planner:
    def __init__(
        self, mixture: Mixture, batching: Batching, workers: Workers, indexes: Sequence[CostTables] = ()
    ) -> None:
        """`indexes` stand in for the sources' own."""
        self._mixture, self._batching, self._workers = mixture, batching, workers
        self._sources = list(mixture.sources.values())
        self._indexes = indexes or [
            Index(data, workers) if isinstance(data, ConversationDataset) else data for data in self._sources
        ]
        self._costs: dict[Room | None, Costs] = {}
        self._schedules: dict[int, Schedule] = {}
        self._last_plan: dict[tuple[object, ...], Plan] = {}

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What decides the plans, besides tables and world size, as JSON. Where sources differ, it lists them."""
        settings = asdict(self._batching)
        settings |= {name: getattr(self._mixture, name) for name in ("weights", "by", "epoch_size")}
        limits = ("max_length", "overflow", "min_media_fraction")
        by_source = [data.identity | {name: getattr(data.limit, name) for name in limits} for data in self._sources]
        for name in {name: None for source in by_source for name in source}:
            values = [source.get(name) for source in by_source]
            settings[name] = values[0] if values.count(values[0]) == len(values) else values
        return as_json(settings)

    @property
    def tables(self) -> list[dict[str, str]]:
        """The digests of each source's cost tables."""
        return [dict(index.digests) for index in self._indexes]

    def with_tables(self, tables: Sequence[Mapping[str, str]], world_size: int) -> Planner:
        """A planner on the tables that a saved state or another rank names, which is this one if they are its own."""
        pairs = zip(self.tables, tables, strict=True)
        agrees = all(ours.get(name, digest) == digest for ours, theirs in pairs for name, digest in theirs.items())
        planner = self if agrees else Planner(self._mixture, self._batching, self._workers)
        for index, digests in zip(planner._indexes, tables, strict=True):
            index.digests.update(digests)
        planner.costs(world_size)
        return planner

    def dummies(self, world_size: int) -> tuple[Tokens, ...]:
        """Only data with both images and videos makes every batch call the vision tower for each."""
        wanted = self._batching.has_dummy(world_size)
        return self._mixture.batcher.dummies(wanted, both_kinds=wanted and self._kinds == BOTH_KINDS)

    def allowed_kinds(self, world_size: int) -> int:
        """The kinds of media that the dummies allow for. A record that was unreadable at indexing may have another."""
        for_both = self._mixture.batcher.dummies(self._batching.has_dummy(world_size))
        return BOTH_KINDS if len(self.dummies(world_size)) == len(for_both) else self._kinds or KIND_CODES["image"]

    def room(self, world_size: int) -> Room | None:
        return self._batching.room(self.dummies(world_size)) if self._batching.max_tokens else None

    def costs(self, world_size: int) -> Costs | None:
        """Of all records. This is what opens or builds the tables, and one rank's plain batches do without."""
        batching = self._batching
        if world_size == 1 and batching.batch_size and not batching.group_by_length and not self._mixture.weighs_tokens:
            return None
        self._draw  # noqa: B018 (it may need a table of its own)
        return self._fitted_costs(self.room(world_size))

    def errors_in_advance(self, world_size: int) -> float:
        """A rank's share of the error budget, and the bad records that indexing has already let pass."""
        costs = self.costs(world_size)
        known = 0 if costs is None else len(costs) - np.count_nonzero(costs["tokens"])
        return known + sum((source.error_budget or 0) * len(source) for source in self._sources) / world_size

    def steps(self, world_size: int) -> int:
        return self._schedule(world_size).steps

    def plan(self, epoch: int, legs: Sequence[Leg]) -> Plan:
        """The plan of the last leg. The earlier ones are planned again, to learn what they left."""
        key = (epoch, *legs[:-1], legs[-1].world_size)
        if key not in self._last_plan:
            self._last_plan.clear()
            records, left = self._draw.records(epoch), None
            near = self._locality(records)
            for world_size, steps in legs:
                schedule, costs = self._schedule(world_size), self.costs(world_size)
                costs = costs if costs is None or records is None else costs.take(records)
                batches = (
                    schedule.plan(epoch, costs, near) if left is None else schedule.plan_rest(left, epoch, costs, near)
                )
                plan = Plan(batches, world_size, records, costs)
                left = plan.slots_after(steps)
            self._last_plan[key] = plan
            release_freed_memory()
        return self._last_plan[key]

    def mix(self, epoch: int, world_size: int) -> dict[int | str, Share]:
        token_shares: list[float | None] = [None] * len(self._counts)
        if (costs := self.costs(world_size)) is not None:
            records = self._draw.records(epoch)
            sums = _sums(costs["tokens"] if records is None else costs["tokens"][records], self._counts)
            token_shares = [total / max(sum(sums), 1) for total in sums]
        sources = zip(self._mixture.sources, self._mixture.sizes, self._counts, token_shares, strict=True)
        return {
            name: Share(count, count / size, count / len(self._mixture), share) for name, size, count, share in sources
        }

    def _fitted_costs(self, room: Room | None) -> Costs:
        if room not in self._costs:
            pairs = zip(self._sources, self._indexes, strict=True)
            tables = [index.costs(row_limit(source, room)) for source, index in pairs]
            self._costs[room] = tables[0] if len(tables) == 1 else np.concatenate(tables)  # one stays memory-mapped
        return self._costs[room]

    @cached_property
    def _kinds(self) -> int:
        """The sum of the codes of the kinds of media in the data."""
        return int(np.bitwise_or.reduce([np.bitwise_or.reduce(index.costs()["kinds"]) for index in self._indexes]))

    @cached_property
    def _counts(self) -> list[int]:
        """From one rank's costs, as is the draw: what is drawn must not depend on the world size."""
        if not self._mixture.weighs_tokens:
            return self._mixture.counts(None)
        sums = _sums(self._fitted_costs(self.room(1))["tokens"], self._mixture.sizes)
        return self._mixture.counts([total / size for total, size in zip(sums, self._mixture.sizes, strict=True)])

    @cached_property
    def _draw(self) -> Draw:
        by_length = self._counts != self._mixture.sizes and (self._batching.max_tokens or self._mixture.weighs_tokens)
        costs = self._fitted_costs(self.room(1)) if by_length else None
        return Draw(self._mixture.sizes, self._counts, self._batching.seed, costs)

    def _locality(self, records: Integers | None) -> Locality | None:
        if (run := self._batching.locality) == 1:
            return None
        sources, places = self._mixture.places(np.arange(self._draw.size) if records is None else records)
        runs = np.zeros(len(self._sources) + 1, np.int64)
        np.maximum.at(runs, sources + 1, places // run + 1)
        return Locality(int(run), (runs.cumsum()[sources] + places // run).astype(np.int32))

    def _schedule(self, world_size: int) -> Schedule:
        if world_size not in self._schedules:
            batching, room, costs = self._batching, self.room(world_size), self.costs(world_size)
            self._schedules[world_size] = Schedule(
                self._draw.size,
                room or int(batching.batch_size or 0),
                world_size,
                batching.shuffle,
                batching.seed,
                batching.group_by_length,
                None if room is None or costs is None else self._draw.ceiling(costs, room.dummy),
                self._locality(self._draw.records(0)) if room and batching.locality > 1 else None,
            )
        return self._schedules[world_size]


def _sums(values: Integers, lengths: Sequence[int]) -> list[int]:
    return [int(part.sum(dtype=np.int64)) for part in np.split(values, np.cumsum(lengths)[:-1])]
