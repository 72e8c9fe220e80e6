"""The `vlm-data` command. Each subcommand imports its own work, so that `--help` is quick."""

import typer

from vlm_data.cli import look, prepare

app = typer.Typer(
    help="Training batches for Qwen-VL and InternVL.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (prepare.demo, look.check, look.show, look.bench, prepare.index, prepare.shard, prepare.tokenize):
    app.command()(_command)
