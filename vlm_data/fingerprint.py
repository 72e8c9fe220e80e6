"""Short digests of data and settings, and saying how two sets of settings differ."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest


def digest(content: Any) -> str:
    """Of bytes, or anything else with a buffer."""
    return xxh3_64_hexdigest(content)


def digest_of(values: Iterable[Any]) -> str:
    """Of JSON-like values, which may hold images. Equal values have the same digest in every process."""
    state, encoder = xxh3_64(), msgspec.msgpack.Encoder(enc_hook=_stand_in)
    for value in values:
        try:
            state.update(encoder.encode(value))
        except UnicodeEncodeError, OverflowError, RecursionError:  # reading that record gives the better message
            state.update(b"?")
    return state.hexdigest()


def spread(count: int, most: int) -> list[int]:
    """One record from each equal stretch. Even steps would all land on one kind in data that takes turns."""
    stretches = pairwise(count * number // most for number in range(most + 1))
    return [start + xxh3_64_intdigest(b"%d" % start) % (stop - start) for start, stop in stretches if start < stop]


def as_json(settings: Any) -> dict[str, Any]:
    """As they would come back from a JSON file, so that a tuple equals a list and a NumPy number a plain one."""
    return dict(msgspec.json.decode(msgspec.json.encode(settings, enc_hook=_stand_in)))


def differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str:
    """Empty if there are none."""
    found = []
    for name in {**theirs, **ours}:
        there, here = theirs.get(name), ours.get(name)
        if there != here:
            if isinstance(there, list) and isinstance(here, list) and len(there) == len(here):
                place = next(place for place in range(len(here)) if there[place] != here[place])
                name, there, here = f"{name}[{place}]", there[place], here[place]
            found.append(f"{name} is {there!r:.120} there and {here!r:.120} here")
    return "; ".join(found)


def _stand_in(value: Any) -> Any:
    """An image's size stands for it: pixels decide no cost, and may not have been decoded."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Image.Image):
        return value.size
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return tuple(value.shape) if value.ndim > 1 else value.tolist()
    if isinstance(value, str):  # a subclass, such as NumPy's
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Sequence) else type(value).__name__
