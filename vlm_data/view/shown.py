"""What there is to see, before it is drawn."""

from typing import Literal, NamedTuple

from PIL import Image

from vlm_data.errors import DataError
from vlm_data.grounding import Located

CONTENTS = ("text", "image", "video", "image and video")  # by `Tokens.kinds`


class Piece(NamedTuple):
    """A stretch of tokens. One of "vision" is a folded run of placeholders."""

    text: str
    kind: Literal["text", "control", "vision"]
    weight: float  # in the loss, and 0 where it is not supervised
    tokens: int
    medium: int  # how many of the sample's media have begun


class Picture(NamedTuple):
    image: Image.Image
    caption: str
    rows: int  # of tokens or tiles
    columns: int
    boxes: list[Located]  # in shares of the sides
    is_frame: bool


class Shown(NamedTuple):
    """A sample, one side of a pair, or a bad record."""

    origin: str
    notes: list[str]
    tokens: int
    supervised: int
    pieces: list[Piece]
    pictures: list[Picture]
    error: str | None = None

    @classmethod
    def of_error(cls, error: DataError) -> Shown:
        return cls(str(error.origin), ["bad"], 0, 0, [], [], error.cause)

    @property
    def vision(self) -> int:
        return sum(piece.tokens for piece in self.pieces if piece.kind == "vision")


class Bar(NamedTuple):
    """A row of a batch: each sample's tokens and one of `CONTENTS`."""

    samples: list[tuple[int, str]]

    def add(self, tokens: int, kinds: int) -> None:
        self.samples.append((tokens, CONTENTS[kinds]))

    @property
    def tokens(self) -> int:
        return sum(tokens for tokens, _ in self.samples)
