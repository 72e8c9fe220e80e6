"""A batch as it leaves a worker: decoded and resized, but still uint8 and unpadded, an eighth of its final size."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from vlm_data.batch import Batch, Displays
from vlm_data.buffers import PixelBuffer
from vlm_data.errors import DataError, Origin, StorageError
from vlm_data.families.base import Family
from vlm_data.layout import Layout
from vlm_data.objective import count_items
from vlm_data.sample import Sample, Tokens, frames_of
from vlm_data.transforms.plans import MediaPlan

FILLER_LENGTH = 2


class Draft:
    """Never shown to users: HF models take raw uint8 pixels without complaint and train on garbage.

    Attributes:
        supervised: the tokens that count in the loss.
        items: what its own loss is a mean over, which is those unless the samples are weighted or pairs.
        skipped: the errors of the samples left out.
        allowance: how many errors its samples add to the error budget.
    """

    ends_window, has_media = True, False
    viewer: Displays | None = None

    def __init__(
        self,
        family: Family,
        pad_id: int,
        samples: Sequence[Sample],
        layout: Layout,
        dummies: Sequence[Tokens],
    ) -> None:
        """The vision tower is called at least once for each of `dummies`, which stand in where no sample does that."""
        self._family, self._pad_id, self._layout = family, pad_id, layout
        self.allowance = sum([sample.error_budget or 0 for sample in samples])
        self.skipped = [sample.error for sample in samples if sample.error is not None]
        samples = [sample for sample in samples if sample.error is None]
        self._pixels: dict[str, PixelBuffer | torch.Tensor] = {}
        if any(sample.media or (sample.rejected and sample.rejected.media) for sample in samples):
            samples, self.has_media = self._decode(samples), True

        # Where no sample is left, filler keeps this rank in step with the others.
        sides = [side for sample in samples for side in sample.sides]
        self._samples = [side.tokens for side in sides] or [Tokens.blank(FILLER_LENGTH, pad_id)]
        self._origins = [side.origin and side.origin[:4] for side in sides]
        self._chosen = [side.is_chosen for side in sides] if layout.objective == "preference" else None
        self._fitted = [action for sample in samples for action in sample.fitted]
        self.supervised = sum([sample.supervised for sample in self._samples])
        self._tokens = sum([len(side.tokens.ids) for side in sides])
        self.items: float = self.supervised
        if layout.objective is not None:
            self.items = count_items(layout.objective, [sample.tokens.supervised for sample in samples])
        self._plans = [plan for sample in self._samples for _, plan in sample.media]
        self._dummies: list[Tokens] = []
        for dummy in dummies:
            plan = dummy.media[0][1] if dummy.media else family.dummy_plan
            if len(self._pixels) < len(dummies) and (key := family.pixel_key(plan)) not in self._pixels:
                self._pixels[key] = blank = self._buffer([plan], shared=False)
                blank.array[...] = 0
                self._dummies.append(dummy)
                self._plans.append(plan)
        self._num_items: float | None = None if samples else 1.0  # or filler's loss would be 0 / 0

    def divide_loss_by(self, num_items: float) -> None:
        self._num_items = num_items

    def pin_memory(self) -> Draft:
        """DataLoader's pinning thread calls this."""
        self._pixels = {key: _cells(pixels).pin_memory() for key, pixels in self._pixels.items()}
        return self

    def finish(self, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> Batch:
        """Lay out the tokens, and normalise the pixels on `device`, where they arrive as uint8."""
        batch = Batch(self._integer_inputs())
        batch.origins, batch.skipped = list(self._placed_origins()), self.skipped
        batch.viewer, batch.laid_out = self.viewer, (self._layout, self._samples)
        if self._fitted:
            batch.fitted.update(self._fitted)
        batch.tokens, batch.supervised, batch.num_items_in_batch = self._tokens, self.supervised, self._num_items
        batch.num_items, batch.chosen, batch.ends_window = self.items, self._chosen, self.ends_window
        if self._layout.objective is not None:
            for key in {"labels", "shift_labels", "loss_weights"} & batch.keys():
                vars(batch)[key] = batch.pop(key)
        elif self._num_items is not None and self._family.takes_extra_keys:
            # Not a tensor, which mixed-precision wrappers would round to bfloat16.
            batch["num_items_in_batch"] = self._num_items
        if not self._family.takes_extra_keys and "shift_labels" in batch:
            vars(batch)["shift_labels"] = batch.pop("shift_labels")
        if device is not None and device.type != "cpu":
            batch = batch.to(device, non_blocking=device.type == "cuda")
        for key, pixels in self._pixels.items():
            assert self._family.transform is not None
            cells = _cells(pixels) if device is None else _cells(pixels).to(device, non_blocking=device.type == "cuda")
            batch[key] = self._family.transform.finish(cells, dtype)
        return batch

    def _integer_inputs(self) -> dict[str, Any]:
        inputs = self._layout.inputs(self._family, self._pad_id, self._samples, self._dummies)
        if self._layout.form == "prompt":
            return inputs
        return inputs | self._family.media_inputs(self._plans, bool(self._dummies)) if self._plans else inputs

    def _placed_origins(self) -> Iterator[Origin | None]:
        for origin, (row, start, sample) in zip(self._origins, self._layout.places(self._samples), strict=False):
            yield None if origin is None else Origin(*origin, row, (start, start + len(sample.ids)))

    def _decode(self, samples: Sequence[Sample]) -> list[Sample]:
        """Fill the pixel buffers, and return the samples that could be read."""
        plans: dict[str, list[MediaPlan]] = {}
        for side in (side for sample in samples for side in sample.sides):
            for _, plan in side.tokens.media:
                plans.setdefault(self._family.pixel_key(plan), []).append(plan)
        in_worker = torch.utils.data.get_worker_info() is not None
        buffers = {key: self._buffer(of_key, shared=in_worker) for key, of_key in plans.items()}
        kept, done = [], dict.fromkeys(buffers, 0)
        for sample in samples:
            before = dict(done)
            try:
                self._cut(sample, buffers, done)
            except DataError as error:
                if sample.error_budget is None or isinstance(error, StorageError):
                    raise error.at(sample.origin) from error.__cause__
                self.skipped.append(DataError(error.cause, sample.origin))
                done = before
            else:
                kept.append(sample)
        for key, buffer in buffers.items():
            if done[key]:
                buffer.array = buffer.array[: done[key]]
                self._pixels[key] = buffer
        return kept

    def _cut(self, sample: Sample, buffers: dict[str, PixelBuffer], done: dict[str, int]) -> None:
        """A medium that the two sides of a pair share has one plan, and is decoded once."""
        assert self._family.transform is not None
        decoded: dict[int, Any] = {}
        for side in sample.sides:
            for number, (medium, (_, plan)) in enumerate(zip(side.media, side.tokens.media, strict=True)):
                key = self._family.pixel_key(plan)
                out = buffers[key].array[done[key] : done[key] + plan.cells]
                if (first := decoded.setdefault(id(medium), out)) is out:
                    frames = frames_of(medium, plan)
                    frames = frames if sample.augment is None else sample.augment(frames, number)
                    self._family.transform.cut_frames(frames, plan, out)
                else:
                    out[...] = first
                done[key] += plan.cells

    def _buffer(self, plans: Sequence[MediaPlan], *, shared: bool) -> PixelBuffer:
        assert self._family.transform is not None
        shape = (sum(plan.cells for plan in plans), *self._family.transform.cell_shape(plans[0].kind))
        return PixelBuffer.empty(shape, shared=shared)


def _cells(pixels: PixelBuffer | torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(pixels.array) if isinstance(pixels, PixelBuffer) else pixels
