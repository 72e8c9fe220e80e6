"""A WebDataset sample: the files, or members, that share a key. Its text makes the record, which names its media.

Members go by what follows the key, such as "json" or "0.jpg". Only JSON and text are parsed, so no data runs as code.
"""

import io
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from vlm_data.conversation import Kind, MediaPart, identity_of
from vlm_data.errors import DataError
from vlm_data.formats import Example, read_example
from vlm_data.formats.listed import MEDIA_KEYS
from vlm_data.formats.media import kind_of
from vlm_data.formats.placing import count_tags
from vlm_data.formats.values import is_empty, tidied
from vlm_data.media.video.frame_list import numbered
from vlm_data.sources import Members, Record

ALIASES = "__members__"  # a field that maps names in the record to members

_TEXT_NAME = re.compile(r"\.(json|txt|text|cls|caption)$")
_SOUND_NAME = re.compile(r"\.(wav|flac|mp3|m4a|ogg|opus)$")
_KINDS: tuple[Kind, ...] = ("image", "video")
_KIND_WORDS: dict[str, Kind] = {"image": "image", "img": "image", "video": "video"}  # in the place of an ending


class Naming(NamedTuple):
    fields: Any  # with the members listed, if the record named no media
    example: Example
    members: Mapping[str, Any]  # by the example's names for them. A folder of frames is a list.


def is_text(member: str) -> bool:
    return _TEXT_NAME.search(f".{member}") is not None


def member_kind(member: str) -> Kind | None:
    return _KIND_WORDS.get(member.rpartition(".")[2]) or kind_of(f".{member}")


def split_sample(key: str, contents: Mapping[str, Any]) -> tuple[dict[str, Any], Members]:
    """The record's fields, and the members that are not text. Text may be bytes, or decoded already."""
    media = {member: content for member, content in contents.items() if not is_text(member)}
    texts = {member: _parsed(key, member, content) for member, content in contents.items() if member not in media}
    fields = texts.pop("json", {})
    if not isinstance(fields, dict | list):
        raise DataError(f"{key}.json must hold a record or a list of messages, not {fields!r:.40}.")
    fields = {"messages": fields} if isinstance(fields, list) else dict(fields)
    kinds, named = set(map(member_kind, media)), dict[str, Any]()
    for member, content in texts.items():
        name = member.rpartition(".")[0] or ("label" if member == "cls" else "caption" if kinds - {None} else "text")
        if named.setdefault(name, content) != content:
            raise DataError(f'{key}.{member} and another of its members differ, and both would be its "{name}".')
    if "video" not in kinds and (sounds := [member for member in media if _SOUND_NAME.search(f".{member}")]):
        named["audio"] = sounds
    if not isinstance(aliases := fields.pop(ALIASES, None) or {}, Mapping):
        raise DataError(f'"{ALIASES}" in {key}.json must be an object.')
    return fields | named, Members(key, media, aliases)


def with_members(record: Record) -> Record:
    """A row that is a sample, as webdataset and Hugging Face give them, becomes one with members."""
    if record.members is not None or not (isinstance(record.fields, Mapping) and "__key__" in record.fields):
        return record
    contents: dict[str, Any] = {}
    others: dict[str, Any] = {}  # fields that a user's `map` put there
    for name, value in record.fields.items():
        if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
            value = value["bytes"] or value["path"]
        if value is not None and not (name := str(name)).startswith("__"):
            is_medium = isinstance(value, bytes) or (member_kind(name) and not isinstance(value, str | list))
            if is_text(name) or is_medium:
                contents[name] = value
            if name not in contents or name in MEDIA_KEYS:
                others[name] = value
    try:
        fields, members = split_sample(str(record.fields["__key__"]), contents)
    except DataError as error:
        raise error.at(record.origin) from None
    return record._replace(fields=fields | others, members=members)


def read_record(record: Record, *, chats_only: bool = False) -> Example:
    """As `read_example`, with each member in the place of its name."""
    _, example, members = name_members(record, chats_only=chats_only)
    return example.with_sources(lambda source: members.get(identity_of(source), source)) if members else example


def name_members(record: Record, *, chats_only: bool = False) -> Naming:
    fields, members = (record := with_members(record)).fields, record.members
    if members is None or not members.media:
        return Naming(fields, read_example(fields, chats_only=chats_only), {})
    try:
        example = read_example(fields, chats_only=chats_only)
    except DataError:
        if any(not is_empty(value) for key, value in tidied(fields).items() if key in MEDIA_KEYS):
            raise
        example = None
    if example is None or not example.media:
        if not any(map(member_kind, members.media)) and not {"audio", "images"} & tidied(fields).keys():
            raise DataError(
                f"the member {members.key}.{next(iter(members.media))} is not read, so the record has no media. "
                'Name it in "images" or "videos", or if it is neither, give the record "images": [] with convert=.'
            )
        fields = {**tidied(fields), **_listed(members, example)}
        example = read_example(fields, chats_only=chats_only)
    return Naming(fields, example, _matched(example.media, members))


def _parsed(key: str, member: str, content: Any) -> Any:
    if not isinstance(content, bytes):
        return content
    try:
        if member.endswith("json"):
            return json.loads(content)  # img2dataset writes NaN, which the quicker parser refuses
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read().rstrip()
    except UnicodeError:
        raise DataError(f"{key}.{member} is not UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{key}.{member} is not valid JSON: {error}.") from None


def _listed(members: Members, example: Example | None) -> dict[str, list[str]]:
    """The media of a record that names none. Where its text has tags, those say which members are meant."""
    found = {kind: [member for member in members.media if member_kind(member) == kind] for kind in _KINDS}
    turns = [turn for turn in example.conversation.turns if turn.role != "assistant"] if example else []
    tagged = [kind for kind in _KINDS if any(count_tags(turn, f"<{kind}>") for turn in turns)]
    if len(tagged) == 1:  # LLaVA-Video marks a video with <image>, and images under <video> are its frames
        kind: Kind = "video" if tagged == ["video"] or not found["image"] else "image"
        found = {kind: found[kind] or found["image"]}
    return {f"{kind}s": _in_order(members.key, names) for kind, names in found.items() if names}


def _matched(parts: list[MediaPart], members: Members) -> dict[str, Any]:
    """A name that is no member's stands for one that nothing names, or else is a path or URL like any other."""
    matched: dict[str, str | list[str]] = {}
    unknown: dict[Kind, dict[str, None]] = {kind: {} for kind in _KINDS}
    for part in parts:
        is_frames = isinstance(part.source, list)
        for name in part.source if is_frames else [part.source]:
            if isinstance(name, str) and not name.startswith("data:"):
                if member := _member_named(name, members):
                    matched[name] = member
                else:
                    unknown["image" if is_frames else part.kind][name] = None
    for kind, names in unknown.items():
        taken = {member for member in matched.values() if isinstance(member, str)} if names else members.media
        if spare := [member for member in members.media if member not in taken and member_kind(member) == kind]:
            if len(spare) != len(names):
                raise DataError(
                    f"it names the {kind}s {list(names)!r:.100}, but the members of {members.key} are {spare!r:.100}."
                )
            ordered, bases = _in_order(members.key, spare), [name.rpartition("/")[2].lower() for name in names]
            if bases != ordered and sorted(bases) == sorted(ordered):
                raise DataError(
                    f"it is not known if {list(names)!r:.100} mean {members.key}'s members by name or place."
                )
            matched.update(zip(names, ordered, strict=True))
    content = members.media.get
    return {name: content(one) if isinstance(one, str) else list(map(content, one)) for name, one in matched.items()}


def _member_named(name: str, members: Members) -> str | list[str] | None:
    if (alias := members.aliases.get(name)) is not None:
        if not all(str(member) in members.media for member in (alias if isinstance(alias, list) else [alias])):
            raise DataError(f"{members.key} has no member {alias!r:.60}.")
        return list(map(str, alias)) if isinstance(alias, list) else str(alias)
    base, _, rest = name.rpartition("/")[2].partition(".")
    member = rest.lower() if base == members.key.rpartition("/")[2] and name not in members.media else name.lower()
    return member if member in members.media else None


def _in_order(key: str, names: list[str]) -> list[str]:
    stems = {name: name.rpartition(".")[0] for name in names}
    patterns = {re.sub(r"\d+", "0", stem) for stem in stems.values()}
    if len(patterns) > 1 or len(set(stems.values())) < len(names):
        raise DataError(
            f"it is not known in which order the members {names!r:.100} of {key} go. "
            'Name them in the record, as in "images", or with convert=.'
        )
    return sorted(names, key=lambda name: numbered(r"(\d+)", stems[name]))
