"""A batch as it leaves a worker: decoded and resized, but still uint8 and unpadded, an eighth of its final size."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data import layout
from vlm_data.batch import Batch
from vlm_data.buffers import PixelBuffer
from vlm_data.errors import DataError, Origin
from vlm_data.families.base import Family
from vlm_data.sample import Sample, Tokens
from vlm_data.transforms import ImageTransform

Form: TypeAlias = Literal["padded", "packed", "prompt"]
FILLER_LENGTH = 2


class Draft:
    """Never shown to users: HF models take raw uint8 pixels without complaint and train on garbage.

    Attributes:
        supervised: the tokens that count in the loss.
        skipped: the errors of the samples left out.
        allowance: how many errors its samples add to the error budget.
    """

    def __init__(
        self,
        family: Family,
        pad_id: int,
        samples: Sequence[Sample],
        form: Form,
        dummy: Tokens | None,
        length: int | None = None,
    ) -> None:
        """`dummy` is used only if no sample has an image."""
        self._family, self._pad_id, self._form, self._length = family, pad_id, form, length
        self.allowance = sum([sample.error_budget or 0 for sample in samples])
        self.skipped = [sample.error for sample in samples if sample.error is not None]
        samples = [sample for sample in samples if sample.error is None]
        self._pixels: PixelBuffer | torch.Tensor | None = None
        if dummy is not None or any(sample.images for sample in samples):
            samples = self._decode(samples, dummy is not None)

        # Where no sample is left, filler keeps this rank in step with the others.
        self._samples = [sample.tokens for sample in samples] or [Tokens.blank(FILLER_LENGTH, pad_id)]
        self._origins = [sample.origin and sample.origin[:4] for sample in samples]
        self._fitted = [action for sample in samples for action in sample.fitted]
        self.supervised = sum([sample.supervised for sample in self._samples])
        plans = [plan for sample in self._samples for _, plan in sample.images]
        self._dummy = None if plans else dummy
        self._plans = plans if self._dummy is None else [family.dummy_plan]
        self._num_items: float | None = None if samples else 1.0  # or filler's loss would be 0 / 0

    def divide_loss_by(self, num_items: float) -> None:
        self._num_items = num_items

    def pin_memory(self) -> "Draft":
        """DataLoader's pinning thread calls this."""
        if isinstance(self._pixels, PixelBuffer):
            self._pixels = torch.from_numpy(self._pixels.array).pin_memory()
        return self

    def finish(self, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> Batch:
        """Lay out the tokens, and normalise the pixels on `device`, where they arrive as uint8."""
        batch = Batch(self._integer_inputs())
        batch.origins, batch.fitted, batch.skipped = list(self._placed_origins()), Counter(self._fitted), self.skipped
        batch.num_items_in_batch = self._num_items
        if self._num_items is not None and self._family.takes_extra_keys:
            # Not a tensor, which mixed-precision wrappers would round to bfloat16.
            batch["num_items_in_batch"] = self._num_items
        if device is not None:
            batch = batch.to(device, non_blocking=device.type == "cuda")
        if self._pixels is not None:
            assert self._family.transform is not None
            cells = torch.from_numpy(self._pixels.array) if isinstance(self._pixels, PixelBuffer) else self._pixels
            if device is not None:
                cells = cells.to(device, non_blocking=device.type == "cuda")
            batch["pixel_values"] = self._family.transform.finish(cells, dtype)
        return batch

    def _integer_inputs(self) -> dict[str, Any]:
        if self._form == "prompt":
            return layout.prompt(self._family, *self._samples)
        if self._form == "packed":
            inputs = layout.packed(self._family, self._pad_id, self._samples, self._dummy, self._length)
        else:
            inputs = layout.padded(self._family, self._pad_id, self._samples, self._dummy)
        return inputs | self._family.image_inputs(self._plans, self._dummy is not None) if self._plans else inputs

    def _placed_origins(self) -> Iterator[Origin | None]:
        row = start = 0
        for origin, sample in zip(self._origins, self._samples, strict=False):
            end = start + len(sample.ids)
            yield None if origin is None else Origin(*origin, row, (start, end))
            row, start = (0, end) if self._form == "packed" else (row + 1, 0)

    def _decode(self, samples: Sequence[Sample], has_dummy: bool) -> list[Sample]:
        """Fill the pixel buffer, and return the samples that could be read."""
        transform = self._family.transform
        assert transform is not None
        dummy_cells = self._family.dummy_plan.cells * has_dummy
        cells = sum(sample.tokens.patches for sample in samples) or dummy_cells
        shape = (cells, 3, transform.cell_side, transform.cell_side)
        pixels = PixelBuffer.empty(shape, shared=torch.utils.data.get_worker_info() is not None)
        kept, done = [], 0
        for sample in samples:
            try:
                _cut_images(transform, sample, pixels.array[done:])
            except DataError as error:
                if sample.error_budget is None:
                    raise error.at(sample.origin) from error.__cause__
                self.skipped.append(DataError(error.cause, sample.origin))
            else:
                kept.append(sample)
                done += sample.tokens.patches
        pixels.array = pixels.array[: done or dummy_cells]
        pixels.array[done:] = 0
        self._pixels = pixels if len(pixels.array) else None
        return kept


def _cut_images(transform: ImageTransform, sample: Sample, out: NDArray[np.uint8]) -> None:
    for number, (image, (_, plan)) in enumerate(zip(sample.images, sample.tokens.images, strict=True)):
        transform.cut(image if sample.augment is None else sample.augment(image, number), plan, out[: plan.cells])
        out = out[plan.cells :]
