"""The rows of Arrow record batches, as the records that were put into them."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import pyarrow

from vlm_data.errors import DataError
from vlm_data.sources.json_file import parse_json

type Restore = Callable[[Any], Any]


class ArrowRows:
    def __init__(self, batches: Iterable[Any], schema: Any) -> None:
        self.schema = schema
        self.batches = [batch.to_struct_array() for batch in batches]
        self._firsts = [0, *accumulate(map(len, self.batches))]
        self._restore = _restorer(pyarrow.struct(schema), False)
        self._maps = "strict" if "map<" in str(pyarrow.struct(schema)) else None  # which is half as fast

    def __len__(self) -> int:
        return self._firsts[-1]

    def slice(self, index: int) -> Any:
        number = bisect_right(self._firsts, index) - 1
        return self.batches[number].slice(index - self._firsts[number], 1)

    def record(self, row: Any) -> Any:
        try:
            (fields,) = row.to_pylist(maps_as_pydicts=self._maps)
        except (pyarrow.ArrowException, ValueError, KeyError, OverflowError) as error:
            raise DataError(f"the row cannot be read: {error}") from None
        return fields if self._restore is None else self._restore(fields)


def _restorer(kind: Any, drop_nulls: bool) -> Restore | None:
    """What undoes a table's changes to a value of this type, or None if there are none."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json
    if pyarrow.types.is_struct(kind):
        # A struct has the keys of all its rows. Formats pass over nulls, but what lies beside a tool's or a call's
        # "name" is shown to the model as it is.
        is_named = kind.get_field_index("name") >= 0
        inner = {field.name: _restorer(field.type, drop_nulls or is_named) for field in kind}
        if drop_nulls or any(inner.values()):
            return lambda row: {key: _apply(inner[key], value) for key, value in row.items() if value is not None}
    elif (
        not pyarrow.types.is_map(kind) and kind.num_fields == 1 and (item := _restorer(kind.field(0).type, drop_nulls))
    ):
        return lambda values: [_apply(item, value) for value in values]
    return None


def _apply(restore: Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)
