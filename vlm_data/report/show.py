"""Chosen or random samples as the model gets them, and a page of them with the dataset's figures."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlm_data.datasets import ConversationDataset
from vlm_data.errors import DataError, StorageError, require_positive
from vlm_data.files import PathLike, written_whole
from vlm_data.mixture import Mixture, Source
from vlm_data.planner import Batching, room_before_indexing, row_limit
from vlm_data.pool import tracked
from vlm_data.report import figures
from vlm_data.report.check import CheckReport, check
from vlm_data.report.drawing import by_samples, random_records, thinned
from vlm_data.report.wording import findings
from vlm_data.schedule.arrays import Integers
from vlm_data.view.html import render
from vlm_data.view.shown import Bar, Shown

MOST_SAMPLES = 1000

_SURVEYED = 20_000  # records behind a page's figures
_DRAWS_A_SAMPLE = 50  # since weights make the records of a small source repeat
_ROWS, _BINS, _FAULTS_OF_A_KIND = 12, 32, 5


class Histogram(NamedTuple):
    edges: list[int]
    counts: list[int]
    is_logarithmic: bool


@dataclass(frozen=True)
class ShowReport:
    samples: list[Shown]
    figures: CheckReport | None  # with a page
    output: Path | None

    def as_dict(self) -> dict[str, Any]:
        samples = [
            shown._asdict()
            | {"pieces": [piece._asdict() for piece in shown.pieces]}
            | {"pictures": [{"caption": picture.caption, "boxes": picture.boxes} for picture in shown.pictures]}
            for shown in self.samples
        ]
        output, found = self.output and str(self.output), self.figures and self.figures.as_dict()
        return {"output": output, "figures": found, "samples": samples}

    def _repr_html_(self) -> str:
        return render("notebook.html", samples=self.samples)


def show(
    dataset: Source | Mixture,
    output: PathLike | None = None,
    *,
    indices: Sequence[int] | None = None,
    count: int = 8,
    seed: int = 0,
    max_tokens: int | None = None,
    world_size: int = 1,
    num_workers: int | None = None,
) -> ShowReport:
    """Decode some samples, and with `output` write them as one self-contained page.

    Args:
        output: an .html file. Its figures are from at most 20,000 random records.
        indices: the samples, numbered through a mixture's sources. Default: `count` random ones.
        max_tokens, world_size, num_workers: as in `check`. Samples are fitted to such a row.
    """
    mixture, path = Mixture.of(dataset), None if output is None else Path(output).expanduser()
    size, viewer = sum(mixture.sizes), mixture.batcher.viewer
    require_positive(count=count, world_size=world_size)
    if viewer is None:
        raise ValueError("Tokens cannot be shown without their tokenizer.")
    if path is not None and (path.suffix.lower() not in (".html", ".htm") or path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"The page must be an .html file in a folder that exists, not {output}.")
    if (count if indices is None else len(indices)) > MOST_SAMPLES:
        raise ValueError(f"At most {MOST_SAMPLES:,} samples are shown at once.")
    drawable = by_samples(mixture)
    distinct = dict.fromkeys(random_records(drawable, count * _DRAWS_A_SAMPLE, seed))
    chosen = sorted(islice(distinct, count)) if indices is None else list(map(operator.index, indices))
    if not all(0 <= record < size for record in chosen):
        raise ValueError(f"A chosen sample is not among the {size:,} that there are.")

    found, room = None, None
    if path is not None or (max_tokens and world_size > 1):  # the room in a row depends on all the data's media
        surveyed = mixture if size <= _SURVEYED else thinned(drawable, _SURVEYED, seed)
        found = check(surveyed, max_tokens=max_tokens, world_size=world_size, num_workers=num_workers)
        room = found._room
    elif max_tokens is not None:
        room = room_before_indexing(mixture, Batching(None, max_tokens, None, False, True, 0, None))
    samples: list[Shown] = []
    for record in tracked(chosen, "Drawing samples", len(chosen), shown=True):
        source, index = mixture.locate(record)
        try:
            samples += viewer.of_sample(source.sample(index, row_limit(source, room), (seed, record)))
        except StorageError:
            raise
        except DataError as error:
            samples.append(Shown.of_error(error))
    if path is None or found is None:
        return ShowReport(samples, None, None)
    row_length = found.epoch.max_tokens if found.epoch else None
    found = found if size <= _SURVEYED else _from_a_part(found, drawable)
    with written_whole(path) as file:
        file.write(_page(mixture, found, row_length, samples).encode())
    return ShowReport(samples, found, path)


def _from_a_part(found: CheckReport, mixture: Mixture) -> CheckReport:
    """Without what a part cannot tell of the whole."""
    counts = zip(found.sources.items(), mixture.counts(None), mixture.sizes, strict=False)
    sources = {name: share._replace(samples=count, repeats=count / size) for (name, share), count, size in counts}
    return replace(found, epoch=None, duplicates=None, sources=sources)


def _page(mixture: Mixture, found: CheckReport, row_length: int | None, samples: list[Shown]) -> str:
    first, whole = next(iter(mixture.sources.values())), np.concatenate([survey.whole for survey in found._surveys])
    bars = []
    if (plan := found._plan) is not None and plan.costs is not None:
        for row in range(min(_ROWS, plan.batches.total)):
            bars.append(bar := Bar([]))
            for tokens, kinds in plan.costs[plan.slots(row, row + 1)][["tokens", "kinds"]].tolist():
                bar.add(tokens, kinds)
    return render(
        "page.html",
        title=Path(first.origin(0).file or "Records").name if len(mixture.sources) == 1 else "Mixture",
        model=first.processor.name if isinstance(first, ConversationDataset) else None,
        records=sum(mixture.sizes),
        found=found,
        findings=findings(found),
        histograms={name: _histogram(values) for name, values in figures.lengths_of(whole).items()},
        faults={kind: list(islice(found.faults.of_kind(kind), _FAULTS_OF_A_KIND)) for kind in found.faults.counts},
        bars=bars,
        row_length=row_length,
        samples=samples,
    )


def _histogram(values: Integers) -> Histogram:
    least, end = int(values.min()), int(values.max()) + 1
    if is_logarithmic := end > 20 * least and end - least > _BINS:
        edges = np.unique(np.geomspace(least, end, _BINS + 1).round().astype(int))
    else:
        step = -(-(end - least) // _BINS)
        edges = np.arange(least, end + step, step)
    return Histogram(edges.tolist(), np.histogram(values, edges)[0].tolist(), is_logarithmic)
