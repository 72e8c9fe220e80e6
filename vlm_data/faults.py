"""Logging skipped samples, and stopping when there are too many."""

import logging
from collections.abc import Iterable

from vlm_data.errors import DataError, Origin

logger = logging.getLogger("vlm_data")

ALL_BAD = "every record is bad. The log gives the causes."

_ALWAYS_ALLOWED = 10


def share_to_skip(on_error: str, error_budget: float) -> float | None:
    """None if a bad record is to raise."""
    if on_error not in ("raise", "skip"):
        raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}.')
    if not 0 <= error_budget <= 1:
        raise ValueError(f"error_budget is a share of the samples, from 0 to 1, not {error_budget!r}.")
    return error_budget if on_error == "skip" else None


class ErrorBudget:
    """A share of what this process has read, so that ranks and workers need not compare counts.

    Attributes:
        advance: allowed from the start, since bad records may come in a run.
    """

    def __init__(self, advance: float = 0, *, logs: bool = True) -> None:
        self.advance, self._logs = advance, logs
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
                    "Mend the data, or raise error_budget.",
                    error.origin,
                )
            if self._logs:
                logger.warning("Skipped %s", error)
