"""A user's change to each image or frame, between decoding and resizing."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image

from vlm_data.fingerprint import digest_of
from vlm_data.media.image import ProbedImage, decode, probe
from vlm_data.media.pixels import resize

type Augment = Callable[[Image.Image], Image.Image]


def augmented(
    augment: Augment, seed: tuple[int, ...] | None, frames: Iterable[ProbedImage], number: int
) -> Iterator[ProbedImage]:
    """Every frame gets the same random draws, so that a video is cropped or flipped as a whole."""
    state = int(digest_of([seed or random.getrandbits(63), number]), 16)
    for frame in frames:
        upright = Image.fromarray(resize(decode(frame), frame.orientation, frame.height, frame.width)).convert("RGB")
        with _seeded(state):
            result = augment(upright)
        if not isinstance(result, Image.Image):
            raise TypeError(
                f"augment must return a PIL image, not {type(result).__name__}. Pixels are normalised later."
            )
        yield probe(result)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Image libraries draw from the global generators. The training's own streams go on unchanged afterwards."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
