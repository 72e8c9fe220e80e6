"""Errors as one plain message. The exit status is 1 for bad data, and 2 for misuse or whatever else stops a command."""

import io
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from vlm_data.errors import DataError, refused_by
from vlm_data.visible import one_line, visible

_NAMING = ("opening", "files", "remote", "catalogs")  # these refuse what was asked for, and not what it holds


@contextmanager
def plain_errors(as_json: bool = False) -> Iterator[None]:
    logger = logging.getLogger("vlm_data")
    logger.addFilter(_escape)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except BrokenPipeError, typer.Exit:
        raise
    except Exception as error:
        is_expected = isinstance(error, ValueError | OSError | ImportError)
        cause = one_line(str(error)) if isinstance(error, DataError) else visible(str(error))
        lines = [cause if is_expected else f"{type(error).__name__}: {cause}", *getattr(error, "__notes__", [])]
        typer.echo("\n".join(lines), err=True)
        if as_json:
            typer.echo(json.dumps({"error": "\n".join(lines)}))
        raise typer.Exit(1 if _is_bad_data(error) else 2) from None
    finally:
        logger.removeFilter(_escape)


def _is_bad_data(error: Exception) -> bool:
    if not isinstance(error, DataError):
        return False
    return error.origin is not None or not refused_by(error)[0].startswith(_NAMING)


def _escape(record: logging.LogRecord) -> bool:
    record.msg, record.args = one_line(record.getMessage()), ()
    return True
