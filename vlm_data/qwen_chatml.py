"""Qwen's original ChatML preprocessing, as what it changes for the chat encoder: template, turns and labels."""

from typing import NamedTuple

from vlm_data.conversation import Conversation, Turn
from vlm_data.errors import DataError

NAME = "qwen-chatml"
TOKENS = "<|im_start|>", "<|im_end|>"
SEAM = "\ufdd2\ufdd3"  # two noncharacters. No token reaches across them.
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}|\n|{{ turn.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant|\n|{% endif %}"
).replace("|\n|", f"{SEAM}\n{SEAM}")


class QwenChatML(NamedTuple):
    system_message: str = "You are a helpful assistant."

    def turns(self, conversation: Conversation) -> list[Turn]:
        if conversation.media:
            raise DataError(f'it has an image or video, and preprocessing="{NAME}" is for text.')
        turns = conversation.turns
        return [Turn("system", [self.system_message]), *(turns if turns[0].role == "user" else turns[1:])]


def from_settings(preprocessing: str | None, system_message: str | None, own_template: object) -> QwenChatML | None:
    if preprocessing is None:
        if system_message is not None:
            raise ValueError(f'system_message needs preprocessing="{NAME}". Otherwise, give the records a system turn.')
        return None
    if preprocessing != NAME:
        raise ValueError(f'preprocessing must be "{NAME}" or None, not {preprocessing!r}.')
    if own_template:
        raise ValueError(f'preprocessing="{NAME}" has its own template, so no chat template setting can apply.')
    return QwenChatML() if system_message is None else QwenChatML(system_message)


def with_turn_marks(ids: list[int], answers: list[tuple[int, int]], added_ids: dict[str, int]) -> list[tuple[int, int]]:
    """The answers' text, and each turn's start token, end token and last newline. Users' text has no such tokens."""
    start_id, end_id = (added_ids[token] for token in TOKENS)
    marks = [(at, at + 1 + (id_ == end_id)) for at, id_ in enumerate(ids) if id_ in (start_id, end_id)]
    return sorted(marks + [(start, end - (ids[end - 1] == end_id)) for start, end in answers])
