"""A record to a `Conversation`: OpenAI and HF `messages`, and LLaVA and ShareGPT `conversations`."""

import re
from collections.abc import Mapping
from typing import Any

from vlm_data.conversation import Conversation, MediaPart, Role, Turn
from vlm_data.errors import DataError
from vlm_data.formats.media import are_frames, read_media
from vlm_data.formats.parts import as_list, is_empty, place_media, read_content, same_names

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
# Training on a record while ignoring one of these would silently teach something else.
_UNSUPPORTED_RECORD_KEYS = frozenset(
    {"audio", "audios", "tools", "functions", "objects", "history", "chat_template_kwargs"}
    | {"chosen", "rejected", "rejected_response", "rejected_messages", "rejected_images"}
)
_UNSUPPORTED_TURN_KEYS = frozenset(
    {
        "tool_calls",
        "function_call",
        "reasoning_content",
        "reasoning",
        "thinking",
        "image",
        "images",
        "image_url",
        "video",
        "videos",
        "video_url",
        "audio",
    }
)
_MEDIA_LIKE_KEY = re.compile("(image|img|video)s?(_?(path|url|file|name|filename)s?)?", re.IGNORECASE)
_RECORD_VIDEO_OPTIONS = ("video_start", "video_end", "sample_fps")  # names too plain to be mere notes
_LOSS_KEYS = frozenset({"weight", "loss", "loss_weight", "loss_scale", "train"})


def read_conversation(record: Any) -> Conversation:
    """Null fields count as absent, since tables fill the gaps of a shared schema with them."""
    if not isinstance(record, Mapping):
        raise DataError(f"a record must be an object, not {type(record).__name__}.")
    _refuse(record, _UNSUPPORTED_RECORD_KEYS)
    if record.get("label") is False:
        raise DataError('"label": false marks an unwanted answer, and such records are not supported.')
    messages = _either(record, "messages", "conversations")
    if messages is None:
        raise DataError(f'the record has no "messages" or "conversations". Its keys are {list(record)!r:.200}.')
    if not isinstance(messages, list | tuple):
        raise DataError(f"the messages must be a list, not {type(messages).__name__}.")

    turns = []
    for number, message in enumerate(messages, 1):
        try:
            turns.append(_read_turn(message))
        except DataError as error:
            raise DataError(f"turn {number}: {error.cause}") from None
    if (system := record.get("system")) and turns[0] != (opening := Turn("system", read_content(system))):
        if turns[0].role == "system":
            raise DataError('the record has a "system" field and a different system turn. Keep one.')
        turns.insert(0, opening)
    images = [read_media(image, "image") for image in as_list(_either(record, "images", "image"))]
    # LLaVA-Video's records mark their video with <image>.
    turns = place_media(turns, _listed_videos(record), "video", ["<video>"] if images else ["<video>", "<image>"])
    conversation = Conversation(place_media(turns, images, "image", ["<image>"]))
    if len(record) > 1:
        _refuse_misnamed(record, conversation)
    return conversation


def _listed_videos(record: Mapping[str, Any]) -> list[MediaPart]:
    entries = as_list(_either(record, "videos", "video"))
    shared = {key: record.get(key) for key in _RECORD_VIDEO_OPTIONS}
    return [read_media({**shared, "video": one}, "video") for one in ([entries] if are_frames(entries) else entries)]


def _refuse_misnamed(record: Mapping[str, Any], conversation: Conversation) -> None:
    """Beside real media or a system turn these keys are only notes. Alone, they would be lost."""
    if record.get("system_prompt") and conversation.turns[0].role != "system":
        raise DataError('"system_prompt" is not read. Rename it "system", or remove it.')
    for key in _RECORD_VIDEO_OPTIONS:
        if record.get(key) is not None and any(p.kind == "video" and key not in p.options for p in conversation.media):
            raise DataError(f'"{key}" is read only for the videos in "videos". Put it in the part.')
    if not conversation.media:
        for key, value in record.items():
            if (match := _MEDIA_LIKE_KEY.fullmatch(str(key))) and not is_empty(value):
                kind = "video" if match[1].lower() == "video" else "image"
                raise DataError(f'"{key}" is not read, so the record has no {kind}. Rename it "{kind}s", or remove it.')


def _read_turn(message: Any) -> Turn:
    if not isinstance(message, Mapping):
        raise DataError(f"a turn must be an object, not {type(message).__name__}.")
    name = message.get("role") or message.get("from")
    role = _ROLES.get(str(name).strip().lower())
    if role is None:
        raise DataError(f'the "role" or "from" is {name!r:.40}, and must be one of {", ".join(_ROLES)}.')
    if len(message) > 2:
        _refuse(message, _UNSUPPORTED_TURN_KEYS)
        for key in _LOSS_KEYS.intersection(message):
            if message[key] not in (None, role == "assistant"):
                raise DataError(f'"{key}": {message[key]!r:.40} is not supported; all answers, and only they, train.')
    content = message.get("content")
    parts = read_content(message.get("value") if content is None else content)
    if role == "assistant" and not all(isinstance(part, str) for part in parts):
        raise DataError("an answer holds an image or video, which a model cannot be trained to produce.")
    return Turn(role, parts)


def _either(record: Mapping[str, Any], first: str, second: str) -> Any:
    values = [record[key] for key in (first, second) if not is_empty(record.get(key))]
    if len(values) == 2 and not same_names(as_list(values[0]), as_list(values[1])):
        raise DataError(f'the record has both "{first}" and "{second}". Keep one.')
    return values[0] if values else None


def _refuse(fields: Mapping[str, Any], unsupported: frozenset[str]) -> None:
    for key in sorted(unsupported.intersection(fields)):
        if not is_empty(fields[key]) and fields[key] != "[]":
            raise DataError(f'"{key}" is not supported here, and training without it would be wrong.')
