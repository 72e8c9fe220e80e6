"""A conversation to token ids, and the spans that the model must produce.

Users' text is escaped first, so every header and end-of-turn token in the rendered chat is the template's own. The
chat is then cut at those end-of-turn tokens, and the pieces that hold a header are the answers.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import compress, groupby, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from vlm_data.conversation import Conversation, Kind, MediaPart, Turn
from vlm_data.errors import DataError
from vlm_data.escape import ChatTokenizer, Escaper
from vlm_data.messages import MessageWriter, check_nothing_dropped, require_short
from vlm_data.qwen_chatml import SEAM, QwenChatML, with_turn_marks
from vlm_data.template import Message, Template

# Replacements, made in order, from what a template writes for media to what the model reads around one placeholder.
type Markup = tuple[tuple[str, str], ...]
type Weighted = tuple[int, int, float]  # start, end and weight

_SHORTEST_DOCUMENT = 32  # tokens. Fewer, before the first image, only lead up to it.


class EncodedChat(NamedTuple):
    """Each image or video is still one placeholder token."""

    ids: list[int]
    answers: list[tuple[int, int]]  # start and end in `ids`
    media_slots: list[int]
    weights: Sequence[Weighted] = ()  # the stretches of `answers` whose weight is not 1
    endings: Sequence[int] = ()  # where it may be cut short: after each trained answer
    closing_ids: Sequence[int] = ()  # what then follows

    def cut(self, length: int, closed: bool = False) -> EncodedChat:
        return EncodedChat(
            [*self.ids[:length], *(self.closing_ids if closed else ())],
            [(start, min(end, length)) for start, end in self.answers if start < length],
            [slot for slot in self.media_slots if slot < length],
            [(start, min(end, length), weight) for start, end, weight in self.weights if start < length],
        )


class ChatEncoder:
    def __init__(
        self,
        tokenizer: ChatTokenizer,
        source: str,
        variables: Mapping[str, Any],
        placeholder_ids: Collection[int],
        media_text: Mapping[Kind, str],
        markup: Markup,
        chatml: QwenChatML | None,
    ) -> None:
        """`media_text` stands for an image or video in a document, which has no template to write that."""
        self._tokenizer, self._chatml, self._hf_arguments = tokenizer, chatml, {**variables, "chat_template": source}
        self._template = Template(source, {**tokenizer.template_variables, **variables}, tokenizer.control_tokens)
        escape = Escaper([*tokenizer.control_tokens, self._template.header, SEAM, *(old for old, _ in markup)])
        self._writer = MessageWriter(self._template, escape)
        self._placeholder_ids, self._media_text, self.markup = placeholder_ids, media_text, markup
        self._end_id = tokenizer.added_ids[self._template.end_of_turn]
        self._closing_ids = self._encode_after(1, self._template.closing)
        self._last_prompt: tuple[str, list[int]] = ("", [])

    def encode_for_training(self, conversation: Conversation) -> EncodedChat:
        """Each trained answer reads as it did when it was the last turn, which is how it will be asked for."""
        if conversation.turns[0].role == "document":
            return self._encode_document(conversation)
        template, turns, messages, tools = self._prepare(conversation)
        end, trained = template.end_of_turn, [turn.is_trained for turn in turns]
        text = self._marked_up(template.render(messages, False, tools=tools))
        pieces = text.split(end)
        places = [place for place, turn in enumerate(turns) if turn.role == "assistant"]
        numbers = [number for number, piece in enumerate(pieces[:-1]) if template.header in piece]
        if len(numbers) != len(places):
            raise DataError(f"the chat template wrote {len(numbers)} of the {len(places)} answers.")
        answers = [(number, place) for number, place in zip(numbers, places, strict=True) if trained[place]]
        if template.rewrites_answers:
            system = messages[:1] if turns[0].role == "system" else []
            for number, place in answers:
                if place < len(turns) - 1:
                    before = pieces[number].partition(template.header)[0]
                    pieces[number] = before + template.as_last_answer(system, messages[place])
            text = end.join(pieces)
        check_nothing_dropped(messages, trained, tools, text)

        ids = self._encode(text)
        bounds = self._piece_starts(ids, len(pieces))
        spans, endings, weights = [], [], list[Weighted]()
        for number, place in answers:
            turn, piece, first, stop = turns[place], pieces[number], bounds[number], bounds[number + 1]
            start = _end_of_shared(ids, first, self._prompt_ids(template, number, piece))
            endings.append(stop)
            if turn.weights == (1,):
                spans.append((start, stop))
                continue
            starts, body = [start], piece.index(template.header) + len(template.header)
            for change in self._writer.weight_changes(turn, piece, body) if len(turn.weights) > 1 else ():
                starts.append(max(starts[-1], _end_of_shared(ids, first, self._encode_after(number, piece[:change]))))
            for span, weight in zip(pairwise([*starts, stop]), turn.weights, strict=True):
                if weight and span[0] < span[1]:
                    spans.append(span)
                    weights += [(*span, weight)] * (weight != 1)
        if self._chatml:
            spans = with_turn_marks(ids, spans, self._tokenizer.added_ids)
        return EncodedChat(ids, spans, self._find_slots(ids, conversation), weights, endings, self._closing_ids)

    def encode_for_generation(self, conversation: Conversation) -> EncodedChat:
        """Exactly the template's text, which may drop earlier answers' reasoning."""
        template, _, messages, tools = self._prepare(conversation)
        text = self._marked_up(template.render(messages, True, tools=tools))
        check_nothing_dropped(messages, [False] * len(messages), tools, text)
        ids = self._encode(text)
        return EncodedChat(ids, [], self._find_slots(ids, conversation))

    def for_hf(self, conversation: Conversation) -> dict[str, Any] | str:
        """The arguments of `apply_chat_template`, or a document's text."""
        if conversation.turns[0].role == "document":
            return self._document_text(conversation.turns[0])
        _, _, messages, tools = self._prepare(conversation)
        return {**self._hf_arguments, **dict(conversation.variables), "conversation": messages, "tools": tools}

    def trained_whole(self, chat: EncodedChat, media: Sequence[MediaPart]) -> EncodedChat:
        """All is trained but the media, and the tokens that open and close those."""
        edges = [0]
        for slot, part in zip(chat.media_slots, media, strict=False):
            run = self._encode(self._marked_up(self._media_text[part.kind]))
            start = slot - next(place for place, id_ in enumerate(run) if id_ in self._placeholder_ids)
            edges += [start, start + len(run)]
        edges.append(len(chat.ids))
        return chat._replace(answers=[span for span in zip(edges[::2], edges[1::2], strict=True) if span[0] < span[1]])

    def _encode_document(self, conversation: Conversation) -> EncodedChat:
        (turn,), tokenizer = conversation.turns, self._tokenizer
        if len(turn.weights) > 1:
            raise DataError("a document must have one weight.")
        if any(self._template.header in part for part in turn.parts if isinstance(part, str)):
            raise DataError(
                "its text has a chat template's marks, which would be learned as plain text. Give its messages."
            )
        ending = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        ids = [*tokenizer.prefix, *self._encode(self._marked_up(self._document_text(turn))), *ending]
        chat = self.trained_whole(EncodedChat(ids, [], self._find_slots(ids, conversation)), conversation.media)
        weights = [(*span, turn.weights[0]) for span in chat.answers if turn.weights != (1,)]
        least = min([*chat.media_slots, _SHORTEST_DOCUMENT])
        return chat._replace(weights=weights, endings=[end for _, end in chat.answers if end > least])

    def _document_text(self, turn: Turn) -> str:
        content = ""
        for is_text, run in groupby(turn.parts, lambda part: isinstance(part, str)):
            parts: list[Any] = list(run)
            content += (
                self._writer.text("".join(parts)) if is_text else "".join(self._media_text[p.kind] for p in parts)
            )
        return content

    def _prepare(self, conversation: Conversation) -> tuple[Template, list[Turn], list[Message], list[Any] | None]:
        writer, template = self._writer, self._template
        if conversation.variables:
            template = template.with_variables(writer.json(dict(conversation.variables)))
        if self._chatml:
            conversation = conversation._replace(turns=self._chatml.turns(conversation))
        turns, tools, _ = writer.adapted(conversation)
        return template, turns, list(map(writer.message, turns)), writer.json(tools) if tools else None

    def _marked_up(self, text: str) -> str:
        require_short(text)
        for old, new in self.markup:
            text = text.replace(old, new)
        return text

    def _encode(self, text: str) -> list[int]:
        if SEAM not in text:
            return self._tokenizer.encode(text)
        return [id_ for stretch in text.split(SEAM) for id_ in self._tokenizer.encode(stretch)]

    def _encode_after(self, piece_number: int, text: str) -> list[int]:
        """Text on either side of a control token is tokenised apart, but may depend on the token being there."""
        if piece_number == 0:
            return self._encode(text)
        return self._encode(self._template.end_of_turn + text)[1:]

    def _piece_starts(self, ids: list[int], count: int) -> list[int]:
        starts = [0]
        with suppress(ValueError):
            for _ in range(count - 1):
                starts.append(ids.index(self._end_id, starts[-1]) + 1)
        if len(starts) != count or self._end_id in ids[starts[-1] :]:
            end = self._template.end_of_turn
            raise DataError(f"the tokenizer does not keep {end} apart from the text, so the answers cannot be found.")
        return starts

    def _prompt_ids(self, template: Template, piece_number: int, piece: str) -> list[int]:
        """Of an answer's piece, up to the end of its generation prompt."""
        header = piece.index(template.header)
        for text in template.prompts:
            if piece.startswith(text, header):
                break
        prompt = piece[:header] + text
        if piece_number == 0:
            return self._encode(prompt)
        if prompt != (last := self._last_prompt)[0]:
            self._last_prompt = last = prompt, self._encode_after(piece_number, prompt)
        return last[1]

    def _find_slots(self, ids: list[int], conversation: Conversation) -> list[int]:
        if not (media := conversation.media):
            return []
        slots = [*compress(range(len(ids)), map(self._placeholder_ids.__contains__, ids))]
        if len(slots) != len(media):
            kinds = " and ".join(sorted({f"{part.kind}s" for part in media}))
            raise DataError(
                f"the chat template shows {len(slots)} of the {len(media)} {kinds}. Put them in user turns."
            )
        return slots


def _end_of_shared(ids: list[int], first: int, start_ids: list[int]) -> int:
    """A token that joins the end of a text's start to what follows, as two newlines do, counts as the latter's."""
    found = ids[first : first + len(start_ids)]
    return first + len(found if found == start_ids else commonprefix([found, start_ids]))
