"""LLaMA-Factory's `dataset_info.json`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from vlm_data.catalogs.entries import on_disk, read_entries, reading_entry
from vlm_data.datasets import ConversationDataset
from vlm_data.errors import DataError
from vlm_data.files import PathLike
from vlm_data.formats.values import as_list, structured, tidied
from vlm_data.mixture import Mixture
from vlm_data.preference import PreferenceDataset
from vlm_data.processor import Processor

_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}  # a column's name there, and ours
_MEDIA = {name: name for name in ("images", "videos", "audios")}
_ROLES = {
    "user": "human",
    "assistant": "gpt",
    "observation": "observation",
    "function": "function_call",
    "system": "system",
}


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


def from_dataset_info(path: PathLike, names: str | Sequence[str], processor: Processor, **options: Any) -> Mixture:
    """The named entries, with their `columns`, `tags`, `ranking` and `num_samples`.

    Args:
        path: the file or its folder, where media paths start by default.
        names: a list, or a string with commas as LLaMA-Factory's `dataset` is.
        options: for each dataset.
    """
    path = on_disk(path)
    path = path / "dataset_info.json" if path.is_dir() else path
    entries, sources, counts = read_entries(path), {}, {}
    for name in map(str.strip, names.split(",") if isinstance(names, str) else names):
        with reading_entry(path, name):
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
