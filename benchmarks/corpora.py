"""Text corpora of any size. No passage comes twice and new words keep coming, so word caches are not flattered."""

import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from workloads import assets

_COINED = 0.05  # of the words. In web text, far fewer are new.
_CHINESE = 0.2  # of the documents


def prose(words_in_a_document: int) -> Iterator[str]:
    """Words drawn from two novels or coined from halves of them, and characters drawn in pairs from a third."""
    chance, folder = np.random.default_rng(0), assets() / "data/text"
    books = " ".join((folder / name).read_text("utf-8") for name in ("moby-dick.txt", "pride-and-prejudice.txt"))
    words, novel = (
        np.array([word for word in books.split(" ") if word], object),
        (folder / "sanguo-yanyi.txt").read_text("utf-8"),
    )
    pairs = np.array([novel[at : at + 2] for at in range(len(novel))], object)
    rare = sorted(set(words))
    heads, tails = np.array([word[:4] for word in rare], object), np.array([word[-4:] for word in rare], object)
    while True:
        count = int(words_in_a_document * chance.lognormal(-0.5, 1)) + 1
        if chance.random() < _CHINESE:
            yield "".join(chance.choice(pairs, count))
            continue
        drawn, coined = chance.choice(words, count), np.flatnonzero(chance.random(count) < _COINED)
        drawn[coined] = chance.choice(heads, len(coined)) + chance.choice(tails, len(coined))
        yield " ".join(drawn)


def code() -> Iterator[str]:
    """Real text: the Python files of the installed packages."""
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        if text := path.read_text("utf-8", errors="replace"):
            yield text


def write_corpus(path: Path, documents: Iterator[str], size: int) -> None:
    """As JSONL or, for a .txt, one document."""
    with path.open("wb") as out:
        for text in documents:
            line = text if path.suffix == ".txt" else json.dumps({"text": text}, ensure_ascii=False)
            out.write(f"{line}\n".encode())
            if out.tell() >= size:
                return
