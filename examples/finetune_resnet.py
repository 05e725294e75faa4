"""Fine-tunes timm's ResNet-18 on image shards. Any launch prints the same digest.

python examples/finetune_resnet.py
samestep launch -n 2 examples/finetune_resnet.py

It packs scikit-learn's digits as PNG files, so that only the weights are downloaded. For your own images, run
`samestep shards pack photos/train shards/train --classes`, the same for `val`, and pass `--data shards`.
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

import samestep as ss
from resnet import MEAN, STD, pretrained_resnet18


def pack_digits(data):
    digits = load_digits()
    data.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data.parent) as scratch:
        for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            path = Path(scratch, "train" if number % 5 else "val", str(label), f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((pixels * 15).astype(np.uint8)).save(path)
        for split in ("train", "val"):
            pack = ["shards", "pack", split, f"shards/{split}", "--classes", "--max-samples=100"]
            subprocess.run(
                [sys.executable, "-m", "samestep", *pack], cwd=scratch, check=True, stdout=subprocess.DEVNULL
            )
        Path(scratch, "shards").rename(data)


def decode(item, size, augment):
    """Ordinary random code: samestep keys the generators by step and micro-batch."""
    encoded = next(item[field] for field in ("png", "jpg", "jpeg", "webp") if field in item)
    image = Image.open(io.BytesIO(encoded)).convert("RGB")
    left, top, right, bottom = (random.uniform(0, 0.1) if augment else 0.05 for _ in range(4))
    box = left * image.width, top * image.height, (1 - right) * image.width, (1 - bottom) * image.height
    pixels = (np.asarray(image.resize((size, size), box=box)) / 255 - MEAN) / STD
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1), int(item["cls"])


def loss_fn(model, micro_batch):
    images, labels = micro_batch
    return cross_entropy(model(images), labels)


def score(model, micro_batch):
    images, labels = micro_batch
    return {"accuracy": (model(images).argmax(1) == labels).float().mean()}


def main():
    parser = argparse.ArgumentParser(description="Fine-tune timm/resnet18.a1_in1k on image shards.")
    parser.add_argument("--data", type=Path, default=Path("runs/digit-shards"), help="Holds train/ and val/.")
    parser.add_argument("--size", type=int, default=32, help="Pixels a side. Use 224 for photographs.")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        with run.main_first():
            if not args.data.exists():
                pack_digits(args.data)
            model = pretrained_resnet18(len(json.loads((args.data / "train/classes.json").read_text())))
        train, held_out = (
            ss.TarShards(
                args.data / split, transform=partial(decode, size=args.size, augment=split == "train")
            )
            for split in ("train", "val")
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
        loader = ss.Loader(train, batch_size=64, micro_batches=4, num_workers=1)
        step = ss.Step(model, optimizer, loss_fn, scheduler=scheduler, clip_norm=1.0)
        for batch in loader.repeat(steps=args.steps):
            result = step(batch)
            if batch.step % 10 == 0:
                run.print(f"step {batch.step} loss {result.loss:.4f} ({loader.throughput})")

        metrics = ss.evaluate(model, ss.Loader(held_out, batch_size=128, micro_batches=4), score)
        run.print(f"accuracy {metrics['accuracy']:.4f}")
        run.print(f"digest {ss.digest(model)}")


if __name__ == "__main__":
    main()
