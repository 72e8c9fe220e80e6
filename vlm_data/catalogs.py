"""Other trainers' lists of datasets, as a `Mixture`: InternVL's meta file and LLaMA-Factory's `dataset_info.json`."""

import io
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image

from vlm_data.datasets import ConversationDataset
from vlm_data.errors import DataError
from vlm_data.files import PathLike
from vlm_data.formats.values import as_list, structured, tidied
from vlm_data.mixture import Mixture
from vlm_data.preference import PreferenceDataset
from vlm_data.processor import Processor
from vlm_data.sources.json_file import JsonFile
from vlm_data.transforms.internvl import InternVLTiling

_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}  # a column's name there, and ours
_MEDIA = {name: name for name in ("images", "videos", "audios")}
_ROLES = {
    "user": "human",
    "assistant": "gpt",
    "observation": "observation",
    "function": "function_call",
    "system": "system",
}


class _MetaEntry(msgspec.Struct):
    annotation: str
    root: str | None = None
    repeat_time: float = 1
    max_dynamic_patch: int | None = None
    data_augment: bool = False


class _InfoEntry(msgspec.Struct):
    file_name: str | None = None
    hf_hub_url: str | None = None
    subset: str | None = None
    folder: str | None = None
    split: str = "train"
    formatting: str = "alpaca"
    ranking: bool = False
    num_samples: int | None = None
    columns: dict[str, str | None] = {}
    tags: dict[str, str | None] = {}


def from_internvl_meta(path: PathLike, processor: Processor, *, pairs: bool = False, **options: Any) -> Mixture:
    """Each entry's `annotation`, with its `root`, `repeat_time`, `max_dynamic_patch` and `data_augment`.

    Args:
        pairs: the data is for MPO, so each source is a `PreferenceDataset`.
        options: for each dataset. Relative paths start at the meta file's folder, or else at the working directory.
    """
    path, sources, counts = Path(path).expanduser(), {}, {}
    for name, given in _read(path).items():
        with _entry(path, name):
            entry = msgspec.convert(tidied(given), _MetaEntry, strict=False)
            if not 0 <= entry.repeat_time <= 1e6:
                raise DataError(f'"repeat_time" must be from 0 to a million, not {entry.repeat_time}.')
            own = processor
            if entry.max_dynamic_patch and isinstance(tiling := processor.transform, InternVLTiling) and tiling.dynamic:
                least = min(tiling.min_tiles, entry.max_dynamic_patch)
                own = processor.with_settings(min_tiles=least, max_tiles=entry.max_dynamic_patch)
            settings = {"augment": _recompressed if entry.data_augment else None}
            settings |= {"media_root": _beside(path, entry.root) if entry.root else None, **options}  # type: ignore[dict-item]
            kind = PreferenceDataset if pairs else ConversationDataset
            sources[name] = kind(_beside(path, entry.annotation), own, **settings)  # type: ignore[arg-type]
            counts[name] = max(int(len(sources[name]) * entry.repeat_time), entry.repeat_time > 0)
    return Mixture(sources, counts, epoch_size=sum(counts.values()))


def from_dataset_info(path: PathLike, names: str | Sequence[str], processor: Processor, **options: Any) -> Mixture:
    """The named entries, with their `columns`, `tags`, `ranking` and `num_samples`.

    Args:
        path: the file or its folder, where media paths start by default.
        names: a list, or a string with commas as LLaMA-Factory's `dataset` is.
        options: for each dataset.
    """
    path = Path(path).expanduser()
    path = path / "dataset_info.json" if path.is_dir() else path
    entries, sources, counts = _read(path), {}, {}
    for name in map(str.strip, names.split(",") if isinstance(names, str) else names):
        with _entry(path, name):
            if name not in entries or name in sources:
                raise DataError(
                    "it is named twice." if name in sources else f"there is none. It has {list(entries)!r:.300}."
                )
            entry = msgspec.convert(tidied(entries[name]), _InfoEntry, strict=False)
            kind: Callable[..., ConversationDataset] = ConversationDataset
            settings = {"media_root": path.parent, "convert": _Renaming.of(entry), **options}
            if entry.ranking or entry.columns.get("kto_tag"):
                kind, settings = PreferenceDataset, settings | {"unpaired": not entry.ranking}
            sources[name] = kind(_data_of(entry, path.parent), processor, **settings)
            counts[name] = entry.num_samples or len(sources[name])
    return Mixture(sources, counts, epoch_size=sum(counts.values()))


@dataclass(frozen=True)
class _Renaming:
    """From an entry's own names for columns and roles to the usual ones. Other columns are left out, as there."""

    columns: Mapping[str, str]
    role_key: str
    content_key: str
    roles: Mapping[str, str]
    may_be_text: bool

    @classmethod
    def of(cls, entry: _InfoEntry) -> _Renaming:
        if entry.formatting not in ("alpaca", "sharegpt", "openai"):
            raise DataError(f'"formatting" must be alpaca, sharegpt or openai, not {entry.formatting!r:.40}.')
        is_alpaca, tag = entry.formatting == "alpaca", entry.tags.get
        columns = _MEDIA | (_ALPACA if is_alpaca else {"messages": "conversations"}) | entry.columns
        return cls(
            {_ALPACA.get(ours, ours): theirs for ours, theirs in columns.items() if theirs},
            tag("role_tag") or "from",
            tag("content_tag") or "value",
            {tag(f"{role}_tag") or usual: usual for role, usual in _ROLES.items()},
            is_alpaca and entry.columns.keys() == {"prompt"},
        )

    def __call__(self, record: Mapping[str, Any]) -> dict[str, Any]:
        fields = {ours: record[theirs] for ours, theirs in self.columns.items() if theirs in record}
        if self.may_be_text and fields.keys() == {"instruction"}:
            return {"text": fields["instruction"]}
        if "messages" in fields:
            fields["messages"] = list(map(self._message, as_list(structured(fields["messages"], "the messages"))))
        return fields | {side: self._message(fields[side]) for side in ("chosen", "rejected") if side in fields}

    def _message(self, message: Any) -> Any:
        if not isinstance(message, Mapping) or self.role_key not in message:
            return message
        rest, role = dict(message), message[self.role_key]
        del rest[self.role_key]
        content = rest.pop(self.content_key, None)
        return rest | {"role": self.roles.get(role, role), "content": content}


def _data_of(entry: _InfoEntry, folder: Path) -> Any:
    if entry.hf_hub_url:
        import datasets

        return datasets.load_dataset(entry.hf_hub_url, entry.subset, data_dir=entry.folder, split=entry.split)
    if not entry.file_name:
        raise DataError('it has no "file_name" or "hf_hub_url". Download the data, and name its file.')
    if entry.file_name.endswith(".txt"):
        raise DataError("it is plain text. Open that with TokenDataset.from_files.")
    return folder / entry.file_name.replace("\\", "/")


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DataError(f"{path}: no such file.")
    if len(file := JsonFile(path, None)) != 1 or not isinstance(entries := file.read(0)[0], dict):
        raise DataError(f"{path}: it must be one JSON object, with an entry for each dataset.")
    return entries


@contextmanager
def _entry(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (DataError, msgspec.ValidationError) as error:
        raise DataError(f"{path}, entry {name!r}: {error}") from None


def _beside(meta: Path, name: str) -> Path:
    path = Path(name.replace("\\", "/")).expanduser()
    return path if path.exists() and not (meta.parent / path).exists() else meta.parent / path


def _recompressed(image: Image.Image) -> Image.Image:
    """InternVL's augmentation."""
    image.save(file := io.BytesIO(), "JPEG", quality=random.randint(75, 100))
    return Image.open(file)
