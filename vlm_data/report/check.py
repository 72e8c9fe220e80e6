"""Every bad record of a dataset, and what the good ones add up to."""

import math
import sys
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from vlm_data.datasets import ConversationDataset
from vlm_data.errors import require_positive
from vlm_data.files import PathLike
from vlm_data.mixture import Mixture, Share, Source
from vlm_data.planner import Batching, Plan, Planner, room_before_indexing, row_limit
from vlm_data.pool import Workers
from vlm_data.read_ahead import default_run
from vlm_data.report import figures
from vlm_data.report.clean_copy import CleanCopy
from vlm_data.report.faults import Faults
from vlm_data.report.figures import Duplicates, Epoch, Fitting, Portion
from vlm_data.report.survey import Survey
from vlm_data.schedule.arrays import Costs
from vlm_data.schedule.packing import Room
from vlm_data.state import Leg

USUAL_ROW = 8192

_ROW_STEP = 1024


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. Tokens and `contents` are of an epoch's good samples. The rest counts each record once."""

    records: int
    bad: int
    decoded: bool
    tokens: int
    supervised: int
    supervised_share: float
    lengths: dict[str, dict[str, int]]  # percentiles
    contents: dict[str, Portion]
    max_length: int | None
    fitting: Fitting
    duplicates: Duplicates | None
    epoch: Epoch | None  # None where a source has no good record
    sources: dict[int | str, Share]
    faults: Faults = field(repr=False)
    _surveys: list[Survey] = field(repr=False)
    _plan: Plan | None = field(repr=False)
    _room: Room | None = field(repr=False)  # of a row that the user gave

    @property
    def has_media(self) -> bool:
        return any(survey.whole["kinds"].any() for survey in self._surveys)

    def write_copy(self, output: PathLike) -> Path:
        """Write the good records to a new file of the data's own kind, or to a new folder as shards."""
        copy = CleanCopy([survey.source for survey in self._surveys], output)
        return copy.write(self._surveys[0].is_bad, has_media=self.has_media)

    def as_dict(self) -> dict[str, Any]:
        """Plain JSON, with the faults counted by kind."""
        plain = asdict(replace(self, faults=None, _surveys=[], _plan=None))  # type: ignore[arg-type]
        plain["sources"] = {str(name): share._asdict() for name, share in self.sources.items()}
        return {one.name: plain[one.name] for one in fields(self) if one.repr} | {"kinds": self.faults.counts}


def check(
    dataset: Source | Mixture,
    *,
    decode: bool = False,
    max_tokens: int | None = None,
    batch_size: int | None = None,
    world_size: int = 1,
    num_workers: int | None = None,
) -> CheckReport:
    """Read every record as training would, whatever the dataset's `on_error` is.

    Args:
        decode: read the pixels too, and not only the headers.
        max_tokens, batch_size, world_size: as in `Loader`. A record that cannot be fitted to such a row is
            bad. Default: packed rows of 8,192 tokens, or as many more as the longest sample needs.
        num_workers: default: this process's share of the cores.
    """
    require_positive(world_size=world_size)
    mixture = Mixture.of(dataset)
    is_free = max_tokens is None and batch_size is None
    batching = Batching(batch_size, USUAL_ROW if is_free else max_tokens, None, False, True, 0, None)
    batching = replace(batching, locality=default_run(mixture))
    room_before_indexing(mixture, batching, world_size)

    workers, faults = Workers.or_all_cores(num_workers), Faults()
    surveys = [Survey(source, mixture.batcher.work, workers, faults) for source in mixture.sources.values()]
    planner = Planner(mixture, batching, workers, surveys)
    room = planner.room(world_size)
    limits = [survey.source.limit if is_free else row_limit(survey.source, room) for survey in surveys]
    fitted = _joined([survey.fit(limit) for survey, limit in zip(surveys, limits, strict=True)])
    if is_free and room is not None:
        needed = int(fitted["tokens"].max()) + USUAL_ROW - room.tokens + room.dummy
        batching = replace(batching, max_tokens=max(USUAL_ROW, math.ceil(needed / _ROW_STEP) * _ROW_STEP))
        planner = Planner(mixture, batching, workers, surveys)
    for survey, limit in zip(surveys, limits, strict=True):
        if decode and isinstance(survey.source, ConversationDataset):
            survey.decode(limit)

    whole, is_good = _joined([survey.whole for survey in surveys]), ~np.concatenate([s.is_bad for s in surveys])
    plan, epoch, drawn, is_drawn_good = None, None, fitted, is_good
    if not any(survey.is_bad.all() for survey in surveys):
        plan = planner.plan(0, [Leg(world_size, 0)])
        if plan.records is not None:
            drawn, is_drawn_good = fitted[plan.records], is_good[plan.records]
        costs = drawn if batch_size or plan.costs is None else plan.costs
        epoch = figures.epoch_of(plan.batches, costs, world_size, batching.max_tokens, batch_size)

    def name(record: int) -> str:
        source, index = mixture.locate(record)
        return str(source.origin(index))

    tokens, supervised = (figures.total(drawn[column], is_drawn_good) for column in ("tokens", "supervised"))
    return CheckReport(
        records=len(whole),
        bad=len(faults),
        decoded=decode,
        tokens=tokens,
        supervised=supervised,
        supervised_share=supervised / (tokens or 1),
        lengths={kind: figures.percentiles(values) for kind, values in figures.lengths_of(whole).items()},
        contents=figures.contents_of(drawn, is_drawn_good),
        max_length=min((limit.max_length for limit in limits if limit.max_length < sys.maxsize), default=None),
        fitting=figures.fitting_of(whole, fitted, is_good, name),
        duplicates=figures.duplicates_of(whole, is_good, name),
        epoch=epoch,
        sources=planner.mix(0, world_size) if plan and len(surveys) > 1 else {},
        faults=faults,
        _surveys=surveys,
        _plan=plan,
        _room=None if is_free else room,
    )


def _joined(tables: list[Costs]) -> Costs:
    return tables[0] if len(tables) == 1 else np.concatenate(tables)
