"""A record's fields, as JSON, tables and spreadsheets hand them over."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from vlm_data.errors import DataError

MAX_NESTING = 64
_decode_json = json.JSONDecoder(strict=False).decode  # people leave real line breaks in strings
_LONGEST_LITERAL = 1 << 20  # Python's parser takes 500 bytes for each one
_PACKED_HINT = " If qwen-vl-finetune packed this file, give the unpacked one, and pack with Loader(max_tokens=...)."
# NumPy prints a list without commas, and Python would join its strings.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[}\]])(\s+(?=['"{\[]))?""")


def tidied(record: Any) -> dict[str, Any]:
    """Names in lower case, and without the nulls that tables fill the gaps of a shared schema with."""
    if not isinstance(record, (dict, Mapping)):
        first = record[0] if isinstance(record, list) and record else None
        hint = _PACKED_HINT if isinstance(first, Mapping) and "conversations" in first else ""
        raise DataError(f"a record must be an object, not {type(record).__name__}.{hint}")
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = str(key).strip().lower()
        if type(value) is np.ndarray or type(value) is dict:
            value = _without_arrays(value, 0)
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            if name not in fields or is_empty(fields[name]):
                fields[name] = value
            elif not is_empty(value):
                raise DataError(f'the record has "{name}" twice, in different case. Keep one.')
    return fields


def _without_arrays(value: Any, depth: int) -> Any:
    """pandas hands over a table's lists as NumPy arrays."""
    if depth < MAX_NESTING and type(value) is dict:
        return {key: _without_arrays(item, depth + 1) for key, item in value.items()}
    if depth < MAX_NESTING and type(value) is np.ndarray and value.ndim == 1:
        return (
            [_without_arrays(item, depth + 1) for item in value.tolist()] if value.dtype == object else value.tolist()
        )
    return value


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, (str, list, tuple, dict)) and not value)


def same_names(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists name the same files. Media in memory are not compared."""
    return all(isinstance(source, str) for source in (*first, *second)) and first == second


def first_given(fields: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def one_of(record: Mapping[str, Any], names: Sequence[str]) -> Any:
    """The value of a field that goes by several names, or None."""
    found = None
    for name in names:
        if name in record and not is_empty(record[name]):
            if found and not same_names(as_list(record[found]), as_list(record[name])):
                raise DataError(f'the record has both "{found}" and "{name}". Keep one.')
            found = found or name
    return found and record[found]


def structured(value: Any, what: str) -> Any:
    """A list or object, which may be written into a string: as JSON, or as pandas writes it into a CSV cell."""
    if not isinstance(value, str):
        return value
    try:
        return _decode_json(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        try:
            literal = _ITEM_END.sub(lambda end: end[1] + "," * bool(end[2]), value[:_LONGEST_LITERAL].strip())
            return ast.literal_eval(literal)  # it only reads literals, and runs nothing
        except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            if len(value) > _LONGEST_LITERAL:
                cause = f"{cause}; Python's notation is read up to {_LONGEST_LITERAL:,} characters"
            raise DataError(f"{what} is a string that is not valid JSON ({cause}): {value!r:.60}.") from None


def plain_json(value: Any, what: str, depth: int = 0) -> Any:
    """A copy in JSON's own types, for what a model is shown as JSON."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if depth == MAX_NESTING:
        raise DataError(f"{what} is nested over the limit of {MAX_NESTING} levels.")
    if isinstance(value, Mapping):
        return {str(key): plain_json(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_json(item, what, depth + 1) for item in value]
    raise DataError(f"{what} holds {value!r:.40}, which is not JSON.")


def number(value: Any) -> float | None:
    """From a number, a switch, or a spreadsheet's text for either. None if it is no finite number."""
    try:
        if isinstance(value, str):
            value = {"true": 1, "false": 0}.get(value.strip().lower(), value)
        return float(value) if isinstance(value, Real | str | np.bool_) and math.isfinite(float(value)) else None
    except ValueError, OverflowError:
        return None
