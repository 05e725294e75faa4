"""A run that is cut anywhere and resumed on any size ends as the unbroken one does."""

import random
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import samestep as ss
from support.marks import slow
from support.processes import agreed_on, run_on
from support.workloads import build, classification_loss, mlp, points


class Average:
    """A user's object: a running average of the weights."""

    def __init__(self, model):
        self.model, self.shadow = model, {n: p.detach().clone() for n, p in model.named_parameters()}

    def update(self):
        for name, value in self.model.named_parameters():
            self.shadow[name] = (self.shadow[name] + value.detach()) / 2

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def two_optimizers():
    model = mlp()
    matrices, rest = ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
    optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01)]
    schedulers = [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4, 6]) for optimizer in optimizers]
    step = ss.Step(model, optimizers, classification_loss, scheduler=schedulers)
    return step, ss.Loader(points(), batch_size=16, micro_batches=4)


def chunked():
    model = nn.Sequential(nn.Embedding(33_000, 128), nn.Linear(128, 1))
    step = ss.Step(model, torch.optim.Adam(model.parameters()), lambda model, x: model(x).square().mean())
    return step, ss.Loader(torch.arange(0, 33_000, 300), batch_size=40, micro_batches=4)


def two_steps():
    """A GAN, whose two Steps take the same batch."""
    maker, critic = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def fooling(maker, micro_batch):
        return -critic(maker(torch.randn_like(micro_batch[0]))).mean()

    def telling(critic, micro_batch):
        return critic(maker(torch.randn_like(micro_batch[0])).detach()).mean() - critic(micro_batch[0]).mean()

    steps = [
        ss.Step(m, torch.optim.Adam(m.parameters()), f) for m, f in [(critic, telling), (maker, fooling)]
    ]
    return *steps, ss.Loader(points(64), batch_size=16, micro_batches=4)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(list(points(40)))


class Growing(nn.Linear):
    """Its buffer gets longer at each step, as a quantization observer's does once."""

    def __init__(self):
        super().__init__(8, 4)
        self.register_buffer("means", torch.zeros(1))

    def forward(self, inputs):
        self.means = torch.cat([self.means, inputs.mean()[None]])
        return super().forward(inputs) * self.means.sum()

    def _load_from_state_dict(self, state, *arguments):
        self.means = torch.empty_like(state["means"])
        super()._load_from_state_dict(state, *arguments)


def plain(model, dataset, **options):
    step = ss.Step(model, torch.optim.Adam(model.parameters()), classification_loss)
    return step, ss.Loader(dataset, batch_size=16, micro_batches=4, **options)


SETUPS = {
    "vision": lambda: build("vision"),
    "tied weights": lambda: build("language"),
    "master weights": lambda: build("language", dtype=torch.bfloat16),
    # The scale starts too high, so it backs off before the cuts and grows across them.
    "fp16": lambda: build("mlp", precision="fp16", scaler=ss.Scaler(2.0**23, growth_interval=2)),
    "unsharded": lambda: build("mlp", shard_optimizer=False),
    "two optimizers": two_optimizers,
    "chunked": chunked,
    "two steps": two_steps,
    "stream": lambda: plain(mlp(), Stream(), shuffle=False),
    "growing buffer": lambda: plain(Growing(), points()),
    "ddp": lambda: build("mlp", reduction="ddp"),
}
EXACT = [name for name in SETUPS if name != "ddp"]


def train(folder, until, names):
    """For each setup: its steps' results by step, and its digests."""
    found = {}
    with ss.init(seed=5, device="cpu", allow=["buffer-writes", "ddp-partial-batch"]):
        for name in names:
            ss.seed_everything(1)
            *steps, loader = SETUPS[name]()
            average, results = Average(steps[0].model), {}
            with ss.Checkpoints(folder / name, *steps, loader, average, every=4) as checkpoints:
                for batch in loader.repeat(steps=until):
                    draws = torch.rand(()).item(), np.random.randn(), random.gauss(0, 1)
                    results[batch.step] = repr([(r, r.fingerprint) for r in (s(batch) for s in steps)]), draws
                    average.update()
                    checkpoints.maybe_save()
            digests = [ss.digest(step.model) for step in steps]
            found[name] = results, digests, [v.sum().item() for v in average.shadow.values()]
    return found


@pytest.fixture(scope="module")
def courses(tmp_path_factory):
    @cache
    def course(names, *legs):
        folder = tmp_path_factory.mktemp("legs")
        return [agreed_on(size, train, folder, until, names) for size, until in legs]

    return course


def joined(legs, name):
    return {step: row for leg in legs for step, row in leg[name][0].items()}, *legs[-1][name][1:]


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("ends", [{2: 3, 3: 5, 1: 9}, slow({2: 3, 3: 5, 1: 6, 4: 9})], ids=str)
def test_resumes_on_other_sizes_to_the_same_bits(courses, name, ends):
    legs = courses(tuple(EXACT), *ends.items())
    assert [list(leg[name][0]) for leg in legs] == [[*range(*leg)] for leg in pairwise([0, *ends.values()])]
    assert joined(legs, name) == joined(courses(tuple(EXACT), (1, 9)), name)


def test_the_fp16_setup_does_skip_steps(courses):
    rows = [row for row, _ in courses(tuple(EXACT), (1, 9))[0]["fp16"][0].values()]
    assert "skipped=True" in rows[0]
    assert any("skipped=False" in row for row in rows)


def test_ddp_resumes_to_the_same_bits_on_the_same_size(courses):
    assert joined(courses(("ddp",), (2, 3), (2, 7)), "ddp") == joined(courses(("ddp",), (2, 7)), "ddp")


def draw_apart(folder, until):
    with ss.init(seed=5, device="cpu") as run:
        step, loader = build("mlp")
        with ss.Checkpoints(folder, step, loader):
            for batch in loader.repeat(steps=until):
                step(batch)
                if run.is_main:
                    torch.rand(3)
        return torch.rand(()).item()


def test_a_rank_that_draws_alone_keeps_its_own_stream(tmp_path):
    unbroken = run_on(3, draw_apart, tmp_path / "unbroken", 4)
    run_on(2, draw_apart, tmp_path / "cut", 2)
    assert run_on(3, draw_apart, tmp_path / "cut", 4) == unbroken
    assert unbroken[0] != unbroken[1]
