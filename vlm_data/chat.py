"""A conversation to token ids, and the spans that the model must produce.

Users' text is escaped first, so every header and end-of-turn token in the rendered chat is the template's own. The
chat is then cut at those end-of-turn tokens, and the pieces that hold a header are the answers.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from vlm_data.conversation import Conversation, MediaPart, Turn
from vlm_data.errors import DataError, require_unicode
from vlm_data.escape import ChatTokenizer, Escaper
from vlm_data.qwen_chatml import SEAM, QwenChatML, with_turn_marks
from vlm_data.template import Message, Template

_THINK_TAG = re.compile("</?think>")

# Replacements, made in order, from what a template writes for media to what the model reads around one placeholder.
type Markup = tuple[tuple[str, str], ...]


class EncodedChat(NamedTuple):
    """Each image or video is still one placeholder token."""

    ids: list[int]
    answers: list[tuple[int, int]]  # start and end in `ids`
    media_slots: list[int]

    def cut(self, length: int) -> EncodedChat:
        answers = [(start, min(end, length)) for start, end in self.answers if start < length]
        return EncodedChat(self.ids[:length], answers, [slot for slot in self.media_slots if slot < length])


class ChatEncoder:
    def __init__(
        self,
        tokenizer: ChatTokenizer,
        source: str,
        variables: Mapping[str, Any],
        placeholder_ids: Collection[int],
        markup: Markup,
        chatml: QwenChatML | None,
    ) -> None:
        self._tokenizer, self._chatml = tokenizer, chatml
        self._template = Template(source, {**tokenizer.template_variables, **variables}, tokenizer.control_tokens)
        self._escape = Escaper([*tokenizer.control_tokens, self._template.header, SEAM, *(old for old, _ in markup)])
        self._placeholder_ids, self.markup = placeholder_ids, markup
        self.closing_ids = tokenizer.encode(self._template.end_of_turn + self._template.closing)[1:]
        self._last_prompt: tuple[str, list[int]] = ("", [])

    def encode_for_training(self, conversation: Conversation) -> EncodedChat:
        """Each answer reads as it did when it was the last turn, which is how the model will be asked for it."""
        template, end = self._template, self._template.end_of_turn
        messages = self._messages(conversation)
        pieces = self._render(messages, False).split(end)
        answers = [message for message in messages if message["role"] == "assistant"]
        numbers = [number for number, piece in enumerate(pieces[:-1]) if template.header in piece]
        if len(numbers) != len(answers):
            raise DataError(f"the chat template wrote {len(numbers)} of the {len(answers)} answers.")
        if template.rewrites_answers:
            system = messages[:1] if messages[0]["role"] == "system" else []
            for number, answer in zip(numbers, answers, strict=True):
                if answer is not messages[-1]:
                    before = pieces[number].partition(template.header)[0]
                    pieces[number] = before + template.as_last_answer(system, answer)
        _check_nothing_dropped(messages, end.join(pieces))

        ids: list[int] = []
        spans = []
        done = 0
        for number in numbers:
            # Text on either side of a control token is tokenised apart, but may depend on the token being there.
            if done < number:
                ids += self._encode_after(done, end.join(pieces[done:number]) + end)
            answer_ids = self._encode_after(number, pieces[number] + end)
            spans.append(
                (len(ids) + self._prompt_length(number, pieces[number], answer_ids), len(ids) + len(answer_ids))
            )
            ids += answer_ids
            done = number + 1
        ids += self._encode_after(done, end.join(pieces[done:]))
        if self._chatml:
            spans = with_turn_marks(ids, spans, self._tokenizer.added_ids)
        return EncodedChat(ids, spans, self._find_slots(ids, conversation))

    def encode_for_generation(self, conversation: Conversation) -> EncodedChat:
        """Exactly the template's text, which may drop earlier answers' reasoning."""
        messages = self._messages(conversation)
        text = self._render(messages, True)
        _check_nothing_dropped([message for message in messages if message["role"] != "assistant"], text)
        ids = self._encode(text)
        return EncodedChat(ids, [], self._find_slots(ids, conversation))

    def _render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        text = self._template.render(messages, add_generation_prompt)
        for old, new in self.markup:
            text = text.replace(old, new)
        return text

    def _encode(self, text: str) -> list[int]:
        if SEAM not in text:
            return self._tokenizer.encode(text)
        return [id_ for stretch in text.split(SEAM) for id_ in self._tokenizer.encode(stretch)]

    def _encode_after(self, piece_number: int, text: str) -> list[int]:
        if piece_number == 0:
            return self._encode(text)
        return self._encode(self._template.end_of_turn + text)[1:]

    def _prompt_length(self, piece_number: int, piece: str, ids: list[int]) -> int:
        """A token that joins the prompt's end to the answer's start, as two newlines do, counts as the answer's."""
        start = piece.index(self._template.header)
        prompt = piece[:start] + next(text for text in self._template.prompts if piece.startswith(text, start))
        known, prompt_ids = self._last_prompt
        if prompt != known or piece_number == 0:
            prompt_ids = self._encode_after(piece_number, prompt)
            if piece_number:
                self._last_prompt = prompt, prompt_ids
        length = len(prompt_ids)
        while ids[:length] != prompt_ids[:length]:
            length -= 1
        return length

    def _messages(self, conversation: Conversation) -> list[Message]:
        return list(map(self._message, self._chatml.turns(conversation) if self._chatml else conversation.turns))

    def _message(self, turn: Turn) -> Message:
        if all(isinstance(part, str) for part in turn.parts):
            return {"role": turn.role, "content": self._text("".join(turn.parts))}  # type: ignore[arg-type]
        content: list[dict[str, Any]] = []
        for part in turn.parts:
            if isinstance(part, MediaPart):
                content.append({"type": part.kind, "tagged": part.tagged})
                continue
            if content and content[-1].get("tagged") and self._template.breaks_line_after_tag:
                part = part.removeprefix("\n")
            content.append({"type": "text", "text": self._text(part)})
        return {"role": turn.role, "content": content}

    def _text(self, text: str) -> str:
        require_unicode(text)
        return self._escape(text)

    def _find_slots(self, ids: list[int], conversation: Conversation) -> list[int]:
        if not (media := conversation.media):
            return []
        slots = [position for position, id_ in enumerate(ids) if id_ in self._placeholder_ids]
        if len(slots) != len(media):
            kinds = " and ".join(sorted({f"{part.kind}s" for part in media}))
            raise DataError(
                f"the chat template shows {len(slots)} of the {len(media)} {kinds}. Put them in user turns."
            )
        return slots


def _check_nothing_dropped(messages: list[Message], rendered: str) -> None:
    """Templates skip what they do not expect, such as a second system turn, without a word."""
    position = 0
    for message in messages:
        content = message["content"]
        for text in [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]:
            for stretch in _THINK_TAG.split(text) if "think>" in text else (text,):
                stretch = stretch.strip()
                position = rendered.find(stretch, position)
                if position < 0:
                    raise DataError(f"the chat template drops the {message['role']} text {stretch[:40]!r}.")
                position += len(stretch)
