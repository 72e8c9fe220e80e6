"""Logging skipped samples, and stopping when there are too many."""

import logging
from collections.abc import Iterable

from vlm_data.errors import DataError, Origin

logger = logging.getLogger("vlm_data")

_ALWAYS_ALLOWED = 10


class ErrorBudget:
    """A share of what this process has read, so that ranks and workers need not compare counts.

    Attributes:
        advance: allowed from the start, since bad records may come in a run.
    """

    def __init__(self, advance: float = 0) -> None:
        self.advance = advance
        self._allowed = 0.0
        self._bad: set[Origin | None] = set()

    def spend(self, errors: Iterable[DataError], allowance: float = 0) -> None:
        """`allowance` is what the samples read since the last call add to the budget. A record counts once."""
        self._allowed += allowance
        for error in errors:
            if error.origin in self._bad:
                continue
            self._bad.add(error.origin)
            if len(self._bad) > _ALWAYS_ALLOWED + max(self.advance, self._allowed):
                raise DataError(
                    f"{error.cause} That makes {len(self._bad):,} bad records, which is over the error budget. "
                    "Mend the data, or raise the dataset's error_budget.",
                    error.origin,
                )
            logger.warning("Skipped %s", error)
