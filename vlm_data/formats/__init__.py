"""A record, in any trainer's format, to a `Conversation`.

`schemas` finds its messages, `turns` reads them, and `placing` and `boxes` put in what the record lists beside them.
A field that would change what is learned is either read or refused.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from vlm_data.conversation import Conversation, MediaPart, Part, Turn
from vlm_data.errors import DataError
from vlm_data.formats.boxes import place_objects, read_img_tags
from vlm_data.formats.media import IMAGE_OPTIONS, VIDEO_OPTIONS, are_frames, read_media, read_options
from vlm_data.formats.parts import NO_AUDIO
from vlm_data.formats.placing import MEDIA_IN_ANSWER, place_media
from vlm_data.formats.schemas import Messages, find_messages
from vlm_data.formats.tools import read_tools
from vlm_data.formats.turns import read_turns, read_weight
from vlm_data.formats.values import as_list, is_empty, number, one_of, structured, tidied

MAX_MEDIA = 2048

_LISTED_KEYS = frozenset({"system", "system_prompt", "tools", "functions", "image", "images", "video", "videos"})
_MEDIA_LIKE_KEY = re.compile("(image|img|video)s?(_?(path|url|file|name|filename|bytes|base64)s?)?")
_RECORD_VIDEO_OPTIONS = ("video_start", "video_end", "sample_fps")  # names too plain to be mere notes
_WRITTEN_LIST = re.compile(r"""\[\s*(\]|["'{\[].*\])""", re.DOTALL)


class Example(NamedTuple):
    conversation: Conversation
    rejected: Conversation | None  # the other side of a preference pair
    label: Any  # in KTO's data, whether the answer is wanted


def read_example(record: Any, *, chats_only: bool = False) -> Example:
    """A lone answer is a document, unless it is listed as a message and those are for `chats_only`."""
    fields = tidied(record)
    if "input" in fields and isinstance(fields["input"], Mapping):  # OpenAI's preference pairs
        fields = tidied(fields.pop("input")) | fields
    if ("audio" in fields or "audios" in fields) and _listed(fields, "audio"):
        raise DataError(NO_AUDIO)
    messages, rejected = find_messages(fields)
    is_chat = rejected is not None or (chats_only and ("messages" in fields or "conversations" in fields))
    conversation, label = read_conversation(messages, fields, may_be_document=not is_chat), _label(fields)
    if rejected is None:
        return Example(conversation, None, label)
    own = {key.removeprefix("rejected_"): value for key, value in fields.items() if key.startswith("rejected_")}
    for key, value in own.items():
        if not is_empty(value):
            fields = {name: value for name, value in fields.items() if f"{name}s" != key} | {key: value}
    return Example(*_past_what_is_shared(conversation, read_conversation(rejected, fields)), label)


def read_conversation(messages: Messages, record: Mapping[str, Any], *, may_be_document: bool = False) -> Conversation:
    """`record` holds what goes with the messages, such as "images" or "tools"."""
    turns = read_turns(messages)
    tools: tuple[dict[str, Any], ...] = ()
    has_lists = not _LISTED_KEYS.isdisjoint(record)
    if not turns:
        raise DataError("it has no turns.")
    if has_lists:
        turns = _with_system(turns, one_of(record, ("system", "system_prompt")))
        tools = read_tools(one_of(record, ("tools", "functions")))
    if may_be_document and len(turns) == 1 and turns[0].role == "assistant" and not tools:
        turns = turns if turns[0].calls or turns[0].reasoning else [turns[0]._replace(role="document")]
    images = [read_media(image, "image") for image in _listed(record, "image")] if has_lists else []
    if not images and ("conversations" in record or "query" in record):
        turns = read_img_tags(turns)
    conversation = Conversation(turns, tools)
    media = conversation.media
    if media and Conversation([turn for turn in turns if turn.role == "assistant"]).media:
        raise DataError(MEDIA_IN_ANSWER)
    if media or has_lists:
        # LLaVA-Video's records mark their video with <image>.
        turns = place_media(turns, _videos(record), "video", ["<video>"] if images else ["<video>", "<image>"])
        conversation = Conversation(place_media(turns, images, "image", ["<image>"]), tools)
        media = conversation.media
    if len(media) > MAX_MEDIA:
        raise DataError(f"it has {len(media):,} images and videos, over the limit of {MAX_MEDIA:,}.")
    if len(record) == 1:
        return conversation
    _refuse_misnamed(record, media)
    if not is_empty(record.get("objects")):
        conversation = conversation._replace(turns=place_objects(conversation.turns, record["objects"]))
    return _with_settings(_weighted(conversation, record), record.get("chat_template_kwargs"))


def _label(record: Mapping[str, Any]) -> Any:
    label = record.get("label", record.get("kto_tag"))
    return {"true": True, "false": False}.get(label.strip().lower(), label) if isinstance(label, str) else label


def _listed(record: Mapping[str, Any], kind: str) -> list[Any]:
    value = one_of(record, (f"{kind}s", kind))
    if isinstance(value, str) and _WRITTEN_LIST.fullmatch(value):
        value = structured(value, f'"{kind}s"')
    return [entry for entry in as_list(value) if entry is not None]


def _videos(record: Mapping[str, Any]) -> list[MediaPart]:
    if not (entries := _listed(record, "video")):
        return []
    given = {key: record.get(key) for key in _RECORD_VIDEO_OPTIONS}
    shared = {key: value if number(value) is None else number(value) for key, value in given.items()}
    return [read_media({**shared, "video": one}, "video") for one in ([entries] if are_frames(entries) else entries)]


def _with_system(turns: list[Turn], system: Any) -> list[Turn]:
    if system is None or turns[:1] == (opening := read_turns([{"role": "system", "content": system}])):
        return turns
    if turns[0].role == "system":
        raise DataError('the record has a "system" field and a different system turn. Keep one.')
    return opening + turns


def _weighted(conversation: Conversation, record: Mapping[str, Any]) -> Conversation:
    """A plain "weight" that is no number may be a note on anything."""
    keys = ["loss_weight", "loss_scale", "sample_weight"]
    keys += ["weight"] if "weight" in record and number(record["weight"]) is not None else []
    if (factor := read_weight(record, keys)) in (None, 1):
        return conversation
    scaled = [turn._replace(weights=tuple(weight * factor for weight in turn.weights)) for turn in conversation.turns]
    return conversation._replace(turns=scaled)


def _with_settings(conversation: Conversation, given: Any) -> Conversation:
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


def _past_what_is_shared(chosen: Conversation, rejected: Conversation) -> tuple[Conversation, Conversation]:
    """The turns that both sides start with are the prompt. Each side's last answer never is."""
    last = min(max(side.trained, default=0) for side in (chosen, rejected))
    pairs = zip(chosen.turns[:last], rejected.turns, strict=False)
    shared = next((count for count, (one, other) in enumerate(pairs) if one != other), last)
    return chosen.trained_from(shared), rejected.trained_from(shared)


def _refuse_misnamed(record: Mapping[str, Any], media: list[MediaPart]) -> None:
    """Beside real media these keys are only notes. Alone, they would be lost."""
    for key in _RECORD_VIDEO_OPTIONS:
        if record.get(key) is not None and any(part.kind == "video" and key not in part.options for part in media):
            raise DataError(f'"{key}" is read only for the videos in "videos". Put it in the part.')
    if not media:
        for key, value in record.items():
            if (match := _MEDIA_LIKE_KEY.fullmatch(key)) and (match[2] or match[1] == "img") and not is_empty(value):
                kind = "video" if match[1] == "video" else "image"
                raise DataError(f'"{key}" is not read, so the record has no {kind}. Rename it "{kind}s", or remove it.')
