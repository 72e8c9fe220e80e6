"""The Hugging Face processor and a `Loader`, timed in whole passes over the very same records."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, cycle, islice
from typing import Any

from torch.utils.data import Subset

from vlm_data.datasets import ConversationDataset
from vlm_data.errors import passing_bad_record
from vlm_data.loader import Loader
from vlm_data.mixture import Mixture
from vlm_data.planner import Batching, room_before_indexing, row_limit
from vlm_data.pool import Workers, mapped, tracked
from vlm_data.report.peer import Parsed, Peer, parsed
from vlm_data.report.runs import Run, fastest, run
from vlm_data.report.survey import decode_media

_PEERS_BATCH = 8  # beside packed rows
_USUAL_RATIO = 4  # a pass is sized so that the peer's takes about the seconds asked for
_MOST, _CHECKED = 8192, 8  # records
_MOST_EXTRA_TOKENS = 1.05


@dataclass(frozen=True)
class Comparison:
    records: int
    left_out: int  # bad or fitted ones, and those with size limits of their own
    video_decoder: str | None = None  # the peer's, if there are videos
    checked: int = 0
    same_ids: int = 0  # of those
    same_pixels: int = 0
    ours: Run | None = None
    theirs: Sequence[Run] = ()
    ratio: float | None = None  # of our samples a second to its best
    failure: str | None = None  # why there is no ratio


def compare_with(
    peer: Peer,
    mixture: Mixture,
    records: list[int],
    batching: Batching,
    runs: Sequence[Run],
    options: dict[str, Any],
    seconds: float,
) -> Comparison:
    """`runs` are ours so far, and `options` our Loader's."""
    best, device, size = fastest(runs), str(options["device"]), batching.batch_size or _PEERS_BATCH
    counts = sorted({min(one.workers for one in runs), *sorted(one.workers for one in runs)[-2:]})
    in_round = size * max(counts[-1], 1)
    wanted = in_round * max(math.ceil(min(best.samples_per_second * seconds / _USUAL_RATIO, _MOST) / in_round), 2)
    samples = _comparable(peer, mixture, set(records[:wanted]), batching)
    has_video = any(plan.kind == "video" for sides in samples.values() for _, plan in sides[0].side.tokens.media)
    result = Comparison(
        len(samples), len(set(records[:wanted])) - len(samples), peer.video_decoder if has_video else None
    )
    if not samples:
        return replace(result, failure="every record is bad, is fitted to a length, or has size limits of its own.")
    chosen = list(islice(cycle(filter(samples.__contains__, records[:wanted])), wanted))

    # In a worker, and without workers last, since a tokenizer that has used its threads complains of each later fork.
    agreements = list(mapped(peer.agreement, [sides[0] for sides in islice(samples.values(), _CHECKED)], Workers(1)))
    same_ids, same_pixels = (sum(one[part] for one in agreements) for part in (0, 1))
    result = replace(result, checked=len(agreements), same_ids=same_ids, same_pixels=same_pixels)
    ours = _time_ours(mixture, chosen, batching, best.workers, options, seconds)
    theirs, jobs = list[Run](), list(batched(chosen, size, strict=False))
    per_row = len(chosen) / sum(len(samples[record]) for record in chosen)  # a pair is two of its rows
    for count in tracked(counts[::-1], "Timing the Hugging Face processor", len(counts), shown=True):
        pool = {"pin_memory": device != "cpu", "persistent_workers": count > 0}
        try:
            timed = run(
                _Passes(mapped(_Collate(peer, samples), jobs, Workers(count), **pool)),
                count,
                device,
                seconds,
                len(jobs),
            )
        except _PeerError as error:
            return replace(result, failure=str(error))
        theirs.insert(0, replace(timed, samples_per_second=timed.samples_per_second * per_row))

    lengths = [one.tokens_per_second / one.samples_per_second for one in (theirs[0], ours)]
    if lengths[0] > _MOST_EXTRA_TOKENS * lengths[1]:
        return replace(
            result, failure="it does more work, with {:,.0f} tokens a sample to our {:,.0f}.".format(*lengths)
        )
    return replace(result, ours=ours, theirs=theirs, ratio=ours.samples_per_second / fastest(theirs).samples_per_second)


def _comparable(peer: Peer, mixture: Mixture, records: Iterable[int], batching: Batching) -> dict[int, list[Parsed]]:
    samples, room = {}, room_before_indexing(mixture, batching)
    for record in records:
        source, index = mixture.locate(record)
        assert isinstance(source, ConversationDataset)
        with passing_bad_record():
            if peer.can_match(sample := source.read(index, row_limit(source, room))):
                decode_media(sample)
                samples[record] = parsed(source, index, sample)
    return samples


def _time_ours(
    mixture: Mixture, records: list[int], batching: Batching, workers: int, options: dict[str, Any], seconds: float
) -> Run:
    chosen = defaultdict[Any, list[int]](list)
    for source, index in map(mixture.locate, records):
        chosen[source].append(index)
    same = Mixture([Subset(source, indices) for source, indices in chosen.items()])
    loader = Loader(
        same, batch_size=batching.batch_size, max_tokens=batching.max_tokens, num_workers=workers, **options
    )
    return run(loader, workers, str(options["device"]), seconds, len(loader))


class _PeerError(Exception):
    pass


@dataclass
class _Collate:
    peer: Peer
    samples: dict[int, list[Parsed]]

    def __call__(self, records: Sequence[int]) -> dict[str, Any] | _PeerError:
        sides = [side for record in records for side in self.samples[record]]
        try:
            return self.peer(sides)
        except Exception as error:  # it has no class of its own for them
            return _PeerError(f"in the batch that starts with {sides[0].side.origin}, it raised {error!r:.300}.")


@dataclass
class _Passes:
    batches: Iterable[dict[str, Any] | _PeerError]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.batches:
            if isinstance(batch, _PeerError):
                raise batch
            yield batch
