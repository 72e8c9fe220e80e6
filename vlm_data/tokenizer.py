"""Every call to a tokenizer engine. `tokenizers` is the reference, and `fastokens` stands in where it is proved."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import fastokens
import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from vlm_data.fingerprint import digest, digest_of

# With these, fastokens is tested to equal `tokenizers`, to keep a bounded cache and to survive a fork.
_PROVED_SPLITS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for letter, letters, number in [
        (r"\p{L}", r"\p{L}", r"\p{N}"),  # Qwen
        (r"[\p{L}\p{M}]", r"\p{L}\p{M}", r"\p{N}"),  # Qwen3.5
        (r"\p{L}", r"\p{L}", r"\p{N}{1,3}"),  # Llama 3
    ]
]
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PROVED_SENTENCEPIECE_NORMALIZERS = [
    _MARK_SPACES,  # InternLM2
    {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _MARK_SPACES]},  # Llama 2
]


class Spec(msgspec.Struct):
    """A tokenizer.json, without truncation and padding. The vocabulary stays unparsed, as it is most of the file."""

    model: msgspec.Raw
    added_tokens: list[dict[str, Any]]
    normalizer: Any
    pre_tokenizer: Any
    decoder: Any


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # ids, or a Unigram model's scores


class Vocabulary(NamedTuple):
    """What ids stand for. It does not depend on how a tokenizer was saved or loaded, so token files can hold it."""

    digest: str  # of the tokens that are not added ones
    size: int
    added: dict[int, str]

    def agrees_with(self, other: Vocabulary) -> bool:
        """One may have more added tokens than the other."""
        return self.digest == other.digest and all(
            other.added.get(id_, ours) == ours for id_, ours in self.added.items()
        )


class Tokenizer:
    """A private copy of a `transformers` or `tokenizers` tokenizer, which it neither changes nor keeps.

    Attributes:
        prefix, suffix: the ids that the original puts around a text, such as a BOS.
    """

    def __init__(self, original: Any) -> None:
        backend = getattr(original, "backend_tokenizer", original)
        if not isinstance(backend, tokenizers.Tokenizer):
            raise TypeError(f"Give a Hugging Face fast tokenizer, not {type(original).__name__}.")
        spec = msgspec.json.decode(backend.to_str(), type=Spec)
        self.added_ids: dict[str, int] = {token["content"]: token["id"] for token in spec.added_tokens}
        self.control_ids = frozenset(self.added_ids.values())
        self.eos_id: int | None = getattr(original, "eos_token_id", None)
        pad_id = getattr(original, "pad_token_id", None)
        self.pad_id: int = (self.eos_id or 0) if pad_id is None else pad_id
        self.prefix, self.suffix = _own_ids(backend)
        self._use_fastokens = _is_proved(spec, backend.model)
        self._adapt(spec)
        self._json = msgspec.json.encode(spec)

    @classmethod
    def from_file(cls, path: Path) -> Tokenizer:
        try:
            return cls(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")))
        except Exception as error:  # the library raises no narrower kind
            raise ValueError(f"{path} is not a tokenizer.json: {error}") from None

    @cached_property
    def digest(self) -> str:
        return digest(self._json)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        tokens = msgspec.json.decode(msgspec.json.decode(self._json, type=Spec).model, type=_Model).vocab
        ids = tokens if isinstance(tokens, dict) else {token: id_ for id_, (token, _score) in enumerate(tokens)}
        added = {id_: token for token, id_ in self.added_ids.items()}
        plain = sorted([(id_, token) for token, id_ in ids.items() if id_ not in added])
        return Vocabulary(digest_of([plain]), max([*ids.values(), *added]) + 1, added)

    def id_of(self, token: str) -> int | None:
        id_: int | None = self.added_ids[token] if token in self.added_ids else self._reference.token_to_id(token)
        return id_

    def encode(self, text: str) -> list[int]:
        """Ids of `text`, with nothing added around it."""
        ids: list[int] = self._engine.encode(text, add_special_tokens=False).ids
        return ids

    def encode_many(self, texts: list[str], *, is_all: bool = False) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """On all cores: the ids of all texts, end to end, and the bounds between them.

        If one batch `is_all` that there is, the reference is through with it before fastokens has loaded.
        """
        if self._use_fastokens and ("_engine" in vars(self) or not is_all):
            ids, bounds = self._engine.encode_batch_flat(texts, add_special_tokens=False)
            return np.frombuffer(ids, "<u4"), np.frombuffer(bounds, "<i8")
        rows = [row.ids for row in self._reference.encode_batch_fast(texts, add_special_tokens=False)]
        bounds = np.cumsum([0, *map(len, rows)])
        return np.fromiter(chain.from_iterable(rows), np.uint32, bounds[-1]), bounds

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._reference.decode(ids, skip_special_tokens=False)
        return text

    def decode_each(self, ids: Sequence[int]) -> list[str]:
        """What each token adds to the text. A character that takes several goes to the last of them."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return [stream.step(self._reference, id_) or "" for id_ in ids]

    def _adapt(self, spec: Spec) -> None:
        """A subclass's changes to the copy."""

    @cached_property
    def _reference(self) -> Any:
        return tokenizers.Tokenizer.from_buffer(self._json)

    @cached_property
    def _engine(self) -> Any:
        return fastokens.Tokenizer.from_json_str(self._json.decode()) if self._use_fastokens else self._reference

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_engine", "_reference")}


def _own_ids(backend: Any) -> tuple[list[int], list[int]]:
    probe = backend.encode(backend.id_to_token(0) or "a")
    around: tuple[list[int], list[int]] = [], []
    is_past_text = False
    for id_, is_own, is_real in zip(probe.ids, probe.special_tokens_mask, probe.attention_mask, strict=True):
        is_past_text |= not is_own
        if is_own and is_real:
            around[is_past_text].append(id_)
    return around


def _is_proved(spec: Spec, model: Any) -> bool:
    is_bpe = isinstance(model, tokenizers.models.BPE)
    if not is_bpe or model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    if any(token[flag] for token in spec.added_tokens for flag in ("lstrip", "rstrip", "single_word")):
        return False
    if model.byte_fallback:
        return spec.pre_tokenizer is None and spec.normalizer in _PROVED_SENTENCEPIECE_NORMALIZERS
    if spec.normalizer not in (None, {"type": "NFC"}):
        return False
    match (spec.pre_tokenizer or {}).get("pretokenizers", [spec.pre_tokenizer]):
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return pattern in _PROVED_SPLITS
        case [*before, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return before in ([], [{"type": "Digits", "individual_digits": True}])  # GPT-2 and SmolLM
    return False
