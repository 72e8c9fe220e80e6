"""Records as a dataset sees them: through a user's function, or once for each of their answers."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vlm_data.conversation import MediaPart
from vlm_data.errors import DataError, passing_bad_record
from vlm_data.files import made_once
from vlm_data.fingerprint import digest_of, spread
from vlm_data.formats.listed import MEDIA_KEYS
from vlm_data.formats.members import read_record
from vlm_data.formats.placing import is_bare
from vlm_data.formats.turns import read_turns
from vlm_data.schedule.arrays import Integers
from vlm_data.sources import Record, Records, RecordView

type Convert = Callable[[Any], Any]

_SPOT_CHECKS = 64


class ConvertedRecords(RecordView):
    def __init__(self, records: Records, convert: Convert) -> None:
        super().__init__(records)
        self._convert = convert

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        record = self._records[index]
        try:
            result = self._convert(_copied(record.fields))  # or a change to a record in memory would pile up
        except Exception as error:
            raise DataError(f"convert raised {error!r:.300}.", record.origin) from error
        try:
            return record._replace(fields=result if isinstance(result, Mapping) else _with_rest(result, record.fields))
        except DataError as error:
            raise error.at(record.origin) from None

    def digest(self) -> str:
        """The function is known by what it makes of a spread of records, so moving or tidying it outdates no state."""
        results = []
        for index in spread(len(self), _SPOT_CHECKS):
            with passing_bad_record():
                results.append(self[index].fields)
        return digest_of([self._records.digest(), *results])


class SplitRecords(RecordView):
    """The answers are counted once, and the counts kept in the cache. A bad record has one, which reports it."""

    def __init__(self, records: Records, cache: Path, version: object) -> None:
        super().__init__(records)
        self._digest = digest_of([records.digest(), "split"])
        self._ends = np.asarray(
            np.memmap(made_once(cache / "answers" / digest_of([self._digest, version]), self._count), np.int64, "r")
        )

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Record:
        number = int(self._ends.searchsorted(index, "right"))
        first = int(self._ends[number - 1]) if number else 0
        return self._records[number]._replace(answer=(index - first, int(self._ends[number]) - first))

    def digest(self) -> str:
        return self._digest

    def places(self, indices: Integers) -> Integers:
        return super().places(self._ends.searchsorted(indices, "right"))

    def _count(self, out: BinaryIO) -> None:
        counts = np.ones(len(self._records), np.int64)
        for index in range(len(counts)):
            with passing_bad_record():
                counts[index] = len(read_record(self._records[index]).conversation.trained) or 1
        out.write(counts.cumsum().tobytes())


def version_of(convert: Any, depth: int = 3) -> str:
    """Of a function's code and the values that it is bound to. A change may be for a rare record, so any counts."""
    if not callable(convert) or not depth or inspect.isclass(convert):
        with suppress(RecursionError):  # a value that holds itself
            convert = _steady(convert)
        return digest_of([convert])
    bound = dict(getattr(convert, "__dict__", {}))
    if isinstance(convert, partial):
        bound |= {"": convert.func, "*": convert.args, **convert.keywords}
    elif inspect.ismethod(convert):
        bound |= {"": convert.__func__, **getattr(convert.__self__, "__dict__", {})}
    elif inspect.isfunction(convert):
        outer = inspect.getclosurevars(convert)
        bound |= {**outer.globals, **outer.nonlocals, "*": convert.__defaults__, "**": convert.__kwdefaults__}
        with suppress(OSError):
            bound[""] = inspect.getsource(convert)
    else:
        bound[""] = type(convert).__call__
    return digest_of((name, version_of(bound[name], depth - 1)) for name in sorted(bound))


def _steady(value: Any) -> Any:
    """In a form to digest. A set's order differs between processes, and a pattern would count only as its type."""
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, set | frozenset):
        return sorted(digest_of([_steady(item)]) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = list(value.items())
    return list(map(_steady, value)) if isinstance(value, list | tuple) else value


def _with_rest(messages: Any, fields: Any) -> dict[str, Any]:
    """Messages keep their record's tools and, unless they name their own, its media."""
    if not isinstance(messages, list | tuple):
        raise DataError(f"convert must return a list of messages or a record, not {messages!r:.60}.")
    kept = {key: fields[key] for key in ("tools", *MEDIA_KEYS) if isinstance(fields, Mapping) and key in fields}
    if kept.keys() - {"tools"}:
        parts = (part for turn in read_turns(list(messages)) for part in turn.parts if isinstance(part, MediaPart))
        named = {part.kind for part in parts if not is_bare(part, part.kind)}
        kept = {key: value for key, value in kept.items() if MEDIA_KEYS.get(key) not in named}
    return {"messages": messages, **kept}


def _copied(value: Any) -> Any:
    """Its lists and objects, but not its media."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else value
