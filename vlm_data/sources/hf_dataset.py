"""A Hugging Face `Dataset`, read without the decoding that its media columns would do at every access."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any


def is_plain_hf_dataset(data: Any) -> bool:
    """A user's transform expects decoded media, so a dataset with one is read as it is."""
    library = sys.modules.get("datasets")
    return library is not None and isinstance(data, library.Dataset) and data.format["type"] != "custom"


def without_decoding(dataset: Any) -> Any:
    view = dataset.with_format(**dataset.format | {"type": None})  # a copy with its own features, on the same table
    for medium in _media(view.info.features):
        medium.decode = False
    return view


def rows_without_media(dataset: Any) -> Iterator[dict[str, Any]]:
    """Columns that are only media may be most of a terabyte. Like media files, they are left out of a digest."""
    kept = [name for name, feature in dataset.features.items() if not _is_media(getattr(feature, "feature", feature))]
    for table in dataset.with_format("arrow", columns=kept).iter(1000):
        yield from table.to_pylist()


def _is_media(feature: Any) -> bool:
    library = sys.modules["datasets"]
    return isinstance(feature, library.Image | library.Video)


def _media(feature: Any) -> Iterator[Any]:
    if _is_media(feature):
        yield feature
    elif isinstance(feature, Mapping):
        for field in feature.values():
            yield from _media(field)
    elif hasattr(feature, "feature"):  # a list
        yield from _media(feature.feature)
