"""Samples and batches as the model gets them, for people to look at.

All is read back from a batch's own tensors: `pieces` decodes its ids and labels, and `pictures` rebuilds its pixels.
`html` and `terminal` draw the result.
"""

import uuid
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from vlm_data.batch import IGNORE_INDEX, Batch
from vlm_data.draft import Draft
from vlm_data.errors import DataError
from vlm_data.families.base import Family
from vlm_data.layout import Layout
from vlm_data.sample import Sample, Tokens
from vlm_data.tokenizer import Tokenizer
from vlm_data.view.html import render
from vlm_data.view.pictures import pictures_of
from vlm_data.view.pieces import pieces_of
from vlm_data.view.shown import Bar, Shown

_MOST_IN_A_NOTEBOOK = 8

_viewers: WeakValueDictionary[str, Viewer] = WeakValueDictionary()


class Viewer:
    """Samples and batches carry one. It crosses between processes as a mere key, and is itself again at home."""

    def __init__(self, tokenizer: Tokenizer, family: Family) -> None:
        self._tokenizer, self._family, self._key = tokenizer, family, uuid.uuid4().hex
        _viewers[self._key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_key, (self._key,)

    def html(self, item: Sample | Batch) -> str | None:
        if isinstance(item, Sample):
            return render("notebook.html", samples=self.of_sample(item))
        samples = list(islice(self.of_batch(item), _MOST_IN_A_NOTEBOOK))
        places = _places(item)
        bars = [Bar([]) for _ in item["input_ids"]]
        for row, _, tokens in places:
            bars[row].add(len(tokens.ids), tokens.kinds)
        shapes = {key: list(value.shape) for key, value in item.items() if hasattr(value, "shape")}
        length, more = item["input_ids"].shape[1], len(places) - len(samples)
        return render("notebook.html", samples=samples, bars=bars, length=length, shapes=shapes, more=more)

    def of_sample(self, sample: Sample) -> list[Shown]:
        """One, or the two sides of a pair. Its media are decoded now."""
        layout = Layout("padded", None, sample.tokens.next_id is not None, objective=sample.objective)
        try:
            batch = Draft(self._family, self._tokenizer.pad_id, [sample], layout, ()).finish()
        except DataError as error:
            return [Shown.of_error(error)]
        if batch.skipped:
            return [Shown.of_error(batch.skipped[0])]
        return [shown._replace(notes=[*shown.notes, *sample.fitted]) for shown in self.of_batch(batch)]

    def of_batch(self, batch: Batch) -> Iterator[Shown]:
        labels, taken = getattr(batch, "labels", None), dict[str, int]()
        for number, (row, start, tokens) in enumerate(_places(batch)[: len(batch.origins)]):
            span = row, slice(start, start + len(tokens.ids))
            ids = batch["input_ids"][span].cpu().numpy()
            trained = np.zeros(len(ids), bool) if labels is None else labels[span].cpu().numpy() != IGNORE_INDEX
            pieces, pixels = pieces_of(self._tokenizer, ids, trained, tokens), []
            for _, plan in tokens.media:
                first = taken.get(key := self._family.pixel_key(plan), 0)
                pixels.append(batch[key][first : first + plan.cells])
                taken[key] = first + plan.cells
            yield Shown(
                str(batch.origins[number] or f"sample {number + 1}"),
                [] if batch.chosen is None else ["chosen" if batch.chosen[number] else "rejected"],
                len(ids),
                int(trained[1:].sum()) + (tokens.next_id is not None),
                pieces,
                pictures_of(self._family, tokens, pixels, pieces),
            )


class _Away(NamedTuple):
    """A viewer in another process."""

    key: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_key, (self.key,)

    def html(self, item: object) -> None:
        return None


def _by_key(key: str) -> Viewer | _Away:
    return _viewers.get(key) or _Away(key)


def _places(batch: Batch) -> list[tuple[int, int, Tokens]]:
    layout, samples = batch.laid_out
    rows, width = batch["input_ids"].shape
    return list(layout.places(samples or [Tokens.blank(width, 0)._replace(next_id=0)] * rows))
