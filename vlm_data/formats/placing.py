"""Putting what a record lists beside its turns, such as its images, where the turns' tags are."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from vlm_data.conversation import Conversation, Kind, MediaPart, Part, Turn
from vlm_data.errors import DataError
from vlm_data.formats.media import LISTED
from vlm_data.formats.values import same_names

MEDIA_IN_ANSWER = "an answer holds an image or video, which a model cannot be trained to produce."


def place_media(turns: list[Turn], listed: list[MediaPart], kind: Kind, tags: Sequence[str]) -> list[Turn]:
    """Put the record's list of one kind where its bare parts or tags are, or else before the first question.

    Of `tags`, the first that the text has counts.
    """
    bare = sum(is_bare(part, kind) for turn in turns for part in turn.parts if isinstance(part, MediaPart))
    if not listed and not bare:
        return turns  # with no list to refer to, a tag is just text
    if any(is_bare(part, kind) for part in listed):
        raise DataError(f'an entry of "{kind}s" is empty.')
    waiting: Iterator[MediaPart] = iter(listed)
    if bare:
        _check_count(bare, f"{kind} part", kind, len(listed))
        places = [part.options.get("index", -1) for part in Conversation(turns).media if is_bare(part, kind)]
        if sorted(places) == list(range(bare)):
            waiting = (listed[place] for place in places)
        return [turn._replace(parts=[_fill(part, kind, waiting) for part in turn.parts]) for turn in turns]
    for tag in tags:
        if count := sum(count_tags(turn, tag) for turn in turns if turn.role != "assistant"):
            _check_count(count, f"{tag} tag", kind, len(listed))
            pattern, tagged = re.compile(tag), (replace(part, tagged=True) for part in listed)
            return [
                turn if turn.role == "assistant" else at_matches(turn, pattern, lambda _: next(tagged))  # noqa: B023
                for turn in turns
            ]
    return _prepend(turns, listed, kind)


def count_tags(turn: Turn, tag: str) -> int:
    return sum([part.count(tag) for part in turn.parts if isinstance(part, str)])


def at_matches(turn: Turn, pattern: re.Pattern[str], part_for: Callable[[re.Match[str]], Part]) -> Turn:
    def split(text: str) -> Iterator[Part]:
        done = 0
        for match in pattern.finditer(text):
            yield from (text[done : match.start()], part_for(match))
            done = match.end()
        yield text[done:]

    parts = [piece for part in turn.parts for piece in (split(part) if isinstance(part, str) and part else [part])]
    return turn._replace(parts=[part for part in parts if part != ""] or [""])


def _prepend(turns: list[Turn], listed: list[MediaPart], kind: Kind) -> list[Turn]:
    parts = [part for turn in turns for part in turn.parts if isinstance(part, MediaPart)]
    if typed := [part.source for part in parts if part.kind == kind]:
        if same_names(typed, [part.source for part in listed]):
            waiting = iter(listed)  # the same ones again, maybe with options
            return [turn._replace(parts=[_fill(part, kind, waiting, True) for part in turn.parts]) for turn in turns]
        raise DataError(f'the turns name their own {kind}s, and "{kind}s" lists others with no tag for them.')
    first = next((number for number, turn in enumerate(turns) if turn.role in ("user", "document")), None)
    if any(turn.parts == [f"<{kind}>"] for turn in turns):
        raise DataError(MEDIA_IN_ANSWER)
    if first is None:
        raise DataError(f"the {kind}s have no place: put {_article(kind)} <{kind}> tag for each in a user turn.")
    return [*turns[:first], turns[first]._replace(parts=[*listed, *turns[first].parts]), *turns[first + 1 :]]


def is_bare(part: MediaPart, kind: Kind) -> bool:
    return part.kind == kind and isinstance(part.source, str) and part.source == LISTED


def _fill(part: Part, kind: Kind, waiting: Iterator[MediaPart], named_too: bool = False) -> Part:
    if not isinstance(part, MediaPart) or not (is_bare(part, kind) or (named_too and part.kind == kind)):
        return part
    listed = next(waiting)
    own = {key: value for key, value in part.options.items() if key != "index"}
    return replace(listed, options={**listed.options, **own})


def _check_count(places: int, place: str, kind: Kind, files: int) -> None:
    if places != files:
        fix = "Add the file or remove" if places > files else "Remove the file or add"
        raise DataError(
            f'the text has {places} {place}{"s" * (places != 1)} but "{kind}s" lists {files} file{"s" * (files != 1)}. '
            f"{fix} {_article(kind)} {place}."
        )


def _article(kind: Kind) -> str:
    return "an" if kind == "image" else "a"
