"""The `vlm-data` command. Each subcommand imports its own work, so that `--help` is quick."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Data = Annotated[list[str], typer.Argument(help="The files, globs, folders or URLs of one dataset.")]
MediaRoot = Annotated[str | None, typer.Option(help="Where media paths start. Default: the data's folder.")]
OnError = Annotated[str, typer.Option(help='"raise" at a bad record, or "skip" and log it.')]
ErrorBudget = Annotated[float, typer.Option(help="The share of records that may be skipped.")]
WorkerCount = Annotated[int | None, typer.Option(min=0, help="Default: this process's share of the cores.")]


@app.callback()
def main() -> None:
    """Training batches for Qwen-VL and InternVL."""


@app.command()
def index(
    data: Data,
    model: Annotated[str, typer.Option(help="A hub id or a checkpoint folder.")],
    media_root: MediaRoot = None,
    min_pixels: Annotated[int | None, typer.Option(help="As in training (Qwen).")] = None,
    max_pixels: Annotated[int | None, typer.Option(help="As in training (Qwen).")] = None,
    min_tiles: Annotated[int | None, typer.Option(help="As in training (InternVL).")] = None,
    max_tiles: Annotated[int | None, typer.Option(help="As in training (InternVL).")] = None,
    fps: Annotated[float | None, typer.Option(help="As in training.")] = None,
    max_frames: Annotated[int | None, typer.Option(help="As in training.")] = None,
    max_frame_pixels: Annotated[int | None, typer.Option(help="As in training (Qwen).")] = None,
    max_video_pixels: Annotated[int | None, typer.Option(help="As in training (Qwen).")] = None,
    frame_prefix: Annotated[str | None, typer.Option(help="As in training (InternVL).")] = None,
    max_length: Annotated[int | None, typer.Option(help="Also measure the samples as fitted to this length.")] = None,
    train_on: Annotated[str, typer.Option(help='As in training: "answers", "last" or "all".')] = "answers",
    split_turns: Annotated[bool, typer.Option("--split-turns", help="As in training.")] = False,
    loss_weighting: Annotated[str | None, typer.Option(help='As in training: "token", "sample" or "sqrt".')] = None,
    preference: Annotated[bool, typer.Option("--preference", help="It is for a PreferenceDataset.")] = False,
    unpaired: Annotated[bool, typer.Option("--unpaired", help="It is for a PreferenceDataset with that.")] = False,
    on_error: OnError = "raise",
    error_budget: ErrorBudget = 0.01,
    cache_dir: Annotated[Path | None, typer.Option(help="Where tables are kept. Default: the user's cache.")] = None,
    workers: WorkerCount = None,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Measure anew, after media files have changed.")] = False,
) -> None:
    """Build a dataset's cost table before training. Commands that share a cache share the work."""
    from vlm_data.datasets import ConversationDataset
    from vlm_data.index import Index
    from vlm_data.pool import Workers
    from vlm_data.preference import PreferenceDataset
    from vlm_data.processor import Processor
    from vlm_data.ranks import cores_per_rank

    sizes = {"min_pixels": min_pixels, "max_pixels": max_pixels, "min_tiles": min_tiles, "max_tiles": max_tiles}
    video_sizes = {"max_frame_pixels": max_frame_pixels, "max_video_pixels": max_video_pixels}
    frames = {"fps": fps, "max_frames": max_frames, "frame_prefix": frame_prefix}
    options: dict[str, Any] = {"on_error": on_error, "error_budget": error_budget}
    options |= {"train_on": train_on, "split_turns": split_turns, "loss_weighting": loss_weighting}
    kind = partial(PreferenceDataset, unpaired=unpaired) if preference or unpaired else ConversationDataset
    with _plain_errors():
        processor = Processor.from_pretrained(model, **sizes, **video_sizes, **frames)
        dataset = kind(data, processor, media_root=media_root, max_length=max_length, cache_dir=cache_dir, **options)
        pool = Workers(cores_per_rank() if workers is None else workers)
        costs = Index(dataset, pool, rebuild=rebuild).costs(dataset.limit)
    tokens, supervised, patches = (costs[name].sum(dtype=int) for name in ("tokens", "supervised", "patches"))
    typer.echo(
        f"{len(costs):,} records, {(costs['tokens'] == 0).sum():,} bad: {tokens:,} tokens, {supervised:,} supervised, "
        f"{patches:,} patches. The table is in {dataset.cache_dir}."
    )


@app.command()
def shard(
    data: Data,
    out: Annotated[str, typer.Argument(help="A new folder, or one whose writing is to go on.")],
    media_root: MediaRoot = None,
    shard_size: Annotated[float, typer.Option(min=0.001, max=1e6, help="About how many MB a shard has.")] = 256,
    records_per_shard: Annotated[int | None, typer.Option(min=1, help="Instead of a size.")] = None,
    on_error: OnError = "raise",
    error_budget: ErrorBudget = 0.01,
    cache_dir: Annotated[Path | None, typer.Option(help="Default: the user's cache.")] = None,
    workers: WorkerCount = None,
) -> None:
    """Write a dataset as WebDataset shards. Under torchrun the ranks share the work. Run it again to go on."""
    from vlm_data.sharding import write_shards

    options: dict[str, Any] = {"on_error": on_error, "error_budget": error_budget, "cache_dir": cache_dir}
    options |= {"shard_size": int(shard_size * 1e6), "records_per_shard": records_per_shard}
    with _plain_errors():
        written = write_shards(data, out, media_root=media_root, num_workers=workers, **options)
    if written.pending:
        typer.echo(f"This rank's shards are in {out}. Other ranks have {written.pending:,} to go.")
    else:
        typer.echo(
            f"{written.records:,} records, {written.skipped:,} skipped: {written.shards:,} shards of "
            f"{written.size / 1e6:,.1f} MB in all are in {out}."
        )


@app.command()
def tokenize(
    data: Annotated[list[str], typer.Argument(help="Text, JSONL or Parquet files, globs or folders.")],
    tokenizer: Annotated[str, typer.Option("--tokenizer", "--model", help="A hub id, a folder or a tokenizer.json.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The token file. Default: in the cache.")
    ] = None,
    text_field: Annotated[str, typer.Option(help="The field of a record that holds its text.")] = "text",
    eos_token: Annotated[str | None, typer.Option(help="Goes between documents. Default: the tokenizer's.")] = None,
    cache_dir: Annotated[Path | None, typer.Option(help="Default: the user's cache.")] = None,
) -> None:
    """Tokenise a corpus into a token file, which TokenDataset.from_files opens."""
    from vlm_data.text.build import token_file_of
    from vlm_data.text.model import TextModel

    with _plain_errors():
        model = TextModel.of(tokenizer, eos_token)
        file = token_file_of(
            data, model.tokenizer, model.eos_id, text_field=text_field, output=output, cache_dir=cache_dir
        )
    typer.echo(f"{len(file.tokens):,} tokens are in {file.path}")


@app.command()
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


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        typer.echo("\n".join([str(error), *getattr(error, "__notes__", [])]), err=True)
        raise typer.Exit(1) from None
