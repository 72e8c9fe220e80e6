"""The commands that look at a dataset: `check`, `show` and `bench`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from vlm_data.cli.failing import plain_errors
from vlm_data.cli.options import DataOptions, WorkerCount, takes_data
from vlm_data.visible import one_line

if TYPE_CHECKING:
    from vlm_data.report.check import CheckReport

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The size of a packed row. Samples are fitted to it.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="The size of a padded batch, instead.")]
WorldSize = Annotated[int, typer.Option(min=1, max=1 << 20, help="The number of ranks.")]
Seed = Annotated[int, typer.Option(help="Which random records are taken.")]


@takes_data
def check(
    options: DataOptions,
    decode: Annotated[bool, typer.Option("--decode", help="Read the pixels too, and not only the headers.")] = False,
    max_tokens: MaxTokens = None,
    batch_size: BatchSize = None,
    world_size: WorldSize = 1,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="Copy the good records to this new file, or to a new folder as shards."),
    ] = None,
    workers: WorkerCount = None,
    as_json: AsJson = False,
) -> None:
    """List every bad record, and give lengths, duplicates, and an epoch's steps, fill and balance.

    It exits with 1 if a record is bad, with 0 if none is, and with 2 if it could not check.

    Example: vlm-data check train.jsonl --model Qwen/Qwen2.5-VL-3B-Instruct --max-length 4096 --world-size 8
    """
    with plain_errors(as_json):
        from vlm_data.cli.opening import open_dataset
        from vlm_data.report.check import check
        from vlm_data.report.clean_copy import CleanCopy
        from vlm_data.report.terminal import print_check
        from vlm_data.view.terminal import plain_console

        mixture = open_dataset(options)
        if output is not None:
            copy = CleanCopy(list(mixture.sources.values()), output)
            _refuse_among(options.data, Path(output))
        sizes = {"max_tokens": max_tokens, "batch_size": batch_size}
        report = check(mixture, decode=decode, world_size=world_size, num_workers=workers, **sizes)
    is_copied = output is not None and report.bad < report.records
    with plain_errors():
        try:  # first, since the list of faults may end in a closed pipe
            if output is not None and is_copied:
                report.write_copy(output)
        finally:
            if as_json:
                _print_with_faults(report)
            else:
                print_check(report, plain_console())
        if is_copied:
            root = copy.media_root if report.has_media else None
            hint = f" Their media paths start at {root}: give that as the media root." if root else ""
            typer.echo(one_line(f"The good records are in {output}.{hint}"), err=as_json)
        elif output is not None:
            typer.echo("No record is good, so no copy was written.", err=as_json)
    raise typer.Exit(1 if report.bad else 0)


@takes_data
def show(
    options: DataOptions,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write this .html page.")] = None,
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="How many random samples.")] = 8,
    record: Annotated[
        list[int] | None, typer.Option(min=1, help="Show this one, counted from 1 through all files. Repeatable.")
    ] = None,
    seed: Seed = 0,
    max_tokens: MaxTokens = None,
    world_size: WorldSize = 1,
    workers: WorkerCount = None,
    as_json: AsJson = False,
) -> None:
    """Show samples as the model gets them: in the terminal, or on a page with pictures, histograms and packed rows.

    Example: vlm-data show train.jsonl --model Qwen/Qwen2.5-VL-3B-Instruct -o report.html
    """
    with plain_errors(as_json):
        from vlm_data.cli.opening import open_dataset
        from vlm_data.report.show import show
        from vlm_data.view.terminal import plain_console, print_samples

        choice: dict[str, Any] = {"indices": [number - 1 for number in record] if record else None, "count": count}
        choice |= {"seed": seed, "max_tokens": max_tokens, "world_size": world_size}
        report = show(open_dataset(options), output, num_workers=workers, **choice)
        if as_json:
            typer.echo(json.dumps(report.as_dict()))
        elif output is None:
            print_samples(report.samples, plain_console())
        else:
            typer.echo(one_line(f"The page is {output}"))


@takes_data
def bench(
    options: DataOptions,
    max_tokens: MaxTokens = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The size of a padded batch. Default: 8.")] = None,
    workers: Annotated[
        str | None, typer.Option(help="The counts to try, such as 0,2,4. Default: 0 and powers of 2, up to the cores.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long each count is timed.")] = 3.0,
    step_time: Annotated[
        float | None, typer.Option(help="The model's seconds for one batch, to learn whether the GPU would wait.")
    ] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Time the Hugging Face processor too.")] = False,
    device: Annotated[str | None, typer.Option(help="Where batches arrive. Default: a GPU if there is one.")] = None,
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], typer.Option(help="Of the pixels.")] = "float32",
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Time the loading of your data on this machine: by worker count and by stage, with memory and padding.

    Example: vlm-data bench train.jsonl --model Qwen/Qwen2.5-VL-3B-Instruct --step-time 0.8 --compare
    """
    counts = None if workers is None else workers.replace(",", " ").split()
    with plain_errors(as_json):
        if not all(count.isdecimal() for count in counts or ()):
            raise ValueError("--workers takes whole numbers with commas, such as 0,2,4.")

        import torch

        from vlm_data.cli.opening import open_dataset
        from vlm_data.report.bench import bench
        from vlm_data.report.terminal import print_bench
        from vlm_data.view.terminal import plain_console

        report = bench(
            open_dataset(options),
            batch_size=batch_size,
            max_tokens=max_tokens,
            workers=None if counts is None else list(map(int, counts)),
            seconds=seconds,
            step_time=step_time,
            compare=compare,
            device=device,
            dtype=getattr(torch, dtype),
            seed=seed,
        )
        if as_json:
            typer.echo(json.dumps(report.as_dict()))
        else:
            print_bench(report, plain_console())


def _refuse_among(data: list[str], output: Path) -> None:
    copy = output.expanduser().resolve()
    for name in data:
        place = Path(name).expanduser().resolve()
        if (copy.suffix and copy.parent == place) or copy.full_match(place):
            raise ValueError(f"{output} would become a part of {name}, and be read with it. Put it elsewhere.")


def _print_with_faults(report: CheckReport) -> None:
    """A fault at a time, since there may be millions."""
    sys.stdout.write(json.dumps(report.as_dict()).removesuffix("}") + ', "faults": [')
    sys.stdout.writelines(
        "," * bool(number) + f"\n{json.dumps(one.as_dict())}" for number, one in enumerate(report.faults)
    )
    sys.stdout.write("]}\n")
