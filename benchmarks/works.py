"""What the step benchmarks train."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import TensorDataset

sys.path.append(str(Path(__file__).parents[1] / "examples"))


@dataclass(frozen=True)
class Work:
    title: str
    build: Callable[[], nn.Module]
    data: Callable[[], TensorDataset]
    micro_batch: int
    steps_a_turn: int
    micro_batches: int = 4
    contrastive: bool = False


def loss_fn(model, micro_batch):
    inputs, labels = micro_batch
    return cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def encode(model, micro_batch):
    """For each sample, the features of its two halves."""
    inputs, _ = micro_batch
    return normalize(model(inputs.view(2 * len(inputs), -1)).mean(1)).unflatten(0, (-1, 2))


def contrast(model, outputs):
    return cross_entropy(outputs[:, 0] @ outputs[:, 1].T, torch.arange(len(outputs)))


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


def encoder():
    layers = [nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(6)]
    return nn.Sequential(nn.Embedding(256, 512), *layers, nn.Linear(512, 256))


class Logits(nn.Module):
    def __init__(self, language_model):
        super().__init__()
        self.language_model = language_model.train()

    def forward(self, tokens):
        return self.language_model(tokens, use_cache=False).logits


def distilgpt2():
    from transformers import AutoModelForCausalLM

    return Logits(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))


def resnet18():
    from resnet import ResNet18

    return ResNet18(1000)


def vectors():
    return TensorDataset(torch.randn(8192, 64), torch.randint(10, (8192,)))


def tokens(length=64, vocabulary=256):
    ids = torch.randint(vocabulary, (1024, length + 1))
    return TensorDataset(ids[:, :-1].contiguous(), ids[:, 1:].contiguous())


def images():
    return TensorDataset(torch.randn(256, 3, 64, 64), torch.randint(1000, (256,)))


WORKS = {
    "mlp": Work("MLP, 0.03M parameters, 4 micro-batches of 16", mlp, vectors, 16, 100),
    "encoder": Work("Encoder, 19M parameters, 4 micro-batches of 64 tokens", encoder, tokens, 1, 1),
    "contrastive": Work(
        "Encoder with a contrastive loss, 2 micro-batches of 8 pairs of 8 tokens",
        encoder,
        partial(tokens, 16),
        8,
        1,
        2,
        True,
    ),
    "distilgpt2": Work("distilgpt2, 4 micro-batches of 64 tokens", distilgpt2, tokens, 1, 1),
    "resnet18": Work("ResNet-18, 4 micro-batches of 8 images of 64 pixels", resnet18, images, 8, 1),
}
