"""The step computes what a plain full-batch PyTorch loop does."""

import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import samestep as ss
from support.processes import agreed_on, run_on
from support.workloads import (
    Language,
    Vision,
    build,
    classification_loss,
    course,
    mlp,
    points,
    sentences,
    token_loss,
)


def plain_loop(model, optimizer, loss_fn, data, steps, clip_norm):
    plan = ss.Plan(len(data), batch_size=35, micro_batches=8, seed=5)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(steps):
        rows = torch.cat([torch.from_numpy(part) for part in plan.indices(step)])
        output = loss_fn(model, data[rows])
        loss = output.total / output.count if isinstance(output, ss.Loss) else output[0]
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        scheduler.step()
        yield loss.item(), norm.item()


def beside_a_plain_loop(tokens, **options):
    with ss.init(seed=5, device="cpu"):
        model, data, loss_fn = (
            (Language(dropout=0), sentences(), token_loss)
            if tokens
            else (mlp(), points(), classification_loss)
        )
        twin = copy.deepcopy(model)
        ours, theirs = (optim.SGD(m.parameters(), 0.1, 0.9, weight_decay=0.01) for m in (model, twin))
        scheduler = optim.lr_scheduler.ExponentialLR(ours, 0.9)
        step = ss.Step(model, ours, loss_fn, scheduler=scheduler, clip_norm=0.5, **options)
        loader = ss.Loader(data, batch_size=35, micro_batches=8)
        expected = list(plain_loop(twin, theirs, loss_fn, data, 9, 0.5))
        for batch in loader.repeat(steps=9):
            result = step(batch)
            assert (result.loss, result.grad_norm) == pytest.approx(expected[batch.step], rel=1e-4)
        assert any(norm > 0.5 for _, norm in expected), "clipping never came into play"
        return max(
            (a - b).abs().max().item() for a, b in zip(model.parameters(), twin.parameters(), strict=True)
        )


@pytest.mark.parametrize("reduction", ["exact", "ddp"])
@pytest.mark.parametrize("tokens", [False, True], ids=["samples", "tokens"])
@pytest.mark.parametrize("size", [1, 3])
def test_weights_match_a_full_batch_loop(size, tokens, reduction):
    assert agreed_on(size, beside_a_plain_loop, tokens, reduction=reduction) < 1e-5


def summed(values):
    """The gradient of one weight whose micro-batch gradients are `values`."""
    with ss.init(device="cpu"):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        step = ss.Step(model, optim.SGD(model.parameters(), lr=1), lambda m, x: ss.Loss(m(x).sum(), 1 / 8))
        data = torch.tensor(values).view(-1, 1)
        result = step(
            next(iter(ss.Loader(data, batch_size=len(data), micro_batches=len(data), shuffle=False)))
        )
        return -model.weight.item() * result.count


@pytest.mark.parametrize("size", [1, 3])
def test_the_order_of_the_sum_is_pinned(size):
    # 2**24 + 1 is not a float32, so each way to bracket these loses other ones.
    big = 2.0**24
    values = [big, 1, 1, 1, -big, 1, 3, 1]
    a, b, c, d, e, f, g, h = torch.tensor(values)
    tree = ((a + b) + (c + d)) + ((e + f) + (g + h))
    assert agreed_on(size, summed, values) == tree.item() == 7
    assert (a + b + c + d + e + f + g + h).item() != 7


def unused_and_frozen():
    with ss.init(device="cpu"):
        step, loader = build("vision")
        before = copy.deepcopy(step.model)
        course(step, loader)
        pairs = zip(step.model.named_parameters(), before.parameters(), strict=True)
        return sorted(name for (name, now), then in pairs if torch.equal(now, then))


def test_weight_decay_skips_what_no_micro_batch_used():
    assert agreed_on(3, unused_and_frozen) == ["frozen.bias", "frozen.weight", "never.bias", "never.weight"]


class Awkward(nn.Module):
    """Replaces one buffer, grows another, starts a third from None and keeps a cache."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 4))
        self.register_buffer("average", torch.zeros(8))
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("first", None)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("ones", torch.ones(1).expand(8))

    def forward(self, inputs):
        self.average = 0.9 * self.average + 0.1 * inputs.mean(0)
        self.history = torch.cat([self.history, inputs[0, :1]])
        self.first = inputs[0].clone() if self.first is None else self.first
        self.calls += 1
        return (
            self.layer((inputs - self.average + self.first + self.history.sum()) * self.ones)
            / self.calls.item()
        )


class Recomputed(nn.Module):
    """Uses one large layer inside two checkpoints and outside them."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.first, self.last = nn.Linear(8, 256), nn.Linear(256, 4)
        self.block = nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.1))

    def forward(self, inputs):
        hidden = self.first(inputs)
        for _ in range(2):
            hidden = checkpoint(self.block, hidden, use_reentrant=self.reentrant)
        return self.last(self.block(hidden))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.double_layer = nn.Linear(8, 8, dtype=torch.float64)
        self.half_layer = nn.Linear(8, 8, dtype=torch.bfloat16)
        self.spectrum = nn.Parameter(torch.randn(8, 4, dtype=torch.complex64))
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.empty = nn.Parameter(torch.zeros(0))

    def forward(self, inputs):
        hidden = self.half_layer(self.double_layer(inputs.double()).bfloat16()).float()
        return (hidden.cfloat() @ self.spectrum).abs() * self.gain + self.empty.sum()


def channels_last():
    convolutions = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 64, 2, padding=1), nn.Conv2d(64, 64, 3)
    return nn.Sequential(*convolutions, nn.Flatten()).to(memory_format=torch.channels_last)


MODELS = {
    "awkward buffers": Awkward,
    "checkpointing": lambda: Recomputed(False),
    "reentrant checkpointing": lambda: Recomputed(True),
    "mixed dtypes": Mixed,
    "channels_last": channels_last,
}


def train_model(name):
    with ss.init(device="cpu", allow=["buffer-writes"] * (name == "awkward buffers")):
        model = MODELS[name]()
        before = [(parameter.clone(), parameter.stride()) for parameter in model.parameters()]
        optimizer = optim.AdamW(model.parameters(), lr=0.01, fused=name == "channels_last")
        found = course(
            ss.Step(model, optimizer, classification_loss),
            ss.Loader(points(), batch_size=35, micro_batches=8),
        )
        for parameter, (start, stride) in zip(model.parameters(), before, strict=True):
            assert parameter.stride() == stride
            assert not parameter.numel() or not torch.equal(parameter, start)
        return found


@pytest.mark.parametrize("name", MODELS)
def test_ordinary_oddities(name):
    expected = agreed_on(1, train_model, name)
    assert agreed_on(3, train_model, name) == expected
    assert agreed_on(5, train_model, name, hosts="aabbb", env={"SAMESTEP_EXCHANGE": "backend"}) == expected


@pytest.mark.parametrize("name", ["checkpointing", "reentrant checkpointing", "channels_last"])
def test_one_micro_batch_is_plain_pytorch_to_the_bit(run, name):
    model = MODELS[name]().eval()
    twin = copy.deepcopy(model)
    ours, theirs = (optim.AdamW(m.parameters(), fused=True) for m in (model, twin))
    step = ss.Step(model, ours, classification_loss)
    for batch in ss.Loader(points(), batch_size=35, micro_batches=1):
        step(batch)
        classification_loss(twin, *batch)[0].backward()
        theirs.step()
        theirs.zero_grad()
    assert ss.digest(model) == ss.digest(twin)


def test_a_batch_with_no_tokens_changes_nothing(run):
    model = Language()
    before = ss.digest(model)
    data = sentences()
    data.tensors[1].fill_(-100)
    step = ss.Step(model, optim.AdamW(model.parameters()), token_loss, max_skips=1)
    result = step(next(iter(ss.Loader(data, batch_size=8, micro_batches=2))))
    assert (result.skipped, result.count, result.reason) == (True, 0, "the batch has nothing to count")
    assert math.isnan(result.loss)
    assert ss.digest(model) == before


def test_a_nan_mean_over_no_tokens_is_harmless(run):
    def loss_fn(model, micro_batch):
        tokens, labels = micro_batch
        count = (labels != -100).sum()
        return ss.Loss(F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()) * count, count)

    model = Language()
    step = ss.Step(model, optim.AdamW(model.parameters()), loss_fn)
    result = step(next(iter(ss.Loader(sentences(), batch_size=16, micro_batches=16))))
    assert not result.skipped
    assert math.isfinite(result.loss)


def start_from_rank_0():
    with ss.init(device="cpu") as run:
        torch.manual_seed(run.rank)
        model = Vision()
        model.stem[1].running_mean += run.rank
        # Each fills a message, and only the first can be sent where it lies.
        model.register_buffer("large", torch.rand(2**23 + 2**10))
        model.register_buffer("strided", torch.rand(2**12, 2**11 + 1).T)
        before = ss.digest(model)
        ss.Step(model, optim.SGD(model.parameters()), classification_loss)
        return before, ss.digest(model)


def test_every_process_starts_from_rank_0s_weights():
    (first, kept), (second, taken) = run_on(2, start_from_rank_0)
    assert first == kept == taken != second
