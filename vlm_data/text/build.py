"""From the paths that a user names to one token file, which is built only if it is not there yet."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from vlm_data.errors import DataError
from vlm_data.files import PathLike, cache_folder, find_files, remove_unfinished, written_whole
from vlm_data.fingerprint import digest_of
from vlm_data.text.documents import ENDINGS, Corpus
from vlm_data.text.encoding import Encoder
from vlm_data.text.token_file import Ids, TokenFile, is_token_file, narrowest_type, write_tokens
from vlm_data.tokenizer import Tokenizer

_QUICK = 1 << 20  # bytes that need no progress bar


def token_file_of(
    patterns: PathLike | Sequence[PathLike],
    tokenizer: Tokenizer | None,
    eos_id: int | None,
    *,
    text_field: str = "text",
    dtype: DTypeLike | None = None,
    output: PathLike | None = None,
    cache_dir: PathLike | None = None,
) -> TokenFile:
    patterns = [patterns] if isinstance(patterns, str | os.PathLike) else patterns
    paths = [path for pattern in patterns for path in find_files(pattern, ENDINGS, ".txt, JSON, CSV, Parquet or Arrow")]
    if not paths:
        raise DataError("no file is named.")
    vocabulary = tokenizer.vocabulary if tokenizer else None
    stored = [TokenFile(path, vocabulary, dtype) for path in paths if is_token_file(path)]
    if len(stored) == len(paths) == 1 and output is None:
        return stored[0]
    facts: dict[str, Any] = {"eos_id": eos_id, "vocabulary": vocabulary}
    if stored:
        if len(stored) < len(paths) or any(file.footer for file in stored):
            raise DataError(f"{stored[0].path}: a token file is opened alone. Mixture joins several datasets.")
        runs: Iterator[Ids] = (run for shard in stored for run in shard.runs())  # cut anywhere, so nothing goes between
        facts["dtype"] = np.result_type(*{file.tokens.dtype for file in stored}).str
    elif tokenizer is None:
        raise ValueError(f"{paths[0]} is not a token file, so it needs a tokenizer.")
    elif dtype is not None:
        raise ValueError(f"dtype tells how to read a flat .bin file, and {paths[0]} is none.")
    else:
        runs = _tokenised(Corpus(paths, text_field), tokenizer, eos_id)
        facts["dtype"] = narrowest_type(tokenizer.vocabulary)

    encoding = tokenizer and [tokenizer.digest, tokenizer.prefix, tokenizer.suffix]
    job = digest_of([[path.resolve() for path in paths], encoding, eos_id, text_field, facts["dtype"]])
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, paths)]
    if output is None:
        # Changed files take their old tokens' place, so that editing a corpus does not fill the disk.
        target, made_from = cache_folder(cache_dir) / "tokens" / f"{job}.tokens", [job, stamps, version("vlm-data")]
    else:
        target, made_from = Path(output).expanduser(), [job, [stamp[:2] for stamp in stamps]]  # a chmod must not bar it
    return _built_once(target, runs, facts | {"made_from": digest_of(made_from)}, may_replace=output is None)


def _built_once(target: Path, runs: Iterator[Ids], facts: dict[str, Any], *, may_replace: bool) -> TokenFile:
    """Ranks that ask together wait for the first one's."""

    def finished() -> TokenFile | None:
        with suppress(FileNotFoundError, DataError):
            if (file := TokenFile(target)).footer and file.footer.made_from == facts["made_from"]:
                return file
        if target.exists() and not may_replace:
            raise FileExistsError(f"{target} is not from these files and settings. Delete it, or name another output.")
        return None

    if file := finished():
        return file
    with FileLock(lock := target.with_name(f".{target.name}.lock")):
        if not finished():
            remove_unfinished(target)
            with written_whole(target) as out:
                write_tokens(out, runs, **facts)
        file = TokenFile(target)
    with suppress(OSError):
        lock.unlink()
    return file


def _tokenised(corpus: Corpus, tokenizer: Tokenizer, eos_id: int | None) -> Iterator[Ids]:
    columns = *Progress.get_default_columns(), DownloadColumn()
    with Progress(*columns, console=Console(stderr=True), disable=corpus.size < _QUICK) as progress:
        task = progress.add_task("Tokenising", total=corpus.size)
        for ids in Encoder(tokenizer, eos_id).encode(corpus):
            progress.update(task, completed=corpus.position)
            yield ids
