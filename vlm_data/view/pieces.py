"""A sample's ids and labels as stretches of text."""

from itertools import groupby
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vlm_data.sample import Tokens
from vlm_data.tokenizer import Tokenizer
from vlm_data.view.shown import Piece


def pieces_of(tokenizer: Tokenizer, ids: NDArray[np.int64], trained: NDArray[np.bool], tokens: Tokens) -> list[Piece]:
    """`ids` and `trained` are the batch's. `tokens` tells where the media and weights are."""
    weights, media, is_vision = trained.astype(float), np.zeros(len(ids), int), np.zeros(len(ids), bool)
    for start, end, weight in tokens.weights:
        weights[start:end] *= weight
    for start, plan in tokens.media:
        media[start:] += 1
        for first in plan.step_starts:
            is_vision[start + first : start + first + plan.step.tokens] = True

    # A run of placeholders is decoded as its first alone.
    kept = np.flatnonzero(~(is_vision & np.roll(is_vision, 1)) | np.diff(media, prepend=-1).astype(bool))
    texts, counts = tokenizer.decode_each(ids[kept].tolist()), np.diff(kept, append=len(ids)).tolist()

    def style(number: int) -> tuple[Literal["text", "control", "vision"], float, int]:
        at = kept[number]
        is_control = int(ids[at]) in tokenizer.control_ids
        return "vision" if is_vision[at] else "control" if is_control else "text", float(weights[at]), int(media[at])

    pieces = []
    for (kind, weight, medium), run in groupby(range(len(kept)), style):
        numbers = list(run)
        pieces.append(Piece("".join(texts[n] for n in numbers), kind, weight, sum(counts[n] for n in numbers), medium))
    return pieces
