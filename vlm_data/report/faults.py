"""Bad records, by kind. They are kept in files, since a wrong media root makes every record one."""

import json
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from vlm_data.errors import DataError, Origin, refused_by
from vlm_data.remote.file import MissingError
from vlm_data.visible import one_line

# A fault's kind is the part of the library that refused the record. The first match counts.
_KINDS = {
    ("sources", "shards"): "unreadable record",
    ("formats.placing", "formats.listed"): "misplaced media",
    ("formats.boxes", "grounding"): "bad box",
    ("formats", "record_views"): "wrong format",
    ("media.locate", "remote"): "unreachable media",
    ("media.video",): "bad video",
    ("media",): "bad image",
    ("families", "transforms", "sample_maker"): "media that do not suit the model",
    ("chat", "messages", "template", "qwen_chatml", "text"): "text that does not suit the model",
    ("fitting",): "too long",
    ("datasets.require_answer",): "nothing to train on",
}
_OTHER = "not trainable with these settings"
_BLOCK = 1 << 16


class Fault(NamedTuple):
    kind: str
    origin: Origin
    cause: str

    @classmethod
    def of(cls, error: DataError) -> Fault:
        """From an error that still has its traceback."""
        assert error.origin is not None
        return cls(_kind(error), error.origin, error.cause)

    def __str__(self) -> str:
        return one_line(f"{self.origin}: {self.cause}")

    def as_dict(self) -> dict[str, Any]:
        file, record, line, source, *_ = self.origin
        place = {"file": file, "line": line, "record": record + 1, "source": source}
        return {"kind": self.kind, **place, "cause": self.cause}


class Faults:
    """Iterating gives them kind by kind, the most frequent kind first."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._files: dict[str, IO[bytes]] = {}

    @property
    def counts(self) -> dict[str, int]:
        return dict(self._counts.most_common())

    def add(self, fault: Fault) -> None:
        if fault.kind not in self._files:
            # Unbuffered, or each forked worker could write its copy of the buffer.
            self._files[fault.kind] = file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, file.close)
        self._files[fault.kind].write(json.dumps(fault[1:]).encode() + b"\n")
        self._counts[fault.kind] += 1

    def of_kind(self, kind: str) -> Iterator[Fault]:
        file, position = self._files[kind], 0
        while True:
            with open(file.fileno(), "rb", closefd=False) as reader:
                reader.seek(position)
                lines, position = reader.readlines(_BLOCK), reader.tell()
            if not lines:
                return
            yield from (Fault(kind, Origin(*origin), cause) for origin, cause in map(json.loads, lines))

    def __len__(self) -> int:
        return self._counts.total()

    def __iter__(self) -> Iterator[Fault]:
        return (fault for kind in self.counts for fault in self.of_kind(kind))


def _kind(error: DataError) -> str:
    kinds = (kind for name in refused_by(error) for parts, kind in _KINDS.items() if name.startswith(parts))
    kind, cause = next(kinds, _OTHER), error.__context__
    while isinstance(cause, DataError):
        cause = cause.__context__
    is_missing = isinstance(error, MissingError) or isinstance(cause, FileNotFoundError)
    return "missing media" if is_missing and kind in ("unreachable media", "bad video", "bad image") else kind
