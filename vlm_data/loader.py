"""The tuned path: a rank's part of the schedule, through worker processes, to finished batches on a device."""

import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import Any

import numpy as np
import torch

from vlm_data.batch import Batch
from vlm_data.bundles import Bundled
from vlm_data.device import finish_on, require_float
from vlm_data.draft import Draft
from vlm_data.errors import DataError, require_positive
from vlm_data.faults import ErrorBudget
from vlm_data.fingerprint import as_json, differences
from vlm_data.meeting import Meeting
from vlm_data.mixture import Mixture, Share, Source
from vlm_data.objective import count_items
from vlm_data.planner import Batching, Plan, Planner
from vlm_data.pool import Workers, default_workers, mapped
from vlm_data.ranks import Group, Ranks, has_group, launched_world_size, resolve_ranks
from vlm_data.read_ahead import ReadAhead, default_run
from vlm_data.state import Leg, State
from vlm_data.tally import HasStats, Tally
from vlm_data.workers import Drafter, Orders

logger = logging.getLogger("vlm_data")


class Loader(HasStats):
    """Padded batches or packed rows, ready for `model(**batch)`.

    A plain iterable and not a DataLoader, so that frameworks do not shard or slice it again. A full pass moves
    to the next epoch. `iter()` restarts the current one, so a peek loses nothing; only a position from
    `load_state_dict` holds, until a batch is taken.

    Args:
        batch_size: samples in a padded batch. With `group_by_length` they are of like length.
        max_tokens: the most tokens in a packed row. With `pad_rows` every row has just so many.
        max_patches: the most rows of pixels, of images and videos together, in a packed row.
        locality: how many neighbouring records the shuffle keeps on one rank, to be read in one request. Default: for
            remote shards 16 to 128, by their records' size, and otherwise 1, which is a full shuffle.
        num_workers: processes that read and decode. Default: this rank's share of the cores, at most 8; for
            windows of text alone, none.
        device: where batches arrive. Pixels go to a GPU as uint8 and are normalised there.
        dtype: of the pixels.
        rank, world_size: the data-parallel ones. Default: those of `group`, or else torch.distributed's.
        group: the data-parallel process group or device mesh.
        accumulate: batches to an optimizer step. Divide each loss by it, in a short last window too.
        dummy_media: as in `Collator`.
    """

    def __init__(
        self,
        dataset: Source | Mixture,
        *,
        batch_size: int | None = None,
        group_by_length: bool = False,
        max_tokens: int | None = None,
        max_patches: int | None = None,
        pad_rows: bool = False,
        shuffle: bool = True,
        locality: int | None = None,
        seed: int = 0,
        num_workers: int | None = None,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        rank: int | None = None,
        world_size: int | None = None,
        group: Group | None = None,
        accumulate: int = 1,
        dummy_media: bool | None = None,
        multiprocessing_context: BaseContext | str | None = None,
    ) -> None:
        require_float(dtype)
        if pad_rows and max_tokens is None:
            raise ValueError("pad_rows pads packed rows, and needs max_tokens.")
        if group is not None and (rank, world_size) != (None, None):
            raise ValueError("Give group, or rank and world_size, but not both.")
        require_positive(accumulate=accumulate)

        self.dataset, self.accumulate = dataset, int(accumulate)
        self._tally = Tally()
        self._mixture = Mixture.of(dataset)
        is_remote = any(self._mixture.fetchers)
        if locality is None:
            locality = default_run(self._mixture) if shuffle else 1
        self._batching = Batching(
            batch_size, max_tokens, max_patches, group_by_length, shuffle, operator.index(seed), dummy_media, locality
        )
        if num_workers is None:
            num_workers = default_workers() if len(self._mixture.windows) < len(self._mixture.sources) else 0
        self._workers = Workers(num_workers, multiprocessing_context)
        self._planner = Planner(self._mixture, self._batching, self._workers)
        self._pad_rows, self._device, self._dtype = pad_rows, torch.device(device), dtype
        self._given_ranks = self._asked_ranks = rank, world_size, group
        self._trainers_accumulate: int | None = None
        self._around: Callable[[Iterator[Batch]], Iterator[Batch]] = iter
        self._orders = Orders(max_tokens is not None, ReadAhead(self._mixture, locality) if is_remote else iter)
        self._budget = ErrorBudget()
        self._pool: tuple[Drafter, Iterable[Draft | DataError]] | None = None
        self._ranks: Ranks | None = None
        self._epoch, self._is_restored, self._passes = 0, False, 0
        self._legs: list[Leg] = []
        self._epoch_planner: Planner | None = None  # for a restored epoch, whose tables may be older
        if has_group() and resolve_ranks(*self._asked_ranks).world_size > 1:
            self._start()  # all ranks are here now, which is not so where a script prints len(loader) on one

    @property
    def epoch(self) -> int:
        """The one under way, or after its last batch the next."""
        return self._epoch

    @property
    def step(self) -> int:
        """How many of this epoch's batches have been handed out."""
        return sum(leg.steps for leg in self._legs)

    @property
    def mix(self) -> dict[int | str, Share]:
        """Each source's part of this epoch."""
        world_size = self._start().world_size
        return self._current_planner.mix(self._epoch, world_size)

    @property
    def batch_size(self) -> int | None:
        """None for packed rows."""
        return self._batching.batch_size

    def attach(
        self,
        device: torch.device | None,
        ranks: tuple[int, int],
        accumulate: int | None = None,
        around: Callable[[Iterator[Batch]], Iterator[Batch]] | None = None,
    ) -> None:
        """For integrations: take a trainer's device, data-parallel rank and world size, and accumulation count.

        Ranks that the user gave stand. Each pass goes through `around`.
        """
        if self._given_ranks == (None, None, None):
            self._asked_ranks = self._given_ranks if ranks[1] == launched_world_size() else (*ranks, None)
        if device is not None and device != self._device:
            self._device, self._pool = device, None
        if accumulate is not None:
            if self.accumulate not in (self._trainers_accumulate or 1, accumulate):
                raise ValueError(f"The Loader has accumulate={self.accumulate} and the trainer {accumulate}.")
            if self._is_restored:
                self._check_window(self._legs, self.accumulate, accumulate)
            elif self._trainers_accumulate is None:
                self._legs = []  # a peek from before training
            self.accumulate = self._trainers_accumulate = accumulate
        self._around = around or self._around

    def set_epoch(self, epoch: int) -> None:
        """An earlier epoch is ignored while a restored position holds: trainers call this as they resume."""
        if epoch > self._epoch or (0 <= epoch < self._epoch and not self._is_restored):
            self._enter_epoch(operator.index(epoch))

    def state_dict(self, *, whole_windows: bool = False) -> dict[str, Any]:
        """The position after the last batch handed out. It is plain JSON, and the same on all ranks.

        With `whole_windows` it is the one after the last optimizer step, since checkpoints hold no gradients.
        """
        self._start()
        planner, legs = self._current_planner, self._legs
        if whole_windows and legs:
            *legs, (world_size, steps) = legs
            legs += [Leg(world_size, steps - steps % self.accumulate)] if steps >= self.accumulate else []
        return as_json(State(self._epoch, legs, self.accumulate, planner.identity, planner.tables))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a position, at any world size and worker count."""
        saved = State.read(state, self._planner.identity)
        world_size = self._start().world_size
        self._check_window(saved.legs, saved.accumulate, self.accumulate)
        self._epoch_planner = self._planner.with_tables(saved.tables, world_size) if saved.legs else None
        self._epoch, self._legs, self._is_restored = saved.epoch, saved.legs, True
        self._passes += 1

    def __len__(self) -> int:
        """The same in every epoch, except one that was begun at another world size or on other tables."""
        world_size = self._start().world_size
        *earlier, _ = legs = _going_on(self._legs, world_size)
        if not earlier:
            return self._current_planner.steps(world_size)
        return sum(leg.steps for leg in earlier) + self._current_planner.plan(self._epoch, legs).steps

    def __iter__(self) -> Iterator[Batch]:
        return self._around(self._tally.counting(self._pass(), self._batching.max_tokens))

    def _pass(self) -> Iterator[Batch]:
        rank, world_size, _ = self._start()
        self._passes += 1
        this_pass, epoch = self._passes, self._epoch
        *earlier, (_, first_step) = legs = _going_on(self._legs if self._is_restored else [], world_size)
        plan = self._current_planner.plan(epoch, legs)
        plan.slots_after(first_step)  # refuses a position past the end
        self._budget.advance = self._current_planner.errors_in_advance(world_size)
        if len(self._mixture.sources) > 1 and rank == 0 and logger.isEnabledFor(logging.INFO):
            for name, share in self.mix.items():
                logger.info("Epoch %d, source %r: %s.", epoch, name, share)

        drafts = self._drafts(plan, rank, epoch, first_step)
        for step, batch in enumerate(finish_on(self._device, self._dtype, drafts), first_step + 1):
            batch.ends_window = step % self.accumulate == 0 or step == plan.steps
            self._legs, self._is_restored = [*earlier, Leg(world_size, step)], False
            if step == plan.steps:
                self._enter_epoch(epoch + 1)  # now, since trainers stop at len() and never come back
                yield batch
                return
            yield batch
            if self._passes != this_pass or self._epoch != epoch:
                raise RuntimeError("A newer pass, epoch or state has taken over this Loader. Call iter() again.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None}

    @property
    def _current_planner(self) -> Planner:
        return self._epoch_planner or self._planner

    def _check_window(self, legs: list[Leg], before: int, now: int) -> None:
        if legs and before != now and _going_on(legs, self._start().world_size)[-1].steps % now:
            raise ValueError(f"accumulate is {before} there and {now} here, which cuts a window.")

    def _enter_epoch(self, epoch: int) -> None:
        self._epoch, self._legs, self._is_restored, self._epoch_planner = epoch, [], False, None

    def _start(self) -> Ranks:
        """Open the tables. Ranks are read at each use, since a Loader may be made before torch.distributed starts."""
        ranks = resolve_ranks(*self._asked_ranks)
        if ranks != self._ranks:
            if len(ranks.members) > 1:
                self._meet(ranks)
            else:
                self._planner.costs(ranks.world_size)
            self._ranks, self._pool = ranks, None
            if not self._is_restored:
                self._legs = []  # a peek from before the processes started
        return ranks

    def _meet(self, ranks: Ranks) -> None:
        with Meeting(ranks) as meeting:
            settings = self._planner.identity | {"accumulate": self.accumulate}
            if found := differences(meeting.first_ranks("settings", settings), settings):
                raise ValueError(f"Rank 0 has other data or settings than rank {ranks.rank}: {found}.")
            self._planner.costs(ranks.world_size)
            # A flaky record can leave two versions in a shared cache. Rank 0's counts, if this rank has it.
            tables = meeting.first_ranks("tables", self._planner.tables)
            self._planner = self._planner.with_tables(tables, ranks.world_size)

    def _drafts(self, plan: Plan, rank: int, epoch: int, first_step: int) -> Iterator[Draft | DataError]:
        """This rank's drafts, each told what its loss is divided by."""
        drafter, drafts = self._pool = self._pool or self._make_pool(plan.world_size)
        self._orders.start(plan, rank, epoch, first_step)
        window = plan.world_size * self.accumulate
        items = 0.0
        try:
            for step, draft in enumerate(drafts, first_step):
                if isinstance(draft, Draft):
                    if window == 1:
                        items = draft.items
                    elif step == first_step or step % self.accumulate == 0:
                        first = step // self.accumulate * window
                        slots = plan.slots(first, first + window)
                        if plan.costs is None:
                            supervised = np.array(list(map(drafter.supervised, plan.records_in(slots).tolist())))
                        else:
                            supervised = plan.costs["supervised"][slots]
                        items = count_items(self._mixture.objective, supervised)
                    draft.divide_loss_by(max(items, 1) / window)
                    self._budget.spend(draft.skipped, draft.allowance)
                yield draft
        except RuntimeError:
            self._pool = None  # a worker may have died, and the next pass needs new ones
            raise

    def _make_pool(self, world_size: int) -> tuple[Drafter, Iterable[Draft | DataError]]:
        planner, batching = self._planner, self._batching
        kinds = planner.allowed_kinds(world_size)
        length = batching.max_tokens if self._pad_rows else None
        drafter = Drafter(
            self._mixture, planner.room(world_size), planner.dummies(world_size), kinds, length, batching.seed
        )
        workers = self._workers.at_most(self._current_planner.steps(world_size))
        options = {"persistent_workers": workers.number > 0, "pin_memory": self._device.type == "cuda"}
        return drafter, (Bundled if workers.number else mapped)(drafter, self._orders, workers, **options)


def _going_on(legs: list[Leg], world_size: int) -> list[Leg]:
    """With a new last leg, unless the last is at `world_size`."""
    return legs if legs and legs[-1].world_size == world_size else [*legs, Leg(world_size, 0)]
