"""A file or folder behind a URL. fsspec and its back ends retry; this bounds the wait and words what still fails."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote

from vlm_data.errors import DataError, StorageError
from vlm_data.remote.urls import redact, redact_all, without_secrets

SILENCE_SECONDS = 15.0  # to connect, and between bytes
DEADLINE_SECONDS = 300.0  # for a request with its retries, and a second more for each MB
HTTP_RETRIES = 5
REQUEST_BYTES = 16 << 20
THREADS = 32  # requests under way at once

_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "LastModified", "mtime", "created")

# If a forked worker let go of its copy of a file system, the parent would stop hearing its own connections.
_systems: dict[int, Any] = {}

logging.getLogger("fsspec.http").addFilter(without_secrets)


class MissingError(DataError):
    """No such file."""


class DeniedError(StorageError):
    """It is also what a store says of a missing file to someone who may not list its folder."""


class NoRangesError(Exception):
    """The server sends whole files only."""


class _PastTheEndError(Exception):
    pass


class Status(NamedTuple):
    size: int | None
    place: str  # differs between files. It may hold secrets.
    version: str
    is_stamped: bool  # without a tag or a time, the version is only the size


@dataclass(frozen=True)
class RemoteFile:
    """It holds no connection, so it may cross to any process."""

    url: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        return redact(self.url)

    def __truediv__(self, name: str) -> RemoteFile:
        path, query = self._path_and_query
        return RemoteFile(f"{path.rstrip('/')}/{quote(name) if self._is_http else name}{query}", self.options)

    @property
    def name(self) -> str:
        name = self._path_and_query[0].rstrip("/").rpartition("/")[2]
        return unquote(name) if self._is_http else name

    @property
    def parent(self) -> RemoteFile:
        path, query = self._path_and_query
        return RemoteFile(path.rstrip("/").rpartition("/")[0] + query, self.options)

    @property
    def is_glob(self) -> bool:
        return re.search(r"://[^/]*/.*[*?\[]", str(self)) is not None

    def status(self) -> Status:
        with self._asking(fresh=True) as (system, limits):
            info = system.info(self.url, **limits)
        if info["type"] != "file":
            raise MissingError(f"{self}: no such file.")
        stamps = [info[key] for key in _VERSION_KEYS if info.get(key)]
        # A signature changes while its file does not, but another query may also mean another file.
        place = str(self) if "ETag" in info else self.url
        return Status(info["size"], place, repr([info["size"], stamps]), bool(stamps))

    def matches(self) -> list[RemoteFile]:
        """The files that it names as a glob."""
        path, query = self._path_and_query
        with self._asking(fresh=True) as (system, limits):
            start = path.removesuffix(system._strip_protocol(path))
            found = system.glob(path, detail=True, **limits)
        names = sorted(name for name, info in found.items() if info["type"] == "file")
        return [RemoteFile(start + name + query, self.options) for name in names]

    def files(self) -> list[RemoteFile]:
        """Those in it as a folder."""
        path, query = self._path_and_query
        return RemoteFile(f"{path.rstrip('/')}/*{query}", self.options).matches()

    def read(self, start: int, stop: int) -> bytes:
        """It is short where the file is."""
        with suppress(_PastTheEndError), self._asking(stop - start) as (system, limits):
            if self._is_http:
                limits["raise_for_status"] = _require_range
            elif not system.async_impl:
                limits["cache_type"] = "none"  # or it would read megabytes ahead
            return bytes(system.cat_file(self.url, start=start, end=stop, **limits))
        return b""

    def read_whole(self, most: int) -> bytes:
        with suppress(NoRangesError):  # most files take one request
            if len(content := self.read(0, first := min(most, REQUEST_BYTES))) < first:
                return content
        size = self.status().size
        if (size or 0) > most:
            raise DataError(f"{self} is over the limit of {most:,} bytes.")
        return self._whole(size)

    def copy_to(self, out: IO[bytes], size: int | None) -> None:
        """In parts where the server allows, so that a dropped connection costs one part."""
        try:
            if size is None:
                raise NoRangesError
            for start in range(0, size, REQUEST_BYTES):
                out.write(self.read(start, min(start + REQUEST_BYTES, size)))
        except NoRangesError:
            out.seek(0)
            out.write(self._whole(size))
        if size not in (None, out.tell()):
            raise StorageError(f"{self}: it changed while it was read.")

    def _whole(self, size: int | None) -> bytes:
        with self._asking(size or 0) as (system, limits):
            return bytes(system.cat_file(self.url, **limits))

    @property
    def _protocol(self) -> str:
        return self.url.partition("://")[0].lower()

    @property
    def _is_http(self) -> bool:
        return self._protocol in ("http", "https")

    @property
    def _path_and_query(self) -> tuple[str, str]:
        path, mark, query = self.url.partition("?") if self._is_http else (self.url, "", "")
        return path, mark + query

    @contextmanager
    def _asking(self, size: int = 0, *, fresh: bool = False) -> Iterator[tuple[Any, dict[str, Any]]]:
        kind = self._file_system_class()
        try:
            system = kind(**self._with_defaults(kind))  # fsspec keeps one for each process
            if system.async_impl:
                _systems[id(system)] = system
            if fresh:
                system.invalidate_cache(self.url)
            yield system, {"timeout": DEADLINE_SECONDS + size / 1e6} if system.async_impl else {}
        except NoRangesError, _PastTheEndError, MemoryError:
            raise
        except Exception as error:  # each back end has its own
            failure = self._explained(error)
        else:
            return
        raise failure from None  # their messages repeat the URL, secrets included

    def _file_system_class(self) -> Any:
        import fsspec

        try:
            return fsspec.get_filesystem_class(self._protocol)  # `url_to_fs` would also run a chain of protocols
        except (ImportError, ValueError) as error:
            raise StorageError(f"cannot read {self}: {error}") from None

    def _with_defaults(self, kind: Any) -> dict[str, Any]:
        if not self._is_http:
            return {**kind._get_kwargs_from_urls(self.url), **self.options}
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
        client = {"timeout": timeout, "trust_env": True, **self.options.get("client_kwargs", {})}
        is_signed = "%" in self._path_and_query[1]  # so it must go out just as it is
        return {"retries": HTTP_RETRIES, "encoded": is_signed, **self.options, "client_kwargs": client}

    def _explained(self, error: BaseException) -> DataError:
        if self._is_http and isinstance(error, FileNotFoundError):
            error = error.__cause__ or error  # fsspec calls every failed look-up that
        status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, FileNotFoundError) or status == 404:
            return MissingError(f"{self}: no such file.")
        cause = f"HTTP {status}" if self._is_http and status else type(error).__name__
        is_harmless = type(error) in (TypeError, ValueError) if self._is_http else str(self) == self.url
        if is_harmless and str(error):
            cause += f" ({redact_all(str(error)):.300})"
        is_denied = isinstance(error, PermissionError) or status in (401, 403)
        return (DeniedError if is_denied else StorageError)(f"cannot read {self}: {cause}.")


type Place = Path | RemoteFile


async def _require_range(response: Any) -> None:
    """Before the body is read, which would be a whole shard for each record."""
    if response.status == 200:
        response.close()
        raise NoRangesError
    if response.status == 416:
        response.close()
        raise _PastTheEndError
