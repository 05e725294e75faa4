"""SimCLR on scikit-learn's digits, as it is written for DDP: with SyncBatchNorm and gathered negatives.

python examples/simclr.py
samestep launch -n 3 examples/simclr.py
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn import functional as F

import samestep as ss


def augmented(images):
    return F.dropout(images, 0.2) + 0.1 * torch.randn_like(images)


def loss_fn(model, images):
    """Each micro-batch is a rank, so every image of the batch is a negative."""
    first, second = F.normalize(model(torch.cat([augmented(images), augmented(images)]))).chunk(2)
    labels = torch.arange(len(images), device=images.device) + dist.get_rank() * len(images)
    return F.cross_entropy(first @ torch.cat(all_gather(second)).T / 0.2, labels)


def main():
    parser = argparse.ArgumentParser(description="Train SimCLR on scikit-learn's digits.")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 32))
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        step = ss.Step(model, torch.optim.AdamW(model.parameters(), lr=3e-3), loss_fn)
        loader = ss.Loader(torch.tensor(load_digits().data).float() / 16, batch_size=128, micro_batches=8)
        for batch in loader.repeat(steps=args.steps):
            result = step(batch)
            if batch.step % 50 == 0:
                run.print(f"step {batch.step} loss {result.loss:.3f}")
        run.print("digest", ss.digest(model))


if __name__ == "__main__":
    main()
