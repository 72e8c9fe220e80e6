"""Samples in a terminal."""

from rich.console import Console
from rich.text import Text

from vlm_data.view.shown import Piece, Shown
from vlm_data.visible import one_line, visible

_STYLES = {"text": "", "control": "bold", "vision": "magenta"}
_TRAINED = "black on pale_green3"


def plain_console() -> Console:
    """It reads no markup or emoji codes in what it prints."""
    return Console(markup=False, emoji=False, highlight=False)


def print_samples(samples: list[Shown], console: Console) -> None:
    in_colour = console.color_system is not None and not console.no_color
    for shown in samples:
        counts = f"{shown.tokens:,} tokens, {shown.vision:,} vision, {shown.supervised:,} supervised"
        facts = ", ".join(shown.notes if shown.error else [counts, *shown.notes])
        console.print(Text.assemble((one_line(shown.origin), "bold cyan"), f"  {facts}"), soft_wrap=True)
        for picture in shown.pictures:
            console.print(Text(f"  {picture.caption}", "magenta"), soft_wrap=True)
        text = Text(one_line(shown.error), "red") if shown.error else _text(shown.pieces, in_colour)
        console.print(text, end="\n\n", soft_wrap=True)
    legend = ("Supervised tokens", _TRAINED) if in_colour else "⟦Supervised tokens⟧"
    console.print(Text.assemble(legend, " look like this."))


def _text(pieces: list[Piece], in_colour: bool) -> Text:
    text, weight = Text(), 0.0
    for piece in [*pieces, Piece("", "text", 0, 0, 0)]:
        if piece.weight != weight and not in_colour:
            text.append("⟧" * bool(weight) + "⟦" * bool(piece.weight))
        if piece.weight not in (0, 1, weight):
            text.append(f"(weight {piece.weight:g})", "yellow")
        words = f"[{piece.text} x {piece.tokens:,}]" if piece.kind == "vision" else piece.text
        text.append(visible(words), f"{_STYLES[piece.kind]} {_TRAINED if piece.weight else ''}".strip())
        weight = piece.weight
    text.rstrip()
    return text
