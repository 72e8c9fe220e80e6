"""URLs as messages and logs show them, and the path in a file URL."""

import logging
import os
import re
from pathlib import Path
from socket import gethostname
from urllib.parse import unquote

from vlm_data.errors import DataError

_URL = re.compile(r"[a-zA-Z][\w+.-]{0,30}://\S+")
# A password may hold "/", "?" or "#", as the secret keys of S3 do.
_USER_AND_PASSWORD = re.compile(r"[^/?#@:\[]*:(?!\d+(?:[/?#]|$)).*@|[^/?#]*@")
_HOST = re.compile(r"\w[\w.-]*(?=/)")


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


def path_in_file_url(url: str, folder: Path) -> str | None:
    """None for any other text. As in file://./a.png, it may be relative to `folder`."""
    if url[:7].lower() != "file://":
        return None
    if host := _HOST.match(path := url[7:]):
        if host[0].lower() not in ("localhost", gethostname().lower()):
            raise DataError(f'{url} names the host "{host[0]}". For a path, start with file:/// or file://./ instead.')
        path = path[host.end() :]
    path = path[1:] if os.path.splitdrive(path[1:])[0] else path  # file:///C:/a.png, on Windows
    # People write these by hand as often as with Path.as_uri(), so a "%" may be literal.
    is_literal = "%" not in path or os.path.exists(folder / path)  # noqa: PTH110 (Path.exists can raise)
    return path if is_literal else unquote(path)


def redact(url: str) -> str:
    """Drop the user, password and query, where signed URLs keep their secrets."""
    scheme, separator, rest = url.partition("://")
    rest = rest[login.end() :] if (login := _USER_AND_PASSWORD.match(rest)) else rest
    has_query = scheme.lower().startswith("http") or "=" in rest  # in a store, "?" is a glob's, or part of a name
    return scheme + separator + (rest.partition("?")[0].partition("#")[0] if has_query else rest)


def redact_all(text: str) -> str:
    return _URL.sub(lambda url: redact(url[0]), text)


def without_secrets(record: logging.LogRecord) -> bool:
    """A filter for fsspec's log, whose lines hold whole URLs, and exceptions with their request's headers."""
    if isinstance(record.args, tuple):
        record.args = tuple(map(_shown, record.args))
    record.msg, record.exc_info = _shown(record.msg), None
    return True


def _shown(value: object) -> object:
    if isinstance(value, BaseException):
        return getattr(value, "status", None) or type(value).__name__
    return redact(str(value)) if is_url(str(value)) else value
