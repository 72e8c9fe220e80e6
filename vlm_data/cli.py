"""The `vlm-data` command. Each subcommand imports its own work, so that `--help` is quick."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Training batches for Qwen-VL and InternVL."""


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
