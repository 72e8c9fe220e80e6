"""InternVL's meta file."""

import io
import random
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image

from vlm_data.catalogs.entries import on_disk, read_entries, reading_entry
from vlm_data.datasets import ConversationDataset
from vlm_data.errors import DataError
from vlm_data.files import PathLike
from vlm_data.formats.values import tidied
from vlm_data.mixture import Mixture
from vlm_data.preference import PreferenceDataset
from vlm_data.processor import Processor


class _MetaEntry(msgspec.Struct):
    annotation: str
    root: str | None = None
    repeat_time: float = 1
    max_dynamic_patch: int | None = None
    data_augment: bool = False


def from_internvl_meta(path: PathLike, processor: Processor, *, pairs: bool = False, **options: Any) -> Mixture:
    """Each entry's `annotation`, with its `root`, `repeat_time`, `max_dynamic_patch` and `data_augment`.

    Args:
        pairs: the data is for MPO, so each source is a `PreferenceDataset`.
        options: for each dataset. Relative paths start at the meta file's folder, or else at the working directory.
    """
    path, sources, counts = on_disk(path), {}, {}
    for name, given in read_entries(path).items():
        with reading_entry(path, name):
            entry = msgspec.convert(tidied(given), _MetaEntry, strict=False)
            if not 0 <= entry.repeat_time <= 1e6:
                raise DataError(f'"repeat_time" must be from 0 to a million, not {entry.repeat_time}.')
            own = processor
            if entry.max_dynamic_patch and processor.transform is not None:
                limits = processor.transform.settings_for_tiles(entry.max_dynamic_patch)
                own = processor.with_settings(**limits) if limits else processor
            settings: dict[str, Any] = {"augment": _recompressed if entry.data_augment else None}
            settings |= {"media_root": _beside(path, entry.root) if entry.root else None, **options}
            kind = PreferenceDataset if pairs else ConversationDataset
            sources[name] = kind(_beside(path, entry.annotation), own, **settings)
            counts[name] = max(int(len(sources[name]) * entry.repeat_time), entry.repeat_time > 0)
    return Mixture(sources, counts, epoch_size=sum(counts.values()))


def _beside(meta: Path, name: str) -> Path:
    path = Path(name.replace("\\", "/")).expanduser()
    return path if path.exists() and not (meta.parent / path).exists() else meta.parent / path


def _recompressed(image: Image.Image) -> Image.Image:
    """InternVL's augmentation."""
    image.save(file := io.BytesIO(), "JPEG", quality=random.randint(75, 100))
    return Image.open(file)
