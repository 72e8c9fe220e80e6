"""Direct preference optimisation with plain PyTorch on one device.

python recipes/train_dpo.py [--model MODEL --data DATA] [--output FOLDER]
"""

import argparse
import copy
import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlm_data as vd
from vlm_data.demo import demo_data, demo_model


def demo_pairs(data: Path) -> list[dict[str, object]]:
    """Each picture's own answer is chosen, and another picture's is rejected."""
    records = [json.loads(line) for line in data.read_text("utf-8").splitlines()]
    answers, chance = sorted({record["messages"][-1]["content"] for record in records}), random.Random(0)
    for record in records:
        record["rejected_response"] = chance.choice([a for a in answers if a != record["messages"][-1]["content"]])
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a hub id or a folder (default: a tiny Qwen2.5-VL)")
    parser.add_argument("--data", help="a file of preference pairs (default: drawn shapes)")
    parser.add_argument("--media-root", help="where media paths start (default: the data file's folder)")
    parser.add_argument("--output", type=Path, help="a folder for the tuned checkpoint")
    parser.add_argument("--batch-size", type=int, default=16, help="pairs in a step")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--lr", type=float, help="default: 1e-6, or 1e-3 for the tiny model")
    args = parser.parse_args()

    device, name = "cuda" if torch.cuda.is_available() else "cpu", args.model or demo_model()
    data, media_root = (args.data, args.media_root) if args.data else (demo_pairs(demo_data()), demo_data().parent)
    dataset = vd.PreferenceDataset(data, vd.Processor.from_pretrained(name), media_root=media_root)
    loader = vd.Loader(dataset, batch_size=args.batch_size, device=device)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).to(device).eval()  # no dropout
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr or (1e-6 if args.model else 1e-3))

    for epoch in range(1, args.epochs + 1):
        seen = []
        for batch in loader:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                chosen, rejected = vd.preference_logprobs(model(**batch).logits, batch)
                chosen_before, rejected_before = vd.preference_logprobs(reference(**batch).logits, batch)
            margins = args.beta * ((chosen - chosen_before) - (rejected - rejected_before))
            loss = -torch.nn.functional.logsigmoid(margins).sum() / batch.num_items_in_batch
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append(margins.detach())
        margins = torch.cat(seen)
        print(f"epoch {epoch}: margin {margins.mean():.3f}, chosen ahead in {(margins > 0).float().mean():.0%}")
    if args.output:
        model.save_pretrained(args.output)
        AutoProcessor.from_pretrained(name).save_pretrained(args.output)


if __name__ == "__main__":
    main()
