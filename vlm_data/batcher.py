"""What a model decides about a batch, once its samples are tokens."""

from collections.abc import Sequence

from vlm_data.draft import Draft
from vlm_data.families.base import Family
from vlm_data.layout import Layout
from vlm_data.sample import Sample, Tokens
from vlm_data.view import Viewer
from vlm_data.work import WorkModel


class Batcher:
    """A plain one serves any language model. A `Processor` is one that knows its checkpoint."""

    image_token_id: int | None = None
    video_token_id: int | None = None

    def __init__(self, pad_token_id: int, viewer: Viewer | None) -> None:
        self.pad_token_id, self.viewer = pad_token_id, viewer
        self._family = Family(None)
        self._dummies: tuple[Tokens, ...] = ()
        self.work = WorkModel.of({}, self._family.tower({}))

    def draft(self, samples: Sequence[Sample], layout: Layout, dummies: Sequence[Tokens] = ()) -> Draft:
        """Decode the samples' media. `Collator` is the public way to this."""
        draft = Draft(self._family, self.pad_token_id, samples, layout, dummies)
        draft.viewer = self.viewer
        return draft

    def dummies(self, dummy_media: bool, both_kinds: bool = True) -> tuple[Tokens, ...]:
        """One for each call of the vision tower that every batch must make. Without `both_kinds`, one is enough."""
        if not dummy_media and not self._family.needs_pixels:
            return ()
        return self._dummies if both_kinds else self._dummies[:1]
