"""The Hugging Face processor and a `Loader`, timed on the very same records."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain, cycle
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

PEERS_BATCH = 8  # beside packed rows

_FEWEST, _MOST, _CHECKED = 32, 8192, 8  # records


@dataclass(frozen=True)
class Comparison:
    records: int
    left_out: int  # bad ones, and those that we fit to a length, which it does not do
    checked: int = 0
    same_ids: int = 0  # of those
    same_pixels: int = 0
    ours: Run | None = None
    theirs: Sequence[Run] = ()
    ratio: float | None = None  # of our samples a second to its best
    failure: str | None = None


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
    best, device = fastest(runs), str(options["device"])
    wanted = min(max(math.ceil(best.samples_per_second * seconds), _FEWEST), _MOST)
    tried, room = records[:wanted], room_before_indexing(mixture, batching)
    chosen, samples = defaultdict[ConversationDataset, list[int]](list), list[list[Parsed]]()
    for source, index in map(mixture.locate, tried):
        assert isinstance(source, ConversationDataset)
        with passing_bad_record():
            if not (sample := source.read(index, row_limit(source, room))).fitted:
                samples.append(parsed(source, index, sample))
                chosen[source].append(index)
    result = Comparison(len(samples), len(tried) - len(samples))
    if not samples:
        return replace(result, failure="every record is bad or has to be fitted, which it does not do.")

    # In a worker, since a tokenizer that has used its threads complains of each later fork.
    agreements = list(mapped(peer.agreement, [sides[0] for sides in samples[:_CHECKED]], Workers(1)))
    same_ids, same_pixels = (sum(one[part] is True for one in agreements) for part in (0, 1))
    result = replace(result, checked=len(agreements), same_ids=same_ids, same_pixels=same_pixels)

    size, theirs = batching.batch_size or PEERS_BATCH, []
    counts = sorted((one.workers for one in runs), reverse=True)
    for count in tracked(counts, "Timing the Hugging Face processor", len(counts), shown=True):
        jobs = batched(cycle(range(len(samples))), size, strict=False)
        try:
            batches = mapped(_Collate(peer, samples), jobs, Workers(count), pin_memory=device != "cpu")
            theirs.append(run(map(_unless_failed, batches), count, device, seconds))
        except _PeerError as error:
            return replace(result, failure=str(error))
        del batches
    per_sample = len(samples) / sum(map(len, samples))  # a pair is two of its rows
    theirs = [replace(one, samples_per_second=one.samples_per_second * per_sample) for one in theirs[::-1]]

    subsets = [Subset(source, indices) for source, indices in chosen.items()]
    same = Mixture(subsets, epoch_size=max(len(samples), 4 * wanted, 8 * size * best.workers))
    sizes: dict[str, Any] = {"batch_size": batching.batch_size, "max_tokens": batching.max_tokens}
    len(loader := Loader(same, num_workers=best.workers, **sizes, **options))
    ours = run(loader, best.workers, device, seconds)
    return replace(result, ours=ours, theirs=theirs, ratio=ours.samples_per_second / fastest(theirs).samples_per_second)


class _PeerError(Exception):
    pass


@dataclass
class _Collate:
    peer: Peer
    samples: list[list[Parsed]]

    def __call__(self, numbers: Sequence[int]) -> dict[str, Any] | _PeerError:
        sides = list(chain.from_iterable(self.samples[number] for number in numbers))
        try:
            return self.peer(sides)
        except Exception as error:  # it has no class of its own for them
            return _PeerError(f"in the batch that starts with {sides[0].side.origin}, it raised {error!r:.300}.")


def _unless_failed(batch: dict[str, Any] | _PeerError) -> dict[str, Any]:
    if isinstance(batch, _PeerError):
        raise batch
    return batch
