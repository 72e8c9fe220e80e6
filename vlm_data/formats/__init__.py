"""A record, in any trainer's format, to a `Conversation`.

`schemas` finds its messages, `turns` reads them, and `placing` and `boxes` put in what the record lists beside them.
A field that would change what is learned is either read or refused.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vlm_data.conversation import Conversation, MediaPart, Turn
from vlm_data.errors import DataError
from vlm_data.formats.boxes import place_objects, read_img_tags
from vlm_data.formats.listed import MEDIA_KEYS, listed_entries, listed_images, listed_videos, refuse_unread, require_few
from vlm_data.formats.pairs import fields_of, past_the_prompt
from vlm_data.formats.parts import NO_AUDIO
from vlm_data.formats.placing import MEDIA_IN_ANSWER, place_media
from vlm_data.formats.schemas import TEXT_KEYS, Messages, find_messages
from vlm_data.formats.settings import with_settings
from vlm_data.formats.tools import read_tools, shows_tools
from vlm_data.formats.turns import read_turns
from vlm_data.formats.values import is_empty, number, one_of, tidied

_LISTED_KEYS = frozenset({"system", "system_prompt", "tools", "functions", "file_name", *MEDIA_KEYS})


class Example(NamedTuple):
    conversation: Conversation
    rejected: Conversation | None  # the other side of a preference pair
    label: Any  # True or False where it can say, as in KTO's data, whether the answer is wanted

    @property
    def media(self) -> list[MediaPart]:
        return self.conversation.media + (self.rejected.media if self.rejected else [])

    def with_sources(self, change: Callable[[Any], Any]) -> Example:
        rejected = self.rejected and self.rejected.with_sources(change)
        return Example(self.conversation.with_sources(change), rejected, self.label)


def read_example(record: Any, *, chats_only: bool = False) -> Example:
    """A lone answer is a document, unless it is listed as a message and those are for `chats_only`."""
    fields = tidied(record)
    if "input" in fields and isinstance(fields["input"], Mapping) and "messages" in fields["input"]:  # OpenAI's pairs
        fields = tidied(fields.pop("input")) | fields
    if ("audio" in fields or "audios" in fields) and listed_entries(fields, "audio"):
        raise DataError(NO_AUDIO)
    (messages, rejected), label = find_messages(fields), fields.get("label", fields.get("kto_tag"))
    if label is not None and number(label) in (0, 1):
        label = number(label) == 1
    if rejected is not None:
        chosen = read_conversation(messages, fields_of("chosen", fields))
        other = read_conversation(rejected, fields_of("rejected", fields), may_leave_objects=True)
        return Example(*past_the_prompt(chosen, other), label)
    is_chat = chats_only and ("messages" in fields or "conversations" in fields)
    conversation = read_conversation(messages, fields, may_be_document=not is_chat)
    if conversation.turns[0].role == "document" and "caption" in fields and not conversation.media:
        raise DataError(f'it has a "caption" but no "image" or "video". Its keys are {list(fields)!r:.200}.')
    return Example(conversation, None, label)


def read_conversation(
    messages: Messages, record: Mapping[str, Any], *, may_be_document: bool = False, may_leave_objects: bool = False
) -> Conversation:
    """`record` holds what goes with the messages, such as "images" or "tools"."""
    turns, has_lists = read_turns(messages), not _LISTED_KEYS.isdisjoint(record)
    tools: tuple[dict[str, Any], ...] = ()
    if not turns:
        raise DataError("it has no turns.")
    if has_lists:
        turns = _with_system(turns, one_of(record, ("system", "system_prompt")))
        tools = read_tools(one_of(record, ("tools", "functions")))
        tools = () if shows_tools(turns[0], tools) else tools
    if may_be_document and len(turns) == 1 and turns[0].role == "assistant" and not tools:
        turns = turns if turns[0].calls or turns[0].reasoning else [turns[0]._replace(role="document")]
    images = listed_images(record) if has_lists else []
    if not images and ("conversations" in record or "query" in record):
        turns = read_img_tags(turns)
    media = Conversation(turns).media
    if media and Conversation([turn for turn in turns if turn.role == "assistant"]).media:
        raise DataError(MEDIA_IN_ANSWER)
    if media or has_lists:
        # LLaVA-Video's records mark their video with <image>.
        turns = place_media(turns, listed_videos(record), "video", ["<video>"] if images else ["<video>", "<image>"])
        turns = place_media(turns, images, "image", ["<image>"])
        require_few(media := Conversation(turns).media)
    if len(record) == 1:
        return Conversation(turns, tools)
    refuse_unread(record, media, TEXT_KEYS)
    if not is_empty(record.get("objects")):
        turns = place_objects(turns, record["objects"], may_leave_objects)
    return with_settings(Conversation(turns, tools), record)


def _with_system(turns: list[Turn], system: Any) -> list[Turn]:
    if system is None or turns[:1] == (opening := read_turns([{"role": "system", "content": system}])):
        return turns
    if turns[0].role == "system":
        raise DataError('the record has a "system" field and a different system turn. Keep one.')
    return opening + turns
