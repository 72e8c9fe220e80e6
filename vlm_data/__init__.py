"""Conversations, images and video to training batches for Qwen-VL and InternVL.

    record -> Conversation -> Sample -> Draft -> Batch

A file's metadata fixes its token count, so a `Sample` (ids, answer spans, a plan per image or video) is made without
decoding a pixel. A worker decodes and resizes a batch's media into a uint8 `Draft`, and the training process
finishes that into a `Batch` of model arguments.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlm_data import integrations as integrations
    from vlm_data.batch import IGNORE_INDEX as IGNORE_INDEX
    from vlm_data.batch import Batch as Batch
    from vlm_data.calibration import calibration_set as calibration_set
    from vlm_data.catalogs.internvl import from_internvl_meta as from_internvl_meta
    from vlm_data.catalogs.llama_factory import from_dataset_info as from_dataset_info
    from vlm_data.collate import Collator as Collator
    from vlm_data.datasets import ConversationDataset as ConversationDataset
    from vlm_data.errors import DataError as DataError
    from vlm_data.errors import StorageError as StorageError
    from vlm_data.families.internvl import InternVLTiling as InternVLTiling
    from vlm_data.families.qwen import Qwen3Patchify as Qwen3Patchify
    from vlm_data.families.qwen import QwenPatchify as QwenPatchify
    from vlm_data.loader import Loader as Loader
    from vlm_data.loss import batch_loss as batch_loss
    from vlm_data.loss import preference_logprobs as preference_logprobs
    from vlm_data.loss import token_losses as token_losses
    from vlm_data.mixture import Mixture as Mixture
    from vlm_data.preference import PreferenceDataset as PreferenceDataset
    from vlm_data.processor import Processor as Processor
    from vlm_data.report.bench import bench as bench
    from vlm_data.report.check import check as check
    from vlm_data.report.show import show as show
    from vlm_data.sample import Sample as Sample
    from vlm_data.sharding import write_shards as write_shards
    from vlm_data.stream import StreamLoader as StreamLoader
    from vlm_data.text.dataset import TokenDataset as TokenDataset

# Names load on first use, so that the command line starts without importing torch.
_MODULES = {
    "IGNORE_INDEX": "batch",
    "Batch": "batch",
    "Collator": "collate",
    "ConversationDataset": "datasets",
    "DataError": "errors",
    "InternVLTiling": "families.internvl",
    "Loader": "loader",
    "Mixture": "mixture",
    "PreferenceDataset": "preference",
    "Processor": "processor",
    "Qwen3Patchify": "families.qwen",
    "QwenPatchify": "families.qwen",
    "Sample": "sample",
    "StorageError": "errors",
    "StreamLoader": "stream",
    "TokenDataset": "text.dataset",
    "batch_loss": "loss",
    "bench": "report.bench",
    "calibration_set": "calibration",
    "check": "report.check",
    "from_dataset_info": "catalogs.llama_factory",
    "from_internvl_meta": "catalogs.internvl",
    "preference_logprobs": "loss",
    "show": "report.show",
    "token_losses": "loss",
    "write_shards": "sharding",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "integrations":
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "integrations"]
