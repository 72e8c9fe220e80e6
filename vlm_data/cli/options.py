"""What the commands have in common: the data, the model, and the settings that decide its samples."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def _option(panel: str) -> Callable[..., Any]:
    return lambda help, *names, **more: typer.Option(*names, help=help, rich_help_panel=panel, **more)


_data, _model = _option("The data, as in training"), _option("The processor, as in training")

Data = Annotated[list[str], typer.Argument(help="The files, globs, folders or URLs of one dataset.")]
MediaRoot = Annotated[str | None, _data("Where media paths start. Default: the data's folder.")]
CacheDir = Annotated[Path | None, _data("Where derived files are kept. Default: the user's cache.")]
WorkerCount = Annotated[int | None, typer.Option(min=0, help="Processes. Default: this one's share of the cores.")]


@dataclass(frozen=True)
class DataOptions:
    data: Data
    model: Annotated[str, typer.Option(help="A hub id or a checkpoint folder.")]
    media_root: MediaRoot = None
    max_length: Annotated[int | None, _data("The most tokens in a sample. Default: the model's context.", min=1)] = None
    overflow: Annotated[Literal["fit", "truncate", "error"] | None, _data("For longer samples. Default: fit.")] = None
    min_media_fraction: Annotated[float | None, _data("The least share that media shrink to. Default: 0.25.")] = None
    train_on: Annotated[Literal["answers", "last", "all"] | None, _data("Default: answers.")] = None
    split_turns: Annotated[bool, _data("One sample for each answer.", "--split-turns")] = False
    loss_weighting: Annotated[Literal["token", "sample", "sqrt"] | None, _data("Lets turns have weights.")] = None
    preference: Annotated[bool, _data("Chosen and rejected answers. Default: if most are.", "--preference")] = False
    unpaired: Annotated[bool, _data("Single answers with a true or false label, as for KTO.", "--unpaired")] = False
    convert: Annotated[str | None, _data("Your function for records in no known format, as module:name.")] = None
    entries: Annotated[str | None, _data("Names in LLaMA-Factory's dataset_info.json, with commas.")] = None
    stride: Annotated[int | None, _data("Read it as plain text, in windows this far apart.", min=1)] = None
    cache_dir: CacheDir = None

    min_pixels: Annotated[int | None, _model("The least for an image (Qwen).")] = None
    max_pixels: Annotated[int | None, _model("The most for an image (Qwen).")] = None
    min_tiles: Annotated[int | None, _model("The least for an image (InternVL).")] = None
    max_tiles: Annotated[int | None, _model("The most for an image (InternVL).")] = None
    fps: Annotated[float | None, _model("Frames taken from each second of a video.")] = None
    max_frames: Annotated[int | None, _model("The most from one video.")] = None
    max_frame_pixels: Annotated[int | None, _model("The most for one frame (Qwen).")] = None
    max_video_pixels: Annotated[int | None, _model("The most for a whole video (Qwen).")] = None
    frame_prefix: Annotated[str | None, _model('Such as "Frame{}: " (InternVL).')] = None
    video_backend: Annotated[Literal["pyav", "decord"] | None, _model("Default: pyav.")] = None
    box_format: Annotated[Literal["markup", "plain"] | None, _model("Default: the model's own.")] = None
    chat_template: Annotated[Path | None, _model("A Jinja file.", exists=True, dir_okay=False)] = None
    chat_template_kwargs: Annotated[str | None, _model("A JSON object of variables for the template.")] = None
    preprocessing: Annotated[Literal["qwen-chatml"] | None, _model("Qwen's original, for text.")] = None
    system_message: Annotated[str | None, _model("For that preprocessing.")] = None
    revision: Annotated[str | None, _model("Of a model on the hub.")] = None


def takes_data(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options, so the fields of `DataOptions` take the place of a command's first parameter."""
    shared = inspect.signature(DataOptions).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def run(**given: Any) -> None:
        command(DataOptions(**{name: given.pop(name) for name in shared}), **given)

    parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in (*shared.values(), *own)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run
