"""SimCLR on handwritten digits. Each image is told from all others of its batch, on any number of processes.

python examples/contrastive.py
samestep launch -n 3 examples/contrastive.py
"""

import argparse

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize, pad

import samestep as ss
from digits import load


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 32)
        )
        self.log_scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, images):
        return normalize(self.body(images))


def view(images):
    top, left = torch.randint(3, (2,)).tolist()
    shifted = pad(images, (1, 1, 1, 1))[..., top : top + 8, left : left + 8]
    return shifted + 0.1 * torch.randn_like(shifted)


def encode(model, micro_batch):
    """Runs on one micro-batch."""
    images, _ = micro_batch
    return model(view(images)), model(view(images))


def contrast(model, outputs):
    """Runs on the whole batch."""
    first, second = outputs
    logits = first @ second.T * model.log_scale.exp()
    targets = torch.arange(len(logits), device=logits.device)
    loss = (cross_entropy(logits, targets) + cross_entropy(logits.T, targets)) / 2
    return loss, {"matched": (logits.argmax(1) == targets).float().mean()}


def main():
    parser = argparse.ArgumentParser(
        description="Learn features of scikit-learn's digits without their labels."
    )
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    with ss.init(seed=42) as run:
        train, held_out = load()
        model, batch_loss = Encoder(), ss.BatchLoss(encode, contrast)
        step = ss.Step(model, torch.optim.AdamW(model.parameters(), lr=3e-3), batch_loss)
        held_out_loader = ss.Loader(held_out, batch_size=120, micro_batches=4)
        run.print(f"held-out matched {ss.evaluate(model, held_out_loader, batch_loss)['matched']:.3f}")
        for batch in ss.Loader(train, batch_size=128, micro_batches=4, drop_last=True).repeat(
            steps=args.steps
        ):
            result = step(batch)
            if batch.step % 100 == 0:
                run.print(f"step {batch.step} loss {result.loss:.4f}")
        run.print(f"held-out matched {ss.evaluate(model, held_out_loader, batch_loss)['matched']:.3f}")
        run.print(f"digest {ss.digest(model)}")


if __name__ == "__main__":
    main()
