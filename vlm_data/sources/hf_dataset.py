"""A Hugging Face `Dataset`, read from its Arrow table, so that its media columns decode nothing."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from vlm_data.files import made_once
from vlm_data.fingerprint import digest_of
from vlm_data.sources.arrow_rows import ArrowRows


def is_plain_hf_dataset(data: Any) -> bool:
    """A user's transform expects decoded media, so a dataset with one is read as it is."""
    library = sys.modules.get("datasets")
    return library is not None and isinstance(data, library.Dataset) and data.format["type"] != "custom"


class HuggingFaceRows:
    def __init__(self, dataset: Any) -> None:
        shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
        self._dataset = dataset.with_format(None).select_columns(shown or dataset.column_names)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        rows, order = self._table
        return rows.record(rows.slice(index if order is None else int(order[index])))

    def __getstate__(self) -> dict[str, Any]:
        return {"_dataset": self._dataset}  # which pickles a table on disk as its path

    def digest(self, cache: Path) -> str:
        """The library's fingerprint differs between copies, so it only names the place where ours is kept."""
        with suppress(OSError):
            place = cache / "digests" / digest_of([self._dataset._fingerprint, len(self)])
            return made_once(place, lambda out: out.write(digest_of(self._without_media()).encode())).read_text()
        return digest_of(self._without_media())

    @cached_property
    def _table(self) -> tuple[ArrowRows, Any]:
        table, order = self._dataset.data, self._dataset._indices  # `select` and `shuffle` leave the table as it is
        return ArrowRows(table.to_batches(), table.schema), order and order.column(0).to_numpy()

    def _without_media(self) -> Iterator[dict[str, Any]]:
        """Columns that are only media may be most of a terabyte. Like media files, they are left out of a digest."""
        library, features = sys.modules["datasets"], self._dataset.features.items()
        media = library.Image | library.Video
        kept = [name for name, feature in features if not isinstance(getattr(feature, "feature", feature), media)]
        for table in self._dataset.with_format("arrow", columns=kept).iter(1000):
            yield from table.to_pylist()
