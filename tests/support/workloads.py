"""Small training runs that between them hold everything that could follow the process count."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import samestep as ss

VOCABULARY = 300


class Augmented:
    """Images with noise from torch, NumPy and Python. 75 samples leave a short last batch."""

    def __init__(self, length=75):
        generator = torch.Generator().manual_seed(0)
        self.images = torch.randn(length, 3, 6, 6, generator=generator)
        self.labels = torch.randint(4, (length,), generator=generator)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = torch.randn(3, 6, 6) * random.random() + np.random.rand()
        return self.images[index] + 0.1 * noise, self.labels[index]


class Vision(nn.Module):
    """BatchNorm, dropout, a frozen layer, a branch that few micro-batches take and one that none does."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())
        self.wide = nn.Linear(128, 256)
        self.rare = nn.Linear(256, 256)
        self.never = nn.Linear(256, 256)
        self.frozen = nn.Linear(256, 16).requires_grad_(False)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(16, 4))

    def forward(self, images):
        hidden = self.wide(self.stem(images)).relu()
        if self.training and random.random() < 0.15:
            hidden = hidden + self.rare(hidden)
        return self.head(self.frozen(hidden))


def classification_loss(model, micro_batch):
    inputs, labels = micro_batch
    logits = model(inputs)
    return F.cross_entropy(logits, labels), {"accuracy": (logits.argmax(1) == labels).float().mean()}


def sentences(length=75):
    """Token ids and labels. Labels are ignored beyond a random length, which is 0 for many."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (length, 8), generator=generator)
    lengths = torch.randint(-8, 9, (length, 1), generator=generator)
    return TensorDataset(tokens, tokens.roll(1, 1).masked_fill(torch.arange(8) >= lengths, -100))


class Language(nn.Module):
    """Tied input and output weights."""

    def __init__(self, dropout=0.1):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 128)
        self.body = nn.Sequential(nn.Linear(128, 128), nn.Dropout(dropout), nn.LayerNorm(128))
        self.output = nn.Linear(128, VOCABULARY, bias=False)
        self.output.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.05)

    def forward(self, tokens):
        return self.output(self.body(self.embedding(tokens)))


def token_loss(model, micro_batch):
    tokens, labels = micro_batch
    total = F.cross_entropy(model(tokens).flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return ss.Loss(total, (labels != -100).sum())


def points(length=75, features=8):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(length, features, generator=generator)
    return TensorDataset(inputs, inputs[:, :4].argmax(1))


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))


class Large(nn.Module):
    """Three buckets, with weights that are cut into chunks, that travel alone, and that few passes use."""

    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(8, 1024), nn.Linear(1024, 4100), nn.Linear(4100, 512)
        self.never, self.rare = nn.Linear(512, 512), nn.Linear(512, 512)
        self.convolution, self.head = nn.Conv2d(512, 4096, 1), nn.Linear(4096, 4)

    def forward(self, inputs):
        def through(layer, hidden):  # In fp32, since many CPUs are slow in half precision.
            return F.linear(hidden.tanh(), layer.weight.float().flatten(1), layer.bias.float())

        hidden = through(self.down, through(self.up, through(self.first, inputs)))
        if self.training and random.random() < 0.3:
            hidden = hidden + through(self.rare, hidden)
        return through(self.head, through(self.convolution, hidden))


WORKLOADS = {
    "large": (Large, points, classification_loss),
    "vision": (Vision, Augmented, classification_loss),
    "language": (Language, sentences, token_loss),
    "mlp": (mlp, points, classification_loss),
}


def build(workload, *, workers=0, micro_batches=8, dtype=None, **options):
    """A `Step` with a scheduler and clipping, and its `Loader`. Call `init` first."""
    make_model, make_data, loss_fn = WORKLOADS[workload]
    model = make_model().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    step = ss.Step(model, optimizer, loss_fn, **{"scheduler": scheduler, "clip_norm": 1.0, **options})
    return step, ss.Loader(make_data(), batch_size=35, micro_batches=micro_batches, num_workers=workers)


def course(step, loader, steps=7):
    """Trains, and returns the digest with every step's result. In text, since NaN equals nothing."""
    results = [step(batch) for batch in loader.repeat(steps=steps)]
    return ss.digest(step.model), [f"{result} {result.fingerprint}" for result in results]


def train(*workloads, steps=7, **options):
    courses = []
    with ss.init(seed=5, device="cpu"):
        for workload in workloads:
            courses.append(course(*build(workload, **options), steps))
    return courses
