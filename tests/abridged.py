"""Real checkpoints with a short vocabulary. They load in a moment, and a model's logits take little memory."""

import atexit
import json
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

from support import asset

KEPT = 4000


@cache
def abridged(name):
    """A folder with the first tokens and the added ones. Its template and settings are the checkpoint's own."""
    source, folder = asset(f"checkpoints/{name}"), Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    vocab = model["vocab"] = {token: number for token, number in model["vocab"].items() if number < KEPT}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    model["merges"] = [[a, b] for a, b in pairs if a in vocab and b in vocab and a + b in vocab]
    first_added = tokenizer["added_tokens"][0]["id"]

    def renumbered(match):
        number = int(match[2])
        return f"{match[1]}{number - first_added + KEPT if number >= first_added else number}"

    for file in source.iterdir():
        text = json.dumps(tokenizer) if file.name == "tokenizer.json" else file.read_text("utf-8")
        # An id or the vocabulary's size as a value, or an id as a key of added_tokens_decoder.
        text = re.sub(r'((?:id"|vocab_size"): |"(?=\d+": \{))(\d+)', renumbered, text)
        if file.name != "generation_config.json":
            (folder / file.name).write_text(text, "utf-8")
    return folder
