"""From a path or URL, as a record writes it, to a local file or the bytes themselves."""

import binascii
import os
import posixpath
import stat
import time
from base64 import b64decode
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import requests
import urllib3

from vlm_data.errors import DataError
from vlm_data.remote.file import DeniedError, MissingError, Place, RemoteFile
from vlm_data.remote.urls import path_in_file_url, redact

MAX_MEDIA_BYTES = 512 << 20
HTTP_TIMEOUT_SECONDS = 15.0  # to connect, and between bytes
HTTP_DEADLINE_SECONDS = 120.0  # for a whole body
HTTP_RETRY_PAUSES = (0.5, 2.0)
_LONGEST_PATH = 4096
_STORES = ("s3", "gs", "gcs", "hf")  # a fixed list, because some of fsspec's protocols run programs
_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})

REFERENCES = (str, os.PathLike, bytes, bytearray, memoryview)


class MediaRoot(NamedTuple):
    folder: Place  # where relative paths start
    options: Mapping[str, Any]  # for the URLs of object stores


type Root = Path | MediaRoot


def locate(reference: Any, root: Root, kind: str) -> tuple[Path | bytes, str]:
    """From one of `REFERENCES`, the file or its bytes, and a name for messages that holds no credentials."""
    folder, options = (root, {}) if isinstance(root, Path) else root
    if isinstance(reference, os.PathLike):
        return _below(folder, os.fspath(reference))
    if not isinstance(reference, str):
        return bytes(reference), f"the {kind} given as bytes"
    scheme, colon, _ = reference[:8].lower().partition(":")
    if colon and scheme == "data":
        return _decode_data_url(reference), "a data: URL"
    if colon and scheme in ("http", "https"):
        return _download(reference), redact(reference)
    if colon and scheme in _STORES and reference.startswith("://", len(scheme)):
        return _fetched(RemoteFile(reference, options))
    if len(reference) > _LONGEST_PATH:
        raise DataError(f'{reference[:30]!r}... is too long for a path. Put "data:;base64," before base64 data.')
    on_disk = folder if isinstance(folder, Path) else Path()
    if (path := path_in_file_url(reference, on_disk)) is not None:
        reference, folder = path, on_disk
    elif "://" in reference:
        raise DataError(f"cannot read {redact(reference)}: use a path, or a file, data, http(s), s3, gs or hf URL.")
    return _below(folder, reference.replace("\\", "/"))


def regular_size(path: Path) -> int:
    """A file's bytes. Opening a pipe or device could block for ever, so those are refused."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise DataError("it is not a regular file.")
    return status.st_size


def _below(folder: Place, name: str) -> tuple[Path | bytes, str]:
    if isinstance(folder, Path):
        return (path := folder / name), str(path)
    return (Path(name), name) if name.startswith("/") else _fetched(folder / posixpath.normpath(name))


def _fetched(file: RemoteFile) -> tuple[bytes, str]:
    try:
        return file.read_whole(MAX_MEDIA_BYTES), str(file)
    except DeniedError as error:
        raise DataError(error.cause) from None  # of this one file, so it may be skipped


def _decode_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    try:
        return b64decode(data + b"==") if header.lower().endswith(";base64") else data
    except binascii.Error as error:
        raise DataError(f"a data: URL is not valid base64 ({error}).") from None


@cache
def _session(_process: int) -> requests.Session:
    """One per process: a forked worker must not share its parent's connections."""
    return requests.Session()


def _download(url: str) -> bytes:
    for pause in (0.0, *HTTP_RETRY_PAUSES):
        time.sleep(pause)
        try:
            with _session(os.getpid()).get(url, stream=True, timeout=HTTP_TIMEOUT_SECONDS) as response:
                if response.ok:
                    return _read_body(response, redact(url))
                failure = f"HTTP {response.status_code}"
                if response.status_code in (404, 410):
                    raise MissingError(f"cannot download {redact(url)}: {failure}.")
                if response.status_code not in _PASSING_STATUSES:
                    break
        except (OSError, urllib3.exceptions.HTTPError) as error:
            failure = type(error).__name__  # its text repeats the URL, secrets included
    raise DataError(f"cannot download {redact(url)}: {failure}.")


def _read_body(response: requests.Response, name: str) -> bytes:
    deadline = time.monotonic() + HTTP_DEADLINE_SECONDS
    declared = response.raw.length_remaining or 0
    body = bytearray()
    while max(declared, len(body)) <= MAX_MEDIA_BYTES:
        chunk = response.raw.read1(1 << 20, decode_content=True)
        if not chunk:
            return bytes(body)
        if time.monotonic() > deadline:
            raise DataError(f"cannot download {name}: not finished after {HTTP_DEADLINE_SECONDS:g} s.")
        body += chunk
    raise DataError(f"{name} is over the limit of {MAX_MEDIA_BYTES:,} bytes.")
