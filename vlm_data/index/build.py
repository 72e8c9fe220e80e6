"""Measuring records in parallel. All processes that see the same cache share the work, with no message between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from filelock import Timeout

from vlm_data.datasets import ConversationDataset
from vlm_data.errors import DataError, StorageError
from vlm_data.faults import ErrorBudget
from vlm_data.fitting import LengthLimit
from vlm_data.index.store import Store, Table
from vlm_data.pool import FEW_PARTS, Parts, Workers, mapped, tracked
from vlm_data.sample import Sample
from vlm_data.schedule.arrays import COSTS, Costs, Integers
from vlm_data.work import WorkModel

_LARGEST = 2**31 - 1

type Measured = tuple[Costs, list[DataError]]


def measure(dataset: ConversationDataset, limit: LengthLimit | None, indices: Sequence[int]) -> Measured:
    """Costs come from the very code that makes the samples, so they are exact. A bad record's are 0."""
    costs, errors, work = [], [], dataset.processor.work
    for index in indices:
        try:
            costs.append(cost_of(dataset.read(index, limit), work))
        except DataError as error:
            errors.append(error.bare())
            costs.append((0, 0, 0, 0, 0))
            if isinstance(error, StorageError):  # the rest would each wait for the same server
                return np.zeros(len(indices), COSTS), errors[-1:]
    return np.array(costs, COSTS), errors


def cost_of(sample: Sample, work: WorkModel) -> tuple[int, int, int, int, int]:
    """An entry of `COSTS`."""
    length = supervised = patches = estimate = kinds = 0
    for tokens in (side.tokens for side in sample.sides):
        # The vision tower's attention stays within each step of a video.
        steps = [plan.step.cells for _, plan in tokens.media for _ in range(plan.steps)]
        length, supervised = length + len(tokens.ids), supervised + tokens.supervised
        patches, estimate = patches + tokens.patches, estimate + work.estimate(len(tokens.ids), steps)
        kinds |= tokens.kinds
    return length, supervised, min(patches, _LARGEST), min(estimate, _LARGEST), kinds


@dataclass(frozen=True, eq=False)
class Job:
    """Measure some records under one limit."""

    dataset: ConversationDataset
    limit: LengthLimit | None
    indices: Integers | range
    workers: Workers

    def run_alone(self, budget: ErrorBudget | None) -> Costs:
        """Without a budget, bad records pass unreported."""
        return np.concatenate([np.empty(0, COSTS), *self._run(self._measure, range(len(self._parts)), budget)])

    def run_shared(self, store: Store, generation: int, base: Costs | None, budget: ErrorBudget) -> Table:
        """Build a table: `base`, with these records measured anew. Parts that a killed job left are used."""
        while not store.has(generation):
            # First the parts that nobody else has taken, and then a wait for the others.
            for blocking in (False, True):
                missing = [number for number in range(len(self._parts)) if not store.part(generation, number).exists()]
                for _ in self._run(partial(self._make_part, store, generation, blocking), missing, budget):
                    pass
            with store.lock(generation, "whole"):
                if not store.has(generation):
                    self._assemble(store, generation, base)
        store.clear_parts(generation)
        table = store.newest()
        assert table is not None
        return table

    @property
    def _parts(self) -> Parts:
        return Parts(self.indices)

    def _measure(self, number: int) -> Measured:
        return measure(self.dataset, self.limit, list(map(int, self._parts[number])))

    def _make_part(self, store: Store, generation: int, blocking: bool, number: int) -> Measured:
        errors: list[DataError] = []
        with suppress(Timeout), store.lock(generation, number).acquire(blocking=blocking):
            # In this order: parts are cleared only after their table is there.
            if not store.part(generation, number).exists() and not store.has(generation):
                costs, errors = self._measure(number)
                if not errors or self.dataset.may_skip(errors[0]):
                    store.save_part(generation, number, costs)
        return np.empty(0, COSTS), errors

    def _assemble(self, store: Store, generation: int, base: Costs | None) -> None:
        costs = np.empty(len(self.indices), COSTS) if base is None else base.copy()
        for number in range(len(self._parts)):
            if (part := store.load_part(generation, number)) is None:
                store.part(generation, number).unlink(missing_ok=True)
                return
            costs[np.asarray(self._parts[number])] = part
        store.add(generation, costs)

    def _run(
        self, task: Callable[[int], Measured], numbers: Sequence[int], budget: ErrorBudget | None
    ) -> Iterator[Costs]:
        if numbers:
            self.dataset.records.fetch_facts(self.indices)
        results = mapped(task, numbers, self.workers.for_parts(len(numbers)))
        label = f"Indexing {len(self.indices):,} records"
        for costs, errors in tracked(results, label, len(numbers), shown=len(numbers) > FEW_PARTS):
            if errors and isinstance(errors[0], StorageError):
                raise errors[0]
            if budget is not None and errors:
                if self.dataset.error_budget is None:
                    raise errors[0]
                budget.spend(errors)
            yield costs
