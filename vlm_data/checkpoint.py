"""What a checkpoint's files say. No code in a checkpoint is ever run."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub

_HUB_FILES = ["*config.json", "chat_template.*", "tokenizer.*", "vocab.json", "merges.txt", "*_tokens*.json"]
_UNSET_LENGTH = 10**12  # a tokenizer with no limit reports a huge one


class Checkpoint:
    def __init__(self, name: str, folder: Path | None, hf_tokenizer: Any = None) -> None:
        self.name = name
        self.folder = folder
        self._hf_tokenizer = hf_tokenizer
        self.tokenizer_settings = self._json("tokenizer_config.json")
        self.config = self._json("config.json")
        self.processor_settings = self._json("processor_config.json")
        self.image_settings: dict[str, Any] = self.processor_settings.get("image_processor") or self._json(
            "preprocessor_config.json"
        )
        self.video_settings: dict[str, Any] = (
            self.processor_settings.get("video_processor")
            or self._json("video_preprocessor_config.json")
            or self.image_settings  # as HF does
        )
        # The tokenizer's comes last: beside a vision template, it may be a text-only one.
        self.chat_template = _default_template(
            self._text("chat_template.jinja")
            or (self._json("chat_template.json") or self.processor_settings).get("chat_template")
            or self.tokenizer_settings.get("chat_template")
        )

    @classmethod
    def load(cls, name: str | os.PathLike[str], *, needs_config: bool = True, **hub_options: Any) -> Checkpoint:
        """Read a folder, or a hub repository without its weights."""
        folder = Path(name).expanduser()
        if not folder.is_dir():
            if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
                raise FileNotFoundError(f"{name} is not a checkpoint folder.")
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=_HUB_FILES, **hub_options))
        if needs_config and not (folder / "config.json").is_file():
            raise FileNotFoundError(f"{name} has no config.json. For an adapter, name its base model.")
        return cls(str(name), folder)

    @classmethod
    def from_hf(cls, hf: Any) -> Checkpoint:
        """Take a live processor's or tokenizer's settings, and the rest from the files that it was loaded from."""
        tokenizer = getattr(hf, "tokenizer", hf)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                f"from_hf takes a Hugging Face processor or fast tokenizer, not {type(tokenizer).__name__}. "
                "Use from_pretrained."
            )
        name = tokenizer.name_or_path
        self = cls(name or type(hf).__name__, _folder_on_disk(name), tokenizer)
        self.tokenizer_settings |= {**tokenizer.init_kwargs, "model_max_length": tokenizer.model_max_length}
        if hf is not tokenizer:
            self.processor_settings = {**hf.to_dict(), "processor_class": type(hf).__name__}
            self.image_settings = hf.image_processor.to_dict() if hasattr(hf, "image_processor") else {}
            self.video_settings = hf.video_processor.to_dict() if hasattr(hf, "video_processor") else {}
        if hf is not tokenizer or not self.image_settings:
            self.chat_template = _default_template(hf.chat_template) or self.chat_template
        return self

    @property
    def model_type(self) -> str | None:
        return self.config.get("model_type")

    @property
    def processor_class(self) -> str | None:
        return self.processor_settings.get("processor_class") or self.image_settings.get("processor_class")

    @property
    def language_config(self) -> dict[str, Any]:
        return self.config | (self.config.get("text_config") or self.config.get("llm_config") or {})

    @property
    def context_length(self) -> int | None:
        length = self.language_config.get("max_position_embeddings")
        length = length or self.tokenizer_settings.get("model_max_length", _UNSET_LENGTH)
        return int(length) if length < _UNSET_LENGTH else None

    def load_tokenizer(self) -> Any:
        if self._hf_tokenizer is not None:
            return self._hf_tokenizer
        # Here, since it takes seconds, and the stand-alone transforms do without.
        from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

        assert self.folder is not None
        if "auto_map" not in self.tokenizer_settings:
            # Given no config, AutoTokenizer would look for a remote one's class.
            config = PreTrainedConfig() if "auto_map" in self.config and "llm_config" in self.config else None
            return AutoTokenizer.from_pretrained(self.folder, config=config, trust_remote_code=False)
        if (self.folder / "tokenizer.json").is_file():
            return PreTrainedTokenizerFast.from_pretrained(self.folder)
        if (self.folder / "tokenizer.model").is_file():
            from vlm_data.sentencepiece_model import load_sentencepiece

            return load_sentencepiece(self.folder / "tokenizer.model", self.tokenizer_settings)
        raise FileNotFoundError(f"{self.name} has neither tokenizer.json nor tokenizer.model.")

    def _text(self, file: str) -> str | None:
        if self.folder is None or not (self.folder / file).is_file():
            return None
        return (self.folder / file).read_text("utf-8-sig")

    def _json(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._text(file) or "{}"))
        except ValueError as error:
            raise ValueError(f"{self.name}: {file} is not valid JSON: {error}") from None


def _folder_on_disk(name: str) -> Path | None:
    if name and Path(name).is_dir():
        return Path(name)
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except ValueError:  # not a repository's name
        return None
    return Path(config).parent if isinstance(config, str) else None


def _default_template(template: Any) -> str | None:
    """A checkpoint may hold several templates by name."""
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template
