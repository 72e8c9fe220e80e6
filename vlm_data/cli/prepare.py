"""The commands that make something: `demo`, `index`, `shard` and `tokenize`."""

import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from vlm_data.cli.failing import plain_errors
from vlm_data.cli.options import CacheDir, Data, DataOptions, MediaRoot, WorkerCount, takes_data

OnError = Annotated[Literal["raise", "skip"], typer.Option(help="At a bad record. Skipped ones are logged.")]
ErrorBudget = Annotated[float, typer.Option(help="The share of records that may be skipped.")]


@takes_data
def index(
    options: DataOptions,
    on_error: OnError = "raise",
    error_budget: ErrorBudget = 0.01,
    workers: WorkerCount = None,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Measure anew, after media files have changed.")] = False,
) -> None:
    """Build a dataset's cost table before training. Commands that share a cache share the work."""
    import numpy as np

    from vlm_data.cli.opening import open_dataset
    from vlm_data.datasets import ConversationDataset
    from vlm_data.files import cache_folder
    from vlm_data.index import Index
    from vlm_data.pool import Workers

    pool = Workers.or_all_cores(workers)
    with plain_errors():
        sources = open_dataset(options, on_error=on_error, error_budget=error_budget).sources.values()
        if not (datasets := [source for source in sources if isinstance(source, ConversationDataset)]):
            raise ValueError("Windows of plain text need no cost table.")
        costs = np.concatenate([Index(dataset, pool, rebuild=rebuild).costs(dataset.limit) for dataset in datasets])
    tokens, supervised, patches = (costs[name].sum(dtype=int) for name in ("tokens", "supervised", "patches"))
    typer.echo(
        f"{len(costs):,} records, {(costs['tokens'] == 0).sum():,} bad: {tokens:,} tokens, {supervised:,} supervised, "
        f"{patches:,} patches. The table is in {cache_folder(options.cache_dir)}."
    )


def shard(
    data: Data,
    out: Annotated[str, typer.Argument(help="A new folder, or one whose writing is to go on.")],
    media_root: MediaRoot = None,
    shard_size: Annotated[float, typer.Option(min=0.001, max=1e6, help="About how many MB a shard has.")] = 256,
    records_per_shard: Annotated[int | None, typer.Option(min=1, help="Instead of a size.")] = None,
    on_error: OnError = "raise",
    error_budget: ErrorBudget = 0.01,
    cache_dir: CacheDir = None,
    workers: WorkerCount = None,
) -> None:
    """Write a dataset as WebDataset shards. Under torchrun the ranks share the work. Run it again to go on."""
    from vlm_data.sharding import write_shards

    options: dict[str, Any] = {"on_error": on_error, "error_budget": error_budget, "cache_dir": cache_dir}
    options |= {"shard_size": int(shard_size * 1e6), "records_per_shard": records_per_shard}
    with plain_errors():
        written = write_shards(data, out, media_root=media_root, num_workers=workers, **options)
    if written.pending:
        typer.echo(f"This rank's shards are in {out}. Other ranks have {written.pending:,} to go.")
    else:
        typer.echo(
            f"{written.records:,} records, {written.skipped:,} skipped: {written.shards:,} shards of "
            f"{written.size / 1e6:,.1f} MB in all are in {out}."
        )


def tokenize(
    data: Annotated[list[str], typer.Argument(help="Text, JSON, CSV, Parquet or Arrow files, globs or folders.")],
    tokenizer: Annotated[str, typer.Option("--tokenizer", "--model", help="A hub id, a folder or a tokenizer.json.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The token file. Default: in the cache.")
    ] = None,
    text_field: Annotated[str, typer.Option(help="The field of a record that holds its text.")] = "text",
    eos_token: Annotated[str | None, typer.Option(help="Goes between documents. Default: the tokenizer's.")] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Tokenise a corpus into a token file, which TokenDataset.from_files opens."""
    from vlm_data.text.build import token_file_of
    from vlm_data.text.model import TextModel

    with plain_errors():
        model = TextModel.of(tokenizer, eos_token)
        file = token_file_of(
            data, model.tokenizer, model.eos_id, text_field=text_field, output=output, cache_dir=cache_dir
        )
    typer.echo(f"{len(file.tokens):,} tokens are in {file.path}")


def demo(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Keep the dataset and the model in this new folder.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps. It stops early after 40 seconds.")] = 300,
) -> None:
    """Train a tiny Qwen2.5-VL on drawn shapes, with no network or GPU."""
    if output is not None and output.exists() and (output.is_file() or any(output.iterdir())):
        raise typer.BadParameter(f"{output} already holds something. Name a new folder.", param_hint="--output")

    from vlm_data.demo.run import run_demo

    with tempfile.TemporaryDirectory() as scratch:
        run_demo(output or Path(scratch), steps)
