"""BatchNorm's running statistics are those of the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import samestep as ss
from support.processes import agreed_on


class NeverUpdating(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(3))

    def forward(self, x):
        self.running_mean.lerp_(x.mean((0, 2)), 0.1)
        return x


class Layers(nn.Module):
    """Each layer sees the data itself, so its statistics in a plain loop do not depend on the cut."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.rows, self.sequences, self.shared = (nn.BatchNorm1d(3, affine=False) for _ in range(3))
        self.cumulative = nn.BatchNorm1d(3, momentum=None, affine=False)
        self.still = nn.BatchNorm1d(3, momentum=0.0, affine=False)
        self.recomputed, self.unused = nn.BatchNorm1d(3, momentum=1.0, affine=False), nn.BatchNorm1d(3)
        self.frozen, self.own_way = nn.BatchNorm1d(3, affine=False).eval(), NeverUpdating(3, affine=False)
        self.instances, self.averaging = nn.InstanceNorm1d(3, track_running_stats=True), Averaging()

    def forward(self, x):
        layers = (self.sequences, self.cumulative, self.still, self.frozen, self.own_way)
        total = sum(layer(x) for layer in (*layers, self.instances, self.averaging))
        total = total + self.shared(x) + self.shared(3 * x + 5) + self.rows(x[..., 0])[..., None]
        recomputed = checkpoint(self.recomputed, x * (self.weight / self.weight), use_reentrant=False)
        return (self.weight * (total + recomputed)).square().mean()


def samples():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(45, 3, 4, generator=generator) + 3 * torch.randn(45, 1, 1, generator=generator)


def train(kind, steps=3, folder=None):
    with ss.init(device="cpu"):
        model, outside = Layers(), nn.BatchNorm1d(3, affine=False)
        if kind == "sharded":
            ss.shard(model, blocks=nn.InstanceNorm1d)

        def loss_fn(model, x):
            return model(x) + outside(x).mean()

        whole = ss.BatchLoss(lambda m, x: loss_fn(m, x).expand(len(x)), lambda _, losses: losses.mean())
        step = ss.Step(model, optim.SGD(model.parameters(), 0.01), whole if kind == "BatchLoss" else loss_fn)
        loader = ss.Loader(samples(), batch_size=19, micro_batches=5, shuffle=False)
        checkpoints = folder and ss.Checkpoints(folder / kind, step, loader)
        for batch in loader.repeat(steps=steps):
            step(batch)
        if checkpoints:
            checkpoints.close()
        return {name: value.tolist() for name, value in nn.ModuleList([model, outside]).named_buffers()}


KINDS = ["plain", "BatchLoss", "sharded"]


def train_all(*arguments):
    dist.init_process_group("gloo")
    return [train(kind, *arguments) for kind in KINDS]


def test_they_are_a_plain_loops_on_any_number_of_processes_and_after_a_resume(tmp_path):
    twins = nn.ModuleList([Layers(), nn.BatchNorm1d(3, affine=False)])
    for x in samples().split(19):
        for twin in twins:
            twin(x)
    alone = agreed_on(1, train_all)
    for found in alone:
        for name, expected in twins.named_buffers():
            assert found[name] == pytest.approx(expected.tolist(), rel=1e-5, abs=1e-6), name
    agreed_on(2, train_all, 1, tmp_path)
    assert agreed_on(5, train_all, 3, tmp_path, hosts="abbab") == alone


def test_a_mixture_of_zeros_and_tens(run):
    model = nn.BatchNorm1d(1, momentum=1.0)
    step = ss.Step(model, optim.SGD(model.parameters()), lambda model, x: model(x).mean())
    mixture = ss.Mixture([torch.zeros(48, 1), torch.full((16, 1), 10.0)], [3, 1])
    step(next(iter(ss.Loader(mixture, batch_size=16, micro_batches=8))))
    assert (model.running_mean.item(), model.running_var.item()) == (2.5, 20)
    assert not model._forward_pre_hooks


def test_a_running_maximum_is_not_averaged(run):
    def loss_fn(model, x):
        model.running_max.copy_(torch.maximum(model.running_max, x.max()))
        return model(x).mean()

    (model := nn.Linear(1, 1)).register_buffer("running_max", torch.zeros(()))
    step = ss.Step(model, optim.SGD(model.parameters()), loss_fn)
    step(next(iter(ss.Loader(torch.tensor([[9.0], [1]]), batch_size=2, micro_batches=2, shuffle=False))))
    assert model.running_max == 9


def with_eleven_samples(batch_size=8):
    with ss.init(device="cpu"):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        step = ss.Step(model, optim.SGD(model.parameters(), 0.1), lambda model, x: model(x).tanh().mean())
        for batch in ss.Loader(samples()[:11, :, 0], batch_size=batch_size, micro_batches=4, shuffle=False):
            twin, result = copy.deepcopy(model), step(batch)
        pair = copy.deepcopy(twin)(samples()[8:10, :, 0]).tanh().mean()
        single = twin.eval()(samples()[10:11, :, 0]).tanh().mean()
        assert result.loss == pytest.approx((2 * pair + single).item() / 3)
        assert (step.updates, model[1].training) == (2, True)
        return ss.digest(model)


def test_a_last_micro_batch_of_one_is_normalised_by_the_running_statistics():
    assert agreed_on(2, with_eleven_samples) == with_eleven_samples()


def test_micro_batches_that_always_have_one_sample_keep_batch_norms_error():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        with_eleven_samples(batch_size=4)
