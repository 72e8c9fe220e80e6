"""What a loader has handed out, and how long training has waited for it."""

from collections.abc import Iterable, Iterator
from time import perf_counter

from vlm_data.batch import Batch

FITTINGS = ("shrunk", "shortened", "truncated")


class Tally:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._batches = self._samples = self._tokens = self._supervised = self._places = self._skipped = 0
        self._waited = self._worked = 0.0
        self._fitted = dict.fromkeys(FITTINGS, 0)

    def counting(self, batches: Iterable[Batch], row_length: int | None) -> Iterator[Batch]:
        """A packed row counts as `row_length` places, however few it has."""
        asked = perf_counter()
        for batch in batches:
            self._batches += 1
            self._samples += batch.samples
            self._tokens += batch.tokens
            self._supervised += batch.supervised
            self._places += row_length or batch["input_ids"].numel()
            if batch.skipped or batch.fitted:
                self._skipped += len(batch.skipped)
                for action, count in batch.fitted.items():
                    self._fitted[action] += count
            self._waited += (given := perf_counter()) - asked
            yield batch
            self._worked += (asked := perf_counter()) - given

    def as_dict(self) -> dict[str, float]:
        """Always the same keys, since loggers that reduce over ranks hang if one has more."""
        return {
            "batches": self._batches,
            "samples": self._samples,
            "tokens": self._tokens,
            "supervised": self._supervised,
            "fill": self._tokens / (self._places or 1),
            "wait_seconds": self._waited,
            "wait_share": self._waited / (self._waited + self._worked or 1),
            **self._fitted,
            "skipped": self._skipped,
        }


class HasStats:
    _tally: Tally

    @property
    def stats(self) -> dict[str, float]:
        """This rank's counts, fill and time spent waiting for data, since the start or `reset_stats`."""
        return self._tally.as_dict()

    def reset_stats(self) -> None:
        self._tally.reset()
