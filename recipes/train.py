"""Fine-tune a Qwen-VL, HF-form InternVL or text-only chat model on one device.

python recipes/train.py [--model MODEL --data DATA] [--output FOLDER]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

import vlm_data as vd
from vlm_data.demo import demo_data, demo_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a hub id or a folder (default: a tiny Qwen2.5-VL)")
    parser.add_argument("--data", help="a file of conversations (default: drawn shapes)")
    parser.add_argument("--media-root", help="where media paths start (default: the data file's folder)")
    parser.add_argument("--output", help="a folder for the trained model")
    parser.add_argument("--max-length", type=int, default=8192)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-5)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    name, data = args.model or demo_model(), args.data or demo_data()
    processor = vd.Processor.from_pretrained(name)
    dataset = vd.ConversationDataset(data, processor, media_root=args.media_root, max_length=args.max_length)
    loader = vd.Loader(dataset, batch_size=args.batch_size, device=device)

    # The weights stay in float32, since small updates round away in bfloat16.
    model_class = AutoModelForCausalLM if processor.transform is None else AutoModelForImageTextToText
    model = model_class.from_pretrained(name, dtype=torch.float32).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    for epoch in range(1, args.epochs + 1):
        for step, batch in enumerate(loader, 1):
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0 or step in (1, len(loader)):
                print(f"epoch {epoch}  step {step}/{len(loader)}  loss {loss.item():.4f}")
    print(loader.stats)

    if args.output:
        model.save_pretrained(args.output)
        AutoProcessor.from_pretrained(name).save_pretrained(args.output)


if __name__ == "__main__":
    main()
