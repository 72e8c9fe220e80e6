"""A batch as it leaves a worker: decoded and resized, but still uint8 and unpadded, an eighth of its final size."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch

from vlm_data import layout
from vlm_data.batch import Batch
from vlm_data.buffers import PixelBuffer
from vlm_data.errors import DataError
from vlm_data.families.base import Family
from vlm_data.sample import Sample, Tokens

Form: TypeAlias = Literal["padded", "packed", "prompt"]


class Draft:
    """Never shown to users: HF models take raw uint8 pixels without complaint and train on garbage."""

    def __init__(
        self, family: Family, pad_id: int, samples: Sequence[Sample], form: Form, dummy: Tokens | None
    ) -> None:
        """`dummy` is used only if no sample has an image."""
        self._family, self._pad_id, self._form = family, pad_id, form
        self._samples = [sample.tokens for sample in samples]
        self._origins = [sample.origin for sample in samples]
        self._fitted = [action for sample in samples for action in sample.fitted]
        plans = [plan for sample in self._samples for _, plan in sample.images]
        self._dummy = None if plans else dummy
        self._plans = plans if self._dummy is None else [family.dummy_plan]
        self._pixels: PixelBuffer | torch.Tensor | None = self._decode(samples) if self._plans else None

    def pin_memory(self) -> "Draft":
        """DataLoader's pinning thread calls this."""
        if isinstance(self._pixels, PixelBuffer):
            self._pixels = torch.from_numpy(self._pixels.array).pin_memory()
        return self

    def finish(self, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> Batch:
        """Lay out the tokens, and normalise the pixels on `device`, where they arrive as uint8."""
        batch = Batch(self._integer_inputs())
        batch.origins, batch.fitted = self._origins, Counter(self._fitted)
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
        arrange = layout.packed if self._form == "packed" else layout.padded
        inputs = arrange(self._family, self._pad_id, self._samples, self._dummy)
        return inputs | self._family.image_inputs(self._plans, self._dummy is not None) if self._plans else inputs

    def _decode(self, samples: Sequence[Sample]) -> PixelBuffer:
        transform = self._family.transform
        assert transform is not None
        shape = (sum(plan.cells for plan in self._plans), 3, transform.cell_side, transform.cell_side)
        pixels = PixelBuffer.empty(shape, shared=torch.utils.data.get_worker_info() is not None)
        done = 0
        for sample in samples:
            for image, (_, plan) in zip(sample.images, sample.tokens.images, strict=True):
                try:
                    transform.cut(image, plan, pixels.array[done : done + plan.cells])
                except DataError as error:
                    raise error.at(sample.origin) from error.__cause__
                done += plan.cells
        pixels.array[done:] = 0  # a dummy's cells
        return pixels
