"""A small dataset of drawn shapes, with questions that only the picture answers."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")
BACKGROUNDS = ("white", "black")
QUESTIONS = {
    "What colour is the shape?": "The shape is {colour}.",
    "What colour is the background?": "The background is {background}.",
    "Describe the picture.": "A {colour} shape on {background}.",
}


def write_shapes(folder: Path, count: int = 256) -> Path:
    """Write images of mixed sizes and their conversations, and return the JSONL file."""
    chance = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    lines = []
    for number in range(count):
        colour, background = chance.choice(COLOURS), chance.choice(BACKGROUNDS)
        width, height = chance.randint(56, 112), chance.randint(56, 112)
        image = Image.new("RGB", (width, height), background)
        pen = ImageDraw.Draw(image)
        margin = chance.randint(6, 14)
        chance.choice([pen.ellipse, pen.rectangle])((margin, margin, width - margin, height - margin), fill=colour)
        image.save(folder / (name := f"images/{number}.png"))

        messages: list[dict[str, str]] = []
        for question in chance.sample(list(QUESTIONS), chance.randint(1, 2)):
            answer = QUESTIONS[question].format(colour=colour, background=background)
            messages += [
                {"role": "user", "content": question if messages else f"<image>{question}"},
                {"role": "assistant", "content": answer},
            ]
        lines.append(json.dumps({"messages": messages, "images": [name]}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines), "utf-8")
    return folder / "train.jsonl"


def texts_in(data: Path) -> list[str]:
    """What a tokenizer for the conversations learns from."""
    records = map(json.loads, data.read_text("utf-8").splitlines())
    return [f"{turn['role']}\n{turn['content']}" for record in records for turn in record["messages"]]
