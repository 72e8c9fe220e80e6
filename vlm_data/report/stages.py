"""Where a batch's time goes. One worker makes batches with the Loader's own code, with clocks around its parts.

The CUDA case has not been run on a GPU.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from time import monotonic
from typing import Any, NamedTuple

import torch

from vlm_data.datasets import ConversationDataset
from vlm_data.draft import Draft
from vlm_data.errors import DataError, Origin, passing_bad_record, raising
from vlm_data.media.image import ProbedImage, decode
from vlm_data.mixture import Mixture
from vlm_data.planner import Batching, row_limit
from vlm_data.pool import Workers, mapped
from vlm_data.sample import BOTH_KINDS, Sample
from vlm_data.workers import Drafter, Order

STAGES = ("read", "tokenise", "decode", "augment", "resize", "collate", "transfer")

_BAD_IN_A_ROW = 8

type Times = dict[str, float]  # seconds, by stage


@dataclass(frozen=True)
class Stages:
    batches: int
    samples: int
    seconds: Times
    own_seconds: float  # of those, in the training process
    records: dict[Origin, Times]  # each one's quickest time
    skipped: set[Origin | None]


def time_stages(
    mixture: Mixture, records: list[int], batching: Batching, device: torch.device, dtype: torch.dtype, seconds: float
) -> Stages:
    """`records` are gone through again and again. The first batch, which pays for imports, is left out."""
    totals, by_record, skipped = Counter[str](), dict[Origin, Times](), set[Origin | None]()
    batches = samples = 0
    own, deadline, asked = 0.0, None, monotonic()
    timer = _Timer(mixture, records, batching)
    # With nothing fetched ahead, the worker is idle while its batch crosses.
    for made in raising(mapped(timer, count(), Workers(1), prefetch_factor=1, pin_memory=device.type == "cuda")):
        arrived = monotonic()
        batch = made.draft.finish(device, dtype)
        launched = monotonic()
        torch.ones(1, device=device).item()  # waits for the device
        skipped.update(error.origin for error in batch.skipped)
        if deadline is None:
            deadline = monotonic() + seconds
        else:
            batches, samples, own = batches + 1, samples + batch.samples, own + launched - arrived
            spent = made.seconds | {"transfer": arrived - max(made.sent, asked)}
            spent["collate" if device.type == "cpu" else "transfer"] += monotonic() - arrived
            totals.update(spent)
            for origin, times in made.records.items():
                by_record[origin] = min(by_record.get(origin, times), times, key=lambda one: sum(one.values()))
            if monotonic() > deadline:
                break
        del batch, made  # so that their buffers are used again
        asked = monotonic()
    ordered = {stage: float(totals[stage]) for stage in STAGES if stage != "augment" or totals[stage]}
    return Stages(batches, samples, ordered, own, by_record, skipped)


class _Made(NamedTuple):
    draft: Draft
    seconds: Times
    records: dict[Origin, Times]
    sent: float


class _Timer:
    """It runs in a worker, so what it changes is that process's own copy."""

    def __init__(self, mixture: Mixture, records: list[int], batching: Batching) -> None:
        self._mixture, self._records, self._batching = mixture, deque(records), batching
        self._dummies = mixture.batcher.dummies(False)
        self._room = batching.room(self._dummies)
        self._drafter: Drafter | None = None
        self._tokenising = 0.0
        self._timed: list[tuple[Origin | None, Times]] = []

    def __call__(self, number: int) -> _Made | DataError:
        self._drafter = self._drafter or self._with_clocks()
        try:
            records, self._timed = self._next_records(), []
        except DataError as error:
            return error
        start = monotonic()
        draft = self._drafter(Order(number, records, records, []))
        if isinstance(draft, DataError):
            return draft
        seconds = {stage: sum(times.get(stage, 0) for _, times in self._timed) for stage in STAGES}
        seconds["collate"] = monotonic() - start - sum(seconds.values())
        bad = {error.origin for error in draft.skipped}
        return _Made(draft, seconds, {key: times for key, times in self._timed if key and key not in bad}, monotonic())

    def _next_records(self) -> list[int]:
        taken, tokens = list[int](), 0
        while len(taken) != self._batching.batch_size:
            if (room := self._room) is not None:
                source, index = self._mixture.locate(self._records[0])
                length = room.tokens // _BAD_IN_A_ROW or 1
                with passing_bad_record():
                    length = sum(map(len, source.read(index, row_limit(source, room)).sides))
                if (tokens := tokens + length) > room.tokens - room.dummy and taken:
                    break
            taken.append(self._records[0])
            self._records.rotate(-1)
        return taken

    def _with_clocks(self) -> Drafter:
        sources: list[Any] = [one for one in self._mixture.sources.values() if isinstance(one, ConversationDataset)]
        for chat in {source.processor.maker.chat for source in sources}:
            chat.encode_for_training = partial(self._tokenise, chat.encode_for_training)
        for source in sources:
            source.sample = partial(self._sample, source.sample)
        return Drafter(self._mixture, self._room, self._dummies, BOTH_KINDS, None, self._batching.seed)

    def _tokenise(self, encode: Callable[[Any], Any], conversation: Any) -> Any:
        start = monotonic()
        try:
            return encode(conversation)
        finally:
            self._tokenising += monotonic() - start

    def _sample(self, make: Callable[..., Sample], *arguments: Any) -> Sample:
        self._tokenising, start = 0.0, monotonic()
        sample = make(*arguments)
        times = dict.fromkeys(("decode", "augment", "resize"), 0.0) | {"tokenise": self._tokenising}
        times["read"] = monotonic() - start - self._tokenising
        self._timed.append((sample.origin, times))
        sample.augment = partial(_timed_frames, times, sample.augment)
        return sample


def _timed_frames(
    times: Times, augment: Callable[..., Iterable[ProbedImage]] | None, frames: Iterable[ProbedImage], number: int
) -> Iterator[ProbedImage]:
    """Frames come out decoded, so the time that their taker spends on each is that of resizing and cutting."""
    last = monotonic()

    def lap(stage: str) -> None:
        nonlocal last
        times[stage] += (now := monotonic()) - last
        last = now

    def decoded() -> Iterator[ProbedImage]:
        for frame in frames:
            frame = replace(frame, content=decode(frame))
            lap("decode")
            yield frame

    for frame in decoded() if augment is None else augment(decoded(), number):
        lap("decode" if augment is None else "augment")
        yield frame
        lap("resize")
    lap("decode")
