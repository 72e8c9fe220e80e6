"""The escape that keeps what users write in a chat from becoming control tokens.

Engines find control tokens first and normalise afterwards. So `MARK` is put inside any control token that a user
typed, where it spoils the match, and an added first normaliser takes it out again. The text is then tokenised as
the plain text that it is, in the same call as the template's real control tokens.
"""

import copy
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from vlm_data.tokenizer import Spec, Tokenizer

MARK = "\ufdd0\ufdd1"  # two noncharacters

# Markup that belongs in what people write, even where a tokenizer calls it special.
_CONTENT_MARKUP = re.compile(r"<[|/]?(think|tool_call|tool_response|box|quad|ref|object_ref)(_start|_end)?\|?>")
# Control tokens that a vocabulary may hold without its template or its settings naming them.
_UNNAMED_CONTROL = re.compile(
    r"<\|(endoftext|im_(start|end)|(vision|audio)_(start|end|pad)|(image|video)_pad)\|>|<tts_(pad|text_\w+)>"
)


class ChatTokenizer(Tokenizer):
    """Knows which of its tokens are control tokens, and takes `MARK` out of a text."""

    def __init__(self, hf_tokenizer: Any, template_source: str, media_tokens: Iterable[str]) -> None:
        named = {name: token for name, token in hf_tokenizer.special_tokens_map.items() if isinstance(token, str)}
        self._reserved, self._template_source = {*named.values(), *media_tokens}, template_source
        super().__init__(hf_tokenizer)
        adds_bos = self.prefix[:1] == [hf_tokenizer.bos_token_id]
        self.template_variables: dict[str, str] = {**named, "own_bos": named["bos_token"] if adds_bos else ""}

    def decode_chat(self, ids: Sequence[int], *, skip_control: bool) -> str:
        return self.decode([id_ for id_ in ids if id_ >= 0 and not (skip_control and id_ in self.control_ids)])

    def for_plain_text(self) -> Tokenizer:
        """One that leaves `MARK` in."""
        spec, plain = msgspec.json.decode(self._json, type=Spec), copy.copy(self)
        spec.normalizer, spec.added_tokens = self._unadapted
        plain._json = msgspec.json.encode(spec)
        vars(plain).pop("digest", None)
        return plain

    def _adapt(self, spec: Spec) -> None:
        self._unadapted = spec.normalizer, copy.deepcopy(spec.added_tokens)
        self.control_tokens = list(filter(self._is_control, self.added_ids))
        self.control_ids = frozenset(self.added_ids[token] for token in self.control_tokens)
        for token in spec.added_tokens:
            token["normalized"] &= token["id"] not in self.control_ids
        unmark = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        spec.normalizer = {"type": "Sequence", "normalizers": [unmark, *filter(None, [spec.normalizer])]}

    def _is_control(self, token: str) -> bool:
        """Tokens that a user added are not control tokens: they were added to be typed."""
        if _CONTENT_MARKUP.fullmatch(token) or len(token) < 2:
            return False
        in_template = token[0] in "<[" and token in self._template_source
        return in_template or token in self._reserved or bool(_UNNAMED_CONTROL.fullmatch(token))


class Escaper:
    """Makes each of `reserved` plain text, to the tokenizer and to a search of the rendered chat alike."""

    def __init__(self, reserved: Iterable[str]) -> None:
        choices = "|".join(map(re.escape, [*reserved, MARK]))
        self._any = re.compile(choices)
        self._first_character = re.compile(f"(?={choices}).", re.DOTALL)

    def __call__(self, text: str) -> str:
        return self._first_character.sub(rf"\g<0>{MARK}", text) if self._any.search(text) else text
