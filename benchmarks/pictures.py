"""Images for the benchmarks: the real files under VLM_DATA_ASSETS, as they are or saved anew."""

import math
from pathlib import Path
from typing import NamedTuple

from PIL import Image


class Pictures(NamedTuple):
    folder: str  # under data/images
    pixels: int | None = None  # what each is scaled to
    suffix: str | None = None  # of the format that each is saved in
    most: int | None = None

    def files(self, assets: Path, folder: Path) -> list[Path]:
        sources = sorted((assets / "data/images" / self.folder).iterdir())[: self.most]
        if not self.suffix:
            return sources
        files = [folder / f"{source.stem}-{self.pixels}{self.suffix}" for source in sources]
        for source, file in zip(sources, files, strict=True):
            if not file.exists():
                image = Image.open(source).convert("RGB")
                scale = math.sqrt(self.pixels / math.prod(image.size)) if self.pixels else 1
                image.resize([round(side * scale) for side in image.size]).save(file, quality=90)
        return files
