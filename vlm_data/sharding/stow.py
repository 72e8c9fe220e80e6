"""One record as the members of a WebDataset sample: its JSON, in which each medium's name is now a member's."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from PIL import ExifTags, Image

from vlm_data.conversation import MediaPart, identity_of
from vlm_data.errors import DataError
from vlm_data.formats import Example
from vlm_data.formats.media import VIDEO_NAME, read_media
from vlm_data.formats.members import ALIASES, name_members, read_record, split_sample, with_members
from vlm_data.media.image import decode, format_of, probe
from vlm_data.media.locate import REFERENCES, Root, locate
from vlm_data.media.stored import StoredMedium, loaded
from vlm_data.media.video import probe_video
from vlm_data.media.video.frame_list import frames_in
from vlm_data.shards.facts import MAX_MEMBER_BYTES
from vlm_data.sources import Record
from vlm_data.sources.data_file import MAX_RECORD_BYTES, TOO_LARGE

# Where a format's name in Pillow or FFmpeg is not its files' ending.
_ENDINGS = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2", "mov": "mp4", "matroska": "mkv", "mpegts": "ts"}
_ENDINGS |= {"mpeg": "mpg", "asf": "wmv", "ogg": "ogv", "yuv4mpegpipe": "y4m"}


def stow(record: Record, root: Root) -> dict[str, bytes]:
    """The result is read back, and must give the very conversation that the record does."""
    fields, example, members = name_members(record := with_members(record))
    sample = _Sample(root, members)
    for part in example.media:
        sample.add_medium(part)
    sample.add_unnamed(record.members.media if record.members else {})
    wanted = example.with_sources(lambda source: sample.names[identity_of(source)])
    # Text that equals a path would change with it. Then the paths stay, and are listed as aliases.
    for renames_text in (True, False):
        text = sample.as_json(fields, renames_text)
        if len(text) > MAX_RECORD_BYTES:
            raise DataError(TOO_LARGE)
        if _read_back(record, text, list(sample.contents)) == wanted:
            return {"json": text, **sample.contents}
    raise DataError("it would not read the same as JSON. Make its fields plain text, numbers and lists with convert=.")


def _read_back(record: Record, text: bytes, names: list[str]) -> Example | None:
    try:
        fields, members = split_sample("sample", {"json": text, **{name: name for name in names}})
        return read_record(record._replace(fields=fields, members=members))
    except DataError:
        return None


class _Sample:
    def __init__(self, root: Root, members: Mapping[str, Any]) -> None:
        self.contents: dict[str, bytes] = {}
        self.names: dict[Any, str | list[str]] = {}  # by each source's identity
        self._root, self._members = root, members
        self._added: set[int] = set()

    def add_medium(self, part: MediaPart) -> None:
        """Its header is read, so that a bad one is known now."""
        if isinstance(part.source, list):
            probe_video(list(map(self._add_image, part.source)), Path(), part.options, 1.0, "pyav")
        elif part.kind == "image":
            self._add_image(part.source)
        else:
            self._add_video(part)

    def add_unnamed(self, members: Mapping[str, Any]) -> None:
        """Such as a mask or an embedding, in shards that are written anew."""
        for name, member in members.items():
            if id(member) not in self._added:
                self._add(re.sub(r"[^\w.]", "_", name[-40:], flags=re.ASCII), loaded(member))

    def as_json(self, fields: Any, renames_text: bool) -> bytes:
        renamed = set()

        def plain(value: Any) -> Any:
            if isinstance(value, Mapping) and (value.keys() == {"bytes", "path"} or _is_base64(value)):
                source = read_media(value, "image").source
                value = source if identity_of(source) in self.names else value
            if isinstance(value, Mapping):
                return {str(key): plain(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(plain, value))
            if (identity := identity_of(value)) in self.names and (renames_text or not isinstance(value, str)):
                renamed.add(identity)
                return self.names[identity]
            if isinstance(value, bytes | bytearray | memoryview | Image.Image):  # no medium, but not to be lost
                if not self.contents:  # a member that stood alone would be taken for a medium
                    return _encoded(value)
                return self.names.setdefault(identity, self._add("bin", _encoded(value)))
            if isinstance(value, np.ndarray | np.generic | torch.Tensor):
                return plain(value.tolist())
            return value

        try:
            record = plain(fields)
            if aliases := {old: new for old, new in self.names.items() if isinstance(old, str) and old not in renamed}:
                record[ALIASES] = aliases
            return msgspec.json.encode(record, enc_hook=str)
        except (UnicodeError, RecursionError, OverflowError) as error:
            raise DataError(f"it cannot be written as JSON: {error}.") from None

    def _add_image(self, source: Any) -> bytes:
        if not isinstance(name := self.names.get(identity_of(source)), str):
            name = self.names[identity_of(source)] = self._add_still(self._resolved(source))
        return self.contents[name]

    def _add_still(self, source: Any, root: Root | None = None) -> str:
        image = probe(source, root or self._root)
        if isinstance(image.content, Path | bytes | StoredMedium):
            content = _whole(image.content)
        else:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = image.orientation
            content = _encoded(Image.fromarray(decode(image)[:, :, :3]), exif=exif if image.orientation > 1 else b"")
        kind = format_of(content)
        return self._add(_ENDINGS.get(kind, kind.lower()), content)

    def _add_video(self, part: MediaPart) -> None:
        from vlm_data.media.video.container import opened  # data without video is spared FFmpeg's libraries

        identity, source, name = identity_of(part.source), self._resolved(part.source), ""
        if isinstance(source, REFERENCES):
            source, name = locate(source, self._root, "video")
        probe_video(source, Path(), part.options, 1.0, "pyav")
        if identity in self.names:
            return
        if isinstance(source, Path) and source.is_dir():
            source = frames_in(source)
        if isinstance(source, Path | bytes | StoredMedium):
            content = _whole(source)
            if ending := VIDEO_NAME.search(name.lower()):
                self.names[identity] = self._add(ending[1], content)
            else:
                with opened(content, name) as container:
                    self.names[identity] = self._add(_ENDINGS.get(container.format, container.format), content)
        else:
            self.names[identity] = [self._add_still(frame, Path()) for frame in source]

    def _resolved(self, source: Any) -> Any:
        source = self._members.get(identity_of(source), source)
        self._added.update(map(id, source if isinstance(source, list) else [source]))
        return source

    def _add(self, ending: str, content: bytes) -> str:
        self.contents[name := f"{len(self.contents)}.{ending}"] = content
        return name


def _is_base64(value: Mapping[str, Any]) -> bool:
    return isinstance(kind := value.get("type"), str) and kind == "base64"


def _whole(content: Path | bytes | StoredMedium) -> bytes:
    if not isinstance(content, Path):
        return loaded(content)
    if content.stat().st_size > MAX_MEMBER_BYTES:
        raise DataError(f"{content} is over the limit of {MAX_MEMBER_BYTES:,} bytes for a shard's member.")
    return content.read_bytes()


def _encoded(value: Any, **options: Any) -> bytes:
    if not isinstance(value, Image.Image):
        return bytes(value)
    value.save(file := io.BytesIO(), "PNG" if options else "TIFF", **options)
    return file.getvalue()
