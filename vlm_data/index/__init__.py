"""Cost tables: each record's tokens, supervised tokens, patches and estimated work, from text and media headers.

A dataset has one table of whole samples. Where a limit cuts into some, a second table has just those measured again,
so another row size or world size costs little.
"""

from dataclasses import replace

import numpy as np

from vlm_data.datasets import ConversationDataset
from vlm_data.errors import DataError
from vlm_data.faults import ALL_BAD, ErrorBudget
from vlm_data.fingerprint import digest_of, spread
from vlm_data.fitting import LengthLimit
from vlm_data.index.build import Job
from vlm_data.index.store import Store, Table
from vlm_data.pool import Workers
from vlm_data.schedule.arrays import Costs, Integers

_SPOT_CHECKS = 64


def exceeding(whole: Costs, limit: LengthLimit) -> Integers:
    """The records that a limit may cut into."""
    return np.flatnonzero((whole["tokens"] > limit.max_length) | (whole["patches"] > limit.max_patches))


class Index:
    """A dataset's tables, each opened or built on first use.

    Attributes:
        digests: of the tables that this run uses, by name. Once a table is named here, no other version will do.
    """

    def __init__(self, dataset: ConversationDataset, workers: Workers, *, rebuild: bool = False) -> None:
        self.digests: dict[str, str] = {}
        self._dataset, self._workers, self._rebuild = dataset, workers, rebuild
        self._tables: dict[str, Table] = {}
        self._budget = ErrorBudget((dataset.error_budget or 0) * len(dataset))

    def costs(self, limit: LengthLimit | None = None) -> Costs:
        whole = self._table("whole", Job(self._dataset, None, range(len(self._dataset)), self._workers), None)
        if limit is None:
            return whole.costs
        over = exceeding(whole.costs, limit)
        pair = [limit.max_pair_length] if limit.max_pair_length else []
        name = digest_of([limit.max_length, limit.max_patches, limit.overflow, float(limit.min_media_fraction), *pair])
        return (
            self._table(name, Job(self._dataset, limit, over, self._workers), whole).costs if len(over) else whole.costs
        )

    def _table(self, name: str, job: Job, whole: Table | None) -> Table:
        if name not in self._tables:
            dataset = self._dataset
            folders = list(map(str, dataset.media_folders))
            key = digest_of([dataset.code_version, dataset.identity, folders, name, whole and whole.digest])
            store, wanted = Store(self._dataset.cache_dir / "costs" / key), self.digests.get(name)
            try:
                table = (wanted and store.newest(wanted)) or self._current(store, job, whole and whole.costs)
            except OSError as error:
                error.add_note(
                    f"Cost tables are kept in {self._dataset.cache_dir}. Give the dataset another cache_dir."
                )
                raise
            if wanted not in (None, table.digest):
                raise ValueError(
                    f"The cost table is {wanted} there and {table.digest} here: media files differ in size, or other "
                    "records could be read. Use the same media and cache_dir, or run `vlm-data index --rebuild` "
                    "where the table is out of date."
                )
            self._tables[name], self.digests[name] = table, table.digest
        return self._tables[name]

    def _current(self, store: Store, job: Job, base: Costs | None) -> Table:
        table = store.newest()
        is_new = table is None
        table = table or job.run_shared(store, 0, base, self._budget)
        if (self._rebuild and not is_new) or self._is_stale(table, job):
            table = job.run_shared(store, table.generation + 1, base, self._budget)

        # No error is taken as lasting: whatever could not be measured is tried again at every opening.
        unmeasured = np.flatnonzero(table.costs["tokens"] == 0)
        if base is not None:
            unmeasured = np.intersect1d(unmeasured, job.indices)
        found = replace(job, indices=unmeasured).run_alone(self._budget)
        if found["tokens"].any():
            costs = table.costs.copy()
            costs[unmeasured] = found
            table = store.add(table.generation + 1, costs)
        if not table.costs["tokens"].any():
            raise DataError(ALL_BAD)
        return table

    def _is_stale(self, table: Table, job: Job) -> bool:
        """Media files are too many to be part of the key, so a spread of records is measured again."""
        spots = np.array([job.indices[spot] for spot in spread(len(job.indices), _SPOT_CHECKS)])
        now, then = replace(job, indices=spots).run_alone(None), table.costs[spots]
        return bool(((now != then) & (now["tokens"] > 0) & (then["tokens"] > 0)).any())
