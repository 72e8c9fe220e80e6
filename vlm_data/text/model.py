"""What a `tokenizer` argument says about the model."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from vlm_data.checkpoint import Checkpoint
from vlm_data.families import is_vision_model
from vlm_data.processor import Processor
from vlm_data.tokenizer import Tokenizer


class TextModel(NamedTuple):
    tokenizer: Tokenizer | None
    eos_id: int | None
    processor: Processor | None  # a vision model's text needs its positions and dummy media too

    @classmethod
    def of(cls, given: Any, eos_token: str | int | None) -> TextModel:
        tokenizer, processor = _load(given)
        if tokenizer is None:
            eos_id = None if eos_token is None or isinstance(eos_token, str) else int(eos_token)
        elif isinstance(eos_token, str):
            eos_id = tokenizer.id_of(eos_token)
        else:
            eos_id = tokenizer.eos_id if eos_token is None else int(eos_token)
        size = tokenizer.vocabulary.size if tokenizer else 1 << 32
        if eos_token is not None and (eos_id is None or not 0 <= eos_id < size):
            raise ValueError(f"eos_token {eos_token!r} is not one token of the tokenizer. Without one, give the id.")
        return cls(tokenizer, eos_id, processor)


def _load(given: Any) -> tuple[Tokenizer | None, Processor | None]:
    if given is None:
        return None, None
    if isinstance(given, Processor):
        return given.tokenizer.for_plain_text(), given
    if isinstance(given, str | os.PathLike):
        if (path := Path(given).expanduser()).is_file():
            return Tokenizer.from_file(path), None
        checkpoint = Checkpoint.load(given, needs_config=False)
    elif hasattr(getattr(given, "tokenizer", given), "backend_tokenizer"):
        checkpoint = Checkpoint.from_hf(given)
    else:
        return Tokenizer(given), None
    if is_vision_model(checkpoint):
        return _load(Processor(checkpoint))
    return Tokenizer(checkpoint.load_tokenizer()), None
