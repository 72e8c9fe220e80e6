"""URLs as messages and logs show them."""

import logging
import re

_URL = re.compile(r"[a-zA-Z][\w+.-]{0,30}://\S+")
# A password may hold "/", "?" or "#", as the secret keys of S3 do.
_USER_AND_PASSWORD = re.compile(r"[^/?#@:\[]*:(?!\d+(?:[/?#]|$)).*@|[^/?#]*@")


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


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
