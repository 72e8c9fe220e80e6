"""The error for bad data, and the place in the data that it points to."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from traceback import walk_tb
from typing import NamedTuple


class Origin(NamedTuple):
    """Where a record lies and, in `batch.origins`, where its tokens do. Records in memory have no file or line."""

    file: str | None
    record: int  # counted from 0 within the file or list
    line: int | None = None
    source: int | str = 0  # its dataset's number or name in a Mixture
    row: int | None = None
    span: tuple[int, int] | None = None  # start and end in that row of the batch

    def __str__(self) -> str:
        if self.file is None:
            return f"record data[{self.record}]" + (f" of source {self.source!r}" if self.source else "")
        if self.line is None:
            return f"{self.file} (record {self.record + 1})"
        # In JSONL the line says it all; a JSON array may have every record on one line.
        return f"{self.file}:{self.line}" + ("" if self.line == self.record + 1 else f" (record {self.record + 1})")


class DataError(ValueError):
    """Bad data. The message names the file, the record and the cause."""

    def __init__(self, cause: str, origin: Origin | None = None) -> None:
        super().__init__(cause, origin)
        self.cause = cause
        self.origin = origin

    def __str__(self) -> str:
        return self.cause if self.origin is None else f"{self.origin}: {self.cause}"

    def at(self, origin: Origin | None) -> DataError:
        """Tie the error to the record that was being handled."""
        return type(self)(self.cause, self.origin or origin).with_traceback(self.__traceback__)

    def bare(self) -> DataError:
        """Without the traceback and all that it holds."""
        return type(self)(self.cause, self.origin)


class StorageError(DataError):
    """A server or a whole shard fails. No one record is at fault, so `on_error="skip"` does not apply."""


@contextmanager
def passing_bad_record() -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except DataError:
        pass


def raising[Result](results: Iterable[Result | DataError]) -> Iterator[Result]:
    """Workers return their errors, since torch would bury a raised one in a traceback. Each is raised in its turn."""
    for result in results:
        if isinstance(result, DataError):
            raise result
        yield result


def refused_by(error: BaseException) -> list[str]:
    """The library's functions that an error has passed through, as "module.name", from where it was raised."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    names = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames[::-1]]
    return [name.removeprefix("vlm_data.") for name in names if name.startswith("vlm_data.")]


def require_unicode(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"the text holds half of a surrogate pair, {text[error.start]!r}.") from None


def require_positive(**settings: object) -> None:
    """Refuse a setting that is not a positive whole number."""
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
            raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
