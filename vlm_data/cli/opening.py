"""From a command's options to its dataset. What the data is, where the options do not say, is read off its records."""

import json
import pkgutil
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import typer

from vlm_data.catalogs.internvl import from_internvl_meta
from vlm_data.catalogs.llama_factory import from_dataset_info
from vlm_data.cli.options import DataOptions
from vlm_data.datasets import ConversationDataset
from vlm_data.errors import passing_bad_record
from vlm_data.files import Storage, cache_folder
from vlm_data.formats.members import read_record
from vlm_data.formats.schemas import catalog_of
from vlm_data.mixture import Mixture
from vlm_data.opening import open_records
from vlm_data.preference import PreferenceDataset
from vlm_data.processor import Processor
from vlm_data.record_views import ConvertedRecords
from vlm_data.sources import Records
from vlm_data.text.dataset import TokenDataset

_PLAIN_TEXT = re.compile(r"\.(txt(\.gz|\.zst)?|bin|tokens)($|\?)", re.IGNORECASE)
_OF_RECORDS = ("media_root", "convert", "overflow", "min_media_fraction", "train_on", "split_turns", "loss_weighting")
_OF_KIND = ("preference", "unpaired", "entries")
_USUAL_WINDOW, _LOOKED_AT = 1024, 32


def open_dataset(options: DataOptions, **more: Any) -> Mixture:
    """`more` are further arguments of `ConversationDataset`. The data is opened first, as that fails sooner."""
    given = {name: value for name, value in asdict(options).items() if value is not None and value is not False}
    data, model, stride = given.pop("data"), given.pop("model"), given.pop("stride", None)
    common = {name: given.pop(name) for name in ("max_length", "cache_dir") if name in given}
    settings = {name: given.pop(name) for name in _OF_RECORDS if name in given}
    kind = [name for name in _OF_KIND if given.pop(name, None)]

    if stride is not None or all(map(_is_plain_text, data)):
        if unused := [*settings, *kind]:
            raise ValueError(f"--{unused[0].replace('_', '-')} cannot apply to windows of plain text.")
        length = common.pop("max_length", _USUAL_WINDOW)
        _say(f"Reading it as plain text, in windows of {length:,} tokens.")
        tokenizer = _processor(model, given) if given else model
        return Mixture([TokenDataset.from_files(data, tokenizer, length, stride or length, **common)])

    settings |= common | more
    if options.convert is not None:
        settings["convert"] = _function(options.convert)
    if options.entries is not None:
        if len(data) > 1:
            raise ValueError("--entries are names in one dataset_info.json.")
        return from_dataset_info(data[0], options.entries, _processor(model, given), **settings)
    records = open_records(data, Storage(cache_folder(options.cache_dir)))
    if (catalog := None if options.convert else _catalog(records)) == "InternVL":
        return from_internvl_meta(data[0], _processor(model, given), pairs=options.preference, **settings)
    if catalog is not None:
        names = ", ".join(records[0].fields)
        raise ValueError(
            f"{records[0].origin.file} is {catalog}'s list of datasets. Name some with --entries: {names:.300}"
        )
    if not kind and _has_pairs(ConvertedRecords(records, settings["convert"]) if options.convert else records):
        _say("Reading it as preference pairs.")
        kind = ["preference"]
    make = partial(PreferenceDataset, unpaired=options.unpaired) if kind else ConversationDataset
    return Mixture([make(records, _processor(model, given), **settings)])


def _processor(model: str, settings: dict[str, Any]) -> Processor:
    if "chat_template" in settings:
        settings["chat_template"] = settings["chat_template"].read_text("utf-8-sig")
    if (variables := settings.get("chat_template_kwargs")) is not None:
        with suppress(ValueError):
            variables = settings["chat_template_kwargs"] = json.loads(variables)
        if not isinstance(variables, dict):
            raise ValueError('--chat-template-kwargs must be a JSON object, such as {"enable_thinking": false}.')
    return Processor.from_pretrained(model, **settings)


def _function(name: str) -> Any:
    sys.path.append(str(Path.cwd()))
    if ":" not in name or not callable(function := pkgutil.resolve_name(name)):
        raise ValueError("--convert must name a function, as in my_module:to_messages.")
    return function


def _is_plain_text(name: str) -> bool:
    if (path := Path(name).expanduser()).is_dir():
        files = [file.name for file in path.iterdir() if file.is_file() and file.name[0] != "."]
        return bool(files) and all(map(_PLAIN_TEXT.search, files))
    return bool(_PLAIN_TEXT.search(name))


def _catalog(records: Records) -> str | None:
    with passing_bad_record():
        if len(records) == 1 and isinstance(fields := records[0].fields, Mapping):
            return None if _can_be_read(records) else catalog_of(fields)
    return None


def _can_be_read(records: Records) -> bool:
    with passing_bad_record():
        return bool(read_record(records[0]))
    return False


def _has_pairs(records: Records) -> bool:
    votes = 0
    for index in range(min(len(records), _LOOKED_AT)):
        with passing_bad_record():
            votes += -1 if read_record(records[index]).rejected is None else 1
    return votes > 0


def _say(message: str) -> None:
    typer.echo(message, err=True)
