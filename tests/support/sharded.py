"""Small decoders for sharded runs, which between them hold all that a shard's cut could change."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import samestep as ss
from support.workloads import VOCABULARY, course, sentences, token_loss

WIDTH = 22  # Neither 3 nor 4 processes divide it.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 50), nn.Linear(50, WIDTH)
        # Few micro-batches use the first, which has too few rows to go round. None uses the second.
        self.rare, self.never = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 3)

    def forward(self, hidden):
        update = self.down(F.dropout(F.gelu(self.up(self.norm(hidden))), 0.1, self.training))
        if self.training and torch.rand(()) < 0.2:
            update = update * self.rare(update).sigmoid()
        return hidden + update


class Decoder(nn.Module):
    """Its embedding is tied to its output, and its temperature is a scalar, which FSDP2 does not take."""

    def __init__(self, reentrant=None, vocabulary=VOCABULARY):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.output = nn.Linear(WIDTH, vocabulary, bias=False)
        self.output.weight = self.embedding.weight
        self.temperature = nn.Parameter(torch.empty(()))
        self.reentrant = reentrant
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self.temperature, 0.2)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            recompute = self.reentrant is not None and self.training
            hidden = checkpoint(block, hidden, use_reentrant=self.reentrant) if recompute else block(hidden)
        return F.linear(hidden, self.output.weight[:VOCABULARY]) * self.temperature


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1, **options)


def build(sharded, model=Decoder, optimizer=adamw, loss_fn=token_loss, micro_batches=7, **options):
    """A `Step` with clipping, and a `Loader` whose third batch is short. Call `init` first."""
    ss.seed_everything(5)
    model = ss.shard(model()) if sharded else model()
    step = ss.Step(model, optimizer(model), loss_fn, **{"clip_norm": 0.5, **options})
    return step, ss.Loader(sentences(), batch_size=35, micro_batches=micro_batches)


def trained(sharded, steps=4, **options):
    return course(*build(sharded, **options), steps)
