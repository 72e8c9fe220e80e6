"""Chosen and rejected answers, for DPO and its kin."""

import sys
from dataclasses import replace
from typing import Any

from vlm_data.conversation import Conversation
from vlm_data.datasets import ConversationDataset, require_answer
from vlm_data.errors import DataError
from vlm_data.formats import Example
from vlm_data.processor import Processor


class PreferenceDataset(ConversationDataset):
    """One pair is one `Sample`, whose other side is `sample.rejected`. In a batch, the two are neighbours.

    It takes the arguments of `ConversationDataset` that do not say what is trained. `max_length` is for each side.

    Args:
        unpaired: take single answers with a true or false "label" too, as KTO does.
    """

    def __init__(self, data: Any, processor: Processor, *, unpaired: bool = False, **options: Any) -> None:
        for name in ("train_on", "split_turns", "loss_weighting"):
            if options.get(name) not in (None, False, "answers"):
                raise ValueError(f"{name} cannot apply to preference pairs: what the two sides differ in is trained.")
        super().__init__(data, processor, **options)
        self.objective, self._unpaired = "preference", unpaired
        self.limit = replace(self.limit, max_pair_length=sys.maxsize)

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"unpaired": self._unpaired}

    def _sides(self, example: Example, answer: tuple[int, int] | None) -> dict[bool, Conversation]:
        chosen, rejected, label = example
        require_answer(chosen, label)
        if rejected is not None:
            require_answer(rejected, label)
            return {True: chosen, False: rejected}
        if not isinstance(label, bool):
            raise DataError('it has no rejected answer, and no "label" that is true or false.')
        if not self._unpaired:
            raise DataError('it has a "label" and no rejected answer. For such data, as in KTO, pass unpaired=True.')
        return {label: chosen.only(chosen.trained[-1])}
