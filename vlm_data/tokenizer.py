"""Every call to a tokenizer engine, and the escape that keeps users' text from becoming control tokens.

Engines find control tokens first and normalise afterwards. So `MARK` is put inside any control token that a user
typed, where it spoils the match, and an added first normaliser takes it out again. The text is then tokenised as
the plain text that it is, in the same call as the template's real control tokens.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import fastokens
import msgspec
import tokenizers

from vlm_data.fingerprint import digest

MARK = "\ufdd0\ufdd1"  # two noncharacters

# Markup that belongs in what people write, even where a tokenizer calls it special.
_CONTENT_MARKUP = re.compile(r"<[|/]?(think|tool_call|tool_response|box|quad|ref|object_ref)(_start|_end)?\|?>")
# Control tokens that a vocabulary may hold without its template or its settings naming them.
_UNNAMED_CONTROL = re.compile(
    r"<\|(endoftext|im_(start|end)|(vision|audio)_(start|end|pad)|(image|video)_pad)\|>|<tts_(pad|text_\w+)>"
)
# Qwen's two split patterns. With these, fastokens is tested to equal `tokenizers` and uses no pool that a fork breaks.
_PROVED_SPLITS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|\p{{N}}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for letter, letters in [(r"\p{L}", r"\p{L}"), (r"[\p{L}\p{M}]", r"\p{L}\p{M}")]
]


class _Spec(msgspec.Struct):
    """A tokenizer.json. The vocabulary stays unparsed, since it is most of the file."""

    model: msgspec.Raw
    added_tokens: list[dict[str, Any]]
    normalizer: Any
    pre_tokenizer: Any
    decoder: Any


class Tokenizer:
    """A private copy of a Hugging Face tokenizer, which it neither changes nor keeps."""

    def __init__(self, hf_tokenizer: Any, template_source: str, media_tokens: Iterable[str]) -> None:
        backend = hf_tokenizer.backend_tokenizer
        spec = msgspec.json.decode(backend.to_str(), type=_Spec)
        self.added_ids: dict[str, int] = {token["content"]: token["id"] for token in spec.added_tokens}
        named = {name: token for name, token in hf_tokenizer.special_tokens_map.items() if isinstance(token, str)}
        self.pad_id: int = next(
            (id_ for id_ in (hf_tokenizer.pad_token_id, hf_tokenizer.eos_token_id) if id_ is not None), 0
        )
        adds_bos = hf_tokenizer.encode("")[:1] == [hf_tokenizer.bos_token_id]
        self.template_variables: dict[str, str] = {**named, "own_bos": named["bos_token"] if adds_bos else ""}

        reserved = {*named.values(), *media_tokens}
        self.control_tokens = [token for token in self.added_ids if _is_control(token, reserved, template_source)]
        self._control_ids = frozenset(self.added_ids[token] for token in self.control_tokens)
        for token in spec.added_tokens:
            token["normalized"] &= token["id"] not in self._control_ids

        self._use_fastokens = _is_proved(spec)
        unmark = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        spec.normalizer = {"type": "Sequence", "normalizers": [unmark, *filter(None, [spec.normalizer])]}
        self._json = msgspec.json.encode(spec)

    @cached_property
    def digest(self) -> str:
        return digest(self._json)

    def encode(self, text: str) -> list[int]:
        """Ids of `text`, with nothing added around it."""
        ids: list[int] = self._engine.encode(text, add_special_tokens=False).ids
        return ids

    def decode(self, ids: Sequence[int], *, skip_control: bool) -> str:
        kept = [id_ for id_ in ids if id_ >= 0 and not (skip_control and id_ in self._control_ids)]
        text: str = self._reference.decode(kept, skip_special_tokens=False)
        return text

    @cached_property
    def _reference(self) -> Any:
        return tokenizers.Tokenizer.from_buffer(self._json)

    @cached_property
    def _engine(self) -> Any:
        return fastokens.Tokenizer.from_json_str(self._json.decode()) if self._use_fastokens else self._reference

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_engine", "_reference")}


class Escaper:
    """Makes each of `reserved` plain text, to the tokenizer and to a search of the rendered chat alike."""

    def __init__(self, reserved: Iterable[str]) -> None:
        choices = "|".join(map(re.escape, [*reserved, MARK]))
        self._any = re.compile(choices)
        self._first_character = re.compile(f"(?={choices}).", re.DOTALL)

    def __call__(self, text: str) -> str:
        return self._first_character.sub(rf"\g<0>{MARK}", text) if self._any.search(text) else text


def _is_control(token: str, reserved: set[str], template_source: str) -> bool:
    """Tokens that a user added are not control tokens: they were added to be typed."""
    if _CONTENT_MARKUP.fullmatch(token) or len(token) < 2:
        return False
    in_template = token[0] in "<[" and token in template_source
    return in_template or token in reserved or bool(_UNNAMED_CONTROL.fullmatch(token))


def _is_proved(spec: _Spec) -> bool:
    match spec.normalizer, spec.pre_tokenizer:
        case {"type": "NFC"}, {
            "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
            ]
        }:
            plain = not any(token[flag] for token in spec.added_tokens for flag in ("lstrip", "rstrip", "single_word"))
            return plain and pattern in _PROVED_SPLITS
    return False
