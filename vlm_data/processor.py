"""A checkpoint's tokenizer, chat template and media transform, working together."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vlm_data import qwen_chatml
from vlm_data.batch import Batch
from vlm_data.batcher import Batcher
from vlm_data.buffers import release_freed_memory
from vlm_data.chat import ChatEncoder, EncodedChat
from vlm_data.checkpoint import Checkpoint
from vlm_data.errors import DataError
from vlm_data.escape import ChatTokenizer
from vlm_data.families import pick_family
from vlm_data.fingerprint import as_json, digest_of
from vlm_data.formats import read_conversation
from vlm_data.formats.media import read_media
from vlm_data.grounding import Located, Notation, read_boxes
from vlm_data.layout import Layout
from vlm_data.media.image import ImageInput
from vlm_data.media.video import VideoInput
from vlm_data.sample import Sample, Tokens
from vlm_data.sample_maker import SampleMaker
from vlm_data.transforms.plans import MediaPlan, VideoPlan
from vlm_data.transforms.video import MediaTransform
from vlm_data.view import Viewer
from vlm_data.work import WorkModel

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")


class Processor(Batcher):
    """Turns conversations into a model's inputs. Make one with `from_pretrained` or `from_hf`.

    Attributes:
        context_length: the model's, or None if its files give none.
        image_token_id, video_token_id: the ids of the placeholders, or None for a text-only model.
        pad_token_id: the id that fills a padded row.
        work: estimates a sample's compute, for balancing ranks.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        preprocessing: str | None = None,
        system_message: str | None = None,
        box_format: Literal["markup", "plain"] | None = None,
        **settings: Any,
    ) -> None:
        self.name, self.folder = checkpoint.name, checkpoint.folder
        self._family = family = pick_family(checkpoint)(checkpoint)
        self._apply(settings, also_known=("chat_template", "chat_template_kwargs", "preprocessing", "box_format"))
        if box_format not in (None, "markup", "plain"):
            raise ValueError(f'box_format must be "markup" or "plain", not {box_format!r}.')
        self.chatml = qwen_chatml.from_settings(preprocessing, system_message, chat_template or chat_template_kwargs)
        source = qwen_chatml.TEMPLATE if self.chatml else chat_template or family.chat_template(checkpoint)
        if source is None:
            raise ValueError(f"{checkpoint.name} has no chat template. Pass one with chat_template=.")
        self.tokenizer = tokenizer = ChatTokenizer(checkpoint.load_tokenizer(), source, family.control_tokens)
        needed = family.control_tokens + (qwen_chatml.TOKENS if self.chatml else ())
        if missing := [token for token in needed if token not in tokenizer.added_ids]:
            raise ValueError(f"The tokenizer of {checkpoint.name} lacks {', '.join(missing)}.")
        self.image_token_id = tokenizer.added_ids.get(family.image_token)
        self.video_token_id = tokenizer.added_ids.get(family.video_token)
        placeholders = {id_ for id_ in (self.image_token_id, self.video_token_id) if id_ is not None}
        chat = ChatEncoder(
            tokenizer, source, chat_template_kwargs or {}, placeholders, family.media_text, family.markup, self.chatml
        )
        notation = family.box_markup if (box_format or family.box_format) == "markup" else Notation()
        self.maker = SampleMaker(family, tokenizer, chat, notation, self.chatml is not None)
        self._box_format = box_format

        self.context_length = checkpoint.context_length
        self.pad_token_id, self.viewer = tokenizer.pad_id, Viewer(tokenizer, family)
        tower = family.tower(checkpoint.config.get("vision_config") or {})
        self.work = WorkModel.of(checkpoint.language_config, tower)
        variables = {**tokenizer.template_variables, **(chat_template_kwargs or {})}
        used = sorted(item for item in variables.items() if item[0] in source)
        self._template_digest = digest_of([source, used, *(self.chatml or ())])
        self._dummies = tuple(map(self._make_dummy, family.dummy_texts))
        release_freed_memory()  # parsing a vocabulary leaves about 90 MB

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **settings: Any) -> Processor:
        """Load from a folder or the hub. The family and every default come from the checkpoint's files.

        Settings: `min_pixels`, `max_pixels`, `max_frame_pixels` and `max_video_pixels` (Qwen); `min_tiles`,
        `max_tiles` and `frame_prefix` (InternVL); `fps`, `max_frames` and `video_backend`; `chat_template` and
        `chat_template_kwargs`; `preprocessing="qwen-chatml"` and its `system_message`; `box_format`; and for the
        hub `revision`, `token`, `cache_dir` and `local_files_only`.
        """
        hub_options = {option: settings.pop(option) for option in _HUB_OPTIONS if option in settings}
        return cls(Checkpoint.load(name, **hub_options), **settings)

    @classmethod
    def from_hf(cls, hf_processor: Any, **settings: Any) -> Processor:
        """Copy a Hugging Face processor or tokenizer as it is now, with its added tokens and settings."""
        return cls(Checkpoint.from_hf(hf_processor), **settings)

    def with_settings(self, **settings: Any) -> Processor:
        """A processor with other media settings, such as for one source of a mixture. It shares the tokenizer."""
        other = copy.copy(self)
        other._family = copy.copy(self._family)
        other._apply(settings)
        other.maker = replace(self.maker, family=other._family, chat=copy.copy(self.maker.chat))
        other.maker.chat.markup = other._family.markup
        return other

    def identity(self, *, with_limits: bool = True) -> dict[str, Any]:
        """All that decides a sample's tokens. Without limits, what the samples of one batch must have in common."""
        family = self._family
        shared = {"family": type(family).__name__, "tokenizer": self.tokenizer.digest, "model size": self.work}
        pixels = {} if self.transform is None else as_json(asdict(self.transform))
        pixels.pop("video_backend", None)
        if with_limits:
            return shared | pixels | {"chat template": self._template_digest, "box_format": self._box_format}
        return shared | {name: value for name, value in pixels.items() if name not in family.settings}

    @property
    def transform(self) -> MediaTransform | None:
        """The checkpoint's `QwenPatchify`, `Qwen3Patchify` or `InternVLTiling`."""
        return self._family.transform

    def __call__(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        images: Sequence[ImageInput] | ImageInput | None = None,
        videos: Sequence[VideoInput] | VideoInput | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
    ) -> Batch:
        """One conversation as a batch of one: with labels, or with a generation prompt for `model.generate`."""
        if not isinstance(messages, list | tuple):
            raise DataError(f"the messages must be a list, not {type(messages).__name__}.")
        conversation = read_conversation(list(messages), {"images": images, "videos": videos, "tools": tools})
        if add_generation_prompt:
            return self.draft([self.maker.prompt(conversation, Path())], Layout("prompt")).finish()
        sample = self.maker.sample([conversation], Path())
        if sample.tokens.weights:
            raise DataError("its weights would be ignored. Use a ConversationDataset with loss_weighting.")
        batch = self.draft([sample], Layout("padded"), self.dummies(False)).finish()
        if not sample.tokens.answers:
            del batch["labels"]  # the loss would be NaN
        return batch

    def read_boxes(self, text: str, image: ImageInput | Mapping[str, Any] | Sample, image_id: int = 0) -> list[Located]:
        """The boxes and points in a model's text, in pixels of the upright source image.

        `image` is what the model was shown: a source, a part with its own size limits, or a dataset's sample, whose
        images may have been shrunk to fit. `image_id` picks one of a sample's.
        """
        if isinstance(image, Sample):
            media, plans = image.media, [plan for _, plan in image.tokens.media]
        else:
            media, plans = self.maker.plan([read_media(image, "image")], Path())
        return read_boxes(text, self.maker.canvases(media, plans)[image_id])

    def decode(self, ids: Any, *, skip_special_tokens: bool = True) -> Any:
        """A row of ids as a string, or several rows as a list of strings.

        Control tokens are skipped, and so is `IGNORE_INDEX`. Markup such as `<think>` or box tokens always stays.
        """
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        ids = [ids] if isinstance(ids, int) else ids
        if len(ids) and np.ndim(ids[0]):
            return [self.decode(row, skip_special_tokens=skip_special_tokens) for row in ids]
        return self.tokenizer.decode_chat(list(map(int, ids)), skip_control=skip_special_tokens)

    def _apply(self, settings: Mapping[str, Any], also_known: Sequence[str] = ()) -> None:
        settings = {name: value for name, value in settings.items() if value is not None}
        if unknown := settings.keys() - self._family.settings:
            known = ", ".join([*self._family.settings, *also_known]) or "none"
            raise ValueError(f"{', '.join(sorted(unknown))} cannot apply to {self.name}. Its settings: {known}.")
        self._family.apply(settings)

    def _make_dummy(self, text: str) -> Tokens:
        ids, plan = self.tokenizer.encode(text), self._family.dummy_plan
        # A video without its text: the positions are given, so the model does not look for it.
        video = VideoPlan(plan, (0,), (0.0,), 1.0, (self.video_token_id or 0,), (0,))
        by_id: dict[int | None, MediaPlan] = {self.video_token_id: video, self.image_token_id: plan}
        slots = [position for position, id_ in enumerate(ids) if id_ in by_id]
        return Tokens.expand(EncodedChat(ids, [], slots), [by_id[ids[slot]] for slot in slots])
