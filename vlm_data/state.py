"""A Loader's saved position. It names no rank and no path, so one copy serves every rank, on any machine."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from vlm_data.fingerprint import differences

VERSION = 1

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Digest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]


class Leg(NamedTuple):
    """A stretch of an epoch at one world size."""

    world_size: _Positive
    steps: _Positive


class State(msgspec.Struct):
    epoch: _Count
    legs: list[Leg]
    accumulate: _Positive
    settings: dict[str, Any]
    tables: list[dict[str, _Digest]]
    version: int = VERSION

    @classmethod
    def read(cls, saved: Mapping[str, Any], settings: Mapping[str, Any]) -> State:
        """Refuse a state that was not made with `settings`."""
        if not isinstance(saved, Mapping) or "version" not in saved:
            raise ValueError("This is not what Loader.state_dict() returns.")
        if saved["version"] != VERSION:
            raise ValueError(f"This state has version {saved['version']!r}, and this vlm_data reads version {VERSION}.")
        try:
            state = msgspec.convert(saved, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"This Loader state is damaged: {error}.") from None
        if found := differences(state.settings, settings):
            raise ValueError(f"This state is from a Loader with other data or settings: {found}.")
        return state
