"""Draws the README's chart from the tables in docs/benchmarks.md.

python benchmarks/chart.py
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
SHOWN = {
    "photos": "Photos, Qwen",
    "photos-internvl": "Photos, InternVL",
    "large-photos": "Large photos",
    "documents": "Documents",
    "video-720p": "720p video",
    "text": "Text chat",
}


def loader_ratio(workload: str) -> float:
    """`Loader`'s is the first bold figure in a workload's first row."""
    page = (DOCS / "benchmarks.md").read_text("utf-8")
    return float(re.search(rf"^\| {workload} \|.*?\*\*([\d.]+)x\*\*", page, re.MULTILINE)[1])


def main() -> None:
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(SHOWN.values()), list(map(loader_ratio, SHOWN)), color="#2f6fb0", height=0.65)
    axes.bar_label(bars, fmt="%.1fx", padding=4)
    axes.axvline(1, color="#e08a00", label="The fastest peer")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("Samples per second, as a multiple of the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
