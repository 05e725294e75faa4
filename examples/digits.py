"""Handwritten digits, with dropout, BatchNorm and random shifts. Any launch prints the same digest.

python examples/digits.py
samestep launch -n 3 examples/digits.py
samestep launch -n 2 examples/digits.py --checkpoints runs/digits   # kill it, and run it again on any -n
"""

import argparse
from contextlib import nullcontext

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.utils.data import TensorDataset

import samestep as ss


def load():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return [TensorDataset(images[part], labels[part]) for part in (~held_out, held_out)]


def shift(micro_batch, state):
    """Ordinary random code: samestep keys the generators by step and micro-batch."""
    images, labels = micro_batch
    top, left = torch.randint(3, (2,)).tolist()
    return pad(images, (1, 1, 1, 1))[..., top : top + 8, left : left + 8], labels


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 64),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(64, 10),
    )


def loss_fn(model, micro_batch):
    images, labels = micro_batch
    return cross_entropy(model(images), labels)


def score(model, micro_batch):
    images, labels = micro_batch
    return {"accuracy": (model(images).argmax(1) == labels).float().mean()}


def main():
    parser = argparse.ArgumentParser(description="Train a small network on scikit-learn's digits.")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--checkpoints", metavar="FOLDER", help="Save here, and resume from here.")
    parser.add_argument("--every", type=int, default=50, help="Steps between saves.")
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        train, held_out = load()
        model = build_model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
        loader = ss.Loader(train, batch_size=64, micro_batches=8, post_process=shift)
        step = ss.Step(model, optimizer, loss_fn, scheduler=scheduler, clip_norm=1.0)
        checkpoints = args.checkpoints and ss.Checkpoints(args.checkpoints, step, loader, every=args.every)
        with checkpoints or nullcontext():
            if loader.step:
                run.print(f"resumed at step {loader.step}")
            for batch in loader.repeat(steps=args.steps):
                result = step(batch)
                if batch.step % 100 == 0:
                    run.print(f"step {batch.step} loss {result.loss:.4f}")
                if checkpoints:
                    checkpoints.maybe_save()

        metrics = ss.evaluate(model, ss.Loader(held_out, batch_size=128, micro_batches=8), score)
        run.print(f"accuracy {metrics['accuracy']:.4f}")
        run.print(f"digest {ss.digest(model)}")


if __name__ == "__main__":
    main()
