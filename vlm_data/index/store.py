"""A cost table's folder in the cache.

Finished tables are `<generation>-<digest>.npy`. They never change, and older ones stay for the saved states that name
them. While a generation is built, its parts lie beside them, each with a lock. Locks only spare work: every file is
written whole under another name first, and all processes would write the same bytes.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from vlm_data.files import written_whole
from vlm_data.fingerprint import digest
from vlm_data.schedule.arrays import COSTS, Costs


class Table(NamedTuple):
    costs: Costs  # memory-mapped. A record that could not be measured has 0 tokens.
    digest: str
    generation: int


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def newest(self, wanted_digest: str = "*") -> Table | None:
        for path in sorted(self.folder.glob(f"*-{wanted_digest}.npy"), reverse=True):
            generation, named_digest = path.stem.split("-")
            if (costs := _load(path)) is not None and digest(costs) == named_digest:
                return Table(costs, named_digest, int(generation))
            path.unlink(missing_ok=True)  # damaged, as by a broken copy of the cache
        return None

    def has(self, generation: int) -> bool:
        return any(self.folder.glob(f"{generation:06}-*.npy"))

    def add(self, generation: int, costs: Costs) -> Table:
        named_digest = digest(costs)
        _save(path := self.folder / f"{generation:06}-{named_digest}.npy", costs)
        return Table(np.asarray(np.load(path, mmap_mode="r")), named_digest, generation)

    def part(self, generation: int, number: int) -> Path:
        return self.folder / f"parts{generation}" / f"{number}.part"

    def save_part(self, generation: int, number: int, costs: Costs) -> None:
        _save(self.part(generation, number), costs)

    def load_part(self, generation: int, number: int) -> Costs | None:
        return _load(self.part(generation, number))

    def lock(self, generation: int, name: int | str) -> FileLock:
        """The system releases it when its process dies."""
        return FileLock(self.folder / f"parts{generation}" / f"{name}.lock")

    def clear_parts(self, generation: int) -> None:
        """The folder stays, since another process may be about to take a lock in it."""
        for path in [*self.folder.glob(f"parts{generation}/*.part"), *self.folder.glob(f"parts{generation}/*.lock")]:
            with suppress(OSError):
                path.unlink()


def _load(path: Path) -> Costs | None:
    try:
        costs = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except FileNotFoundError, ValueError, EOFError:
        return None
    return costs if costs.dtype == COSTS else None


def _save(path: Path, costs: Costs) -> None:
    with written_whole(path) as file:
        np.save(file, costs)
