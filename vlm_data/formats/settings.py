"""What a record sets for all its turns: a weight, template variables and media limits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vlm_data.conversation import Conversation, MediaPart, Part
from vlm_data.errors import DataError
from vlm_data.formats.media import IMAGE_OPTIONS, VIDEO_OPTIONS, read_options
from vlm_data.formats.turns import read_weight
from vlm_data.formats.values import is_empty, number, structured


def with_settings(conversation: Conversation, record: Mapping[str, Any]) -> Conversation:
    return _with_variables(_weighted(conversation, record), record.get("chat_template_kwargs"))


def _weighted(conversation: Conversation, record: Mapping[str, Any]) -> Conversation:
    """A plain "weight" that is no number may be a note on anything."""
    keys = ["loss_weight", "loss_scale", "sample_weight"]
    keys += ["weight"] if "weight" in record and number(record["weight"]) is not None else []
    if (factor := read_weight(record, keys)) in (None, 1):
        return conversation
    scaled = [turn._replace(weights=tuple(weight * factor for weight in turn.weights)) for turn in conversation.turns]
    return conversation._replace(turns=scaled)


def _with_variables(conversation: Conversation, given: Any) -> Conversation:
    """ms-swift puts media limits among a record's template variables."""
    if is_empty(given := structured(given, '"chat_template_kwargs"')):
        return conversation
    if not isinstance(given, Mapping):
        raise DataError(f'"chat_template_kwargs" must be an object, not {given!r:.60}.')
    variables = {str(key): value for key, value in given.items() if value is not None}
    limits = {"image": read_options(variables, "image")}
    variables = {key: value for key, value in variables.items() if key not in IMAGE_OPTIONS}
    limits["video"] = read_options(variables, "video")
    variables = {key: value for key, value in variables.items() if key not in VIDEO_OPTIONS}
    if not all(isinstance(value, str | int | float) for value in variables.values()):
        raise DataError(f'"chat_template_kwargs" may hold only switches, numbers and text, not {variables!r:.60}.')

    def limited(part: Part) -> Part:
        return replace(part, options={**limits[part.kind], **part.options}) if isinstance(part, MediaPart) else part

    turns = [turn._replace(parts=list(map(limited, turn.parts))) for turn in conversation.turns]
    return Conversation(turns, conversation.tools, tuple(sorted(variables.items())))
