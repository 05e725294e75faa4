"""Micro-batches meet inside a sharded model's blocks, in forward and backward."""

import warnings
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import samestep as ss
from support.marks import slow
from support.meetings import CASES, Balanced, Checkpointed, Through, data, loader_of, net, regression, trained
from support.processes import STRICT, agreed_on


def norms():
    return net(nn.SyncBatchNorm(8), nn.Dropout(), nn.Linear(8, 8), nn.SyncBatchNorm(8))


def twice(model, batch):
    return regression(model, (model(batch[0]), batch[1]))


class Fails(nn.Module):
    where = None

    def forward(self, hidden):
        hidden.register_hook(lambda _: self.fail("backward"))
        self.fail("forward")
        return hidden

    def fail(self, where):
        if Fails.where == where and dist.get_rank() == 2:
            raise ValueError("only here")


# Each has the blocks and the loss.
MODELS = {
    "norms": lambda: ([norms(), norms(), norms()], regression),
    "far apart": lambda: ([net(), norms(), net(), net(), net(), net(Balanced()), net()], regression),
    "in the loss": lambda: ([net(), net(), net()], CASES["negatives"]()[1]),
    "in both": lambda: ([norms(), net(), net(Balanced())], CASES["negatives"]()[1]),
    "between blocks": lambda: ([net(), Balanced(), net(), net()], regression),
    "only in backward": lambda: ([net(), net(Through()), net(), net(Through())], regression),
    "called twice": lambda: ([net(Balanced()), net(), net(Balanced())], twice),
    "checkpointed": lambda: ([net(), *(Checkpointed(net(Balanced()), r) for r in (False, True))], regression),
    "frozen": lambda: ([norms(), net(Balanced()).requires_grad_(False), norms()], regression),
}
SHORT = 34, 29


def make(name, shard):
    blocks, loss_fn = MODELS[name]()
    model = nn.Sequential(*blocks)
    return ss.shard(model) if shard else model, loss_fn


def with_a_teacher(shard):
    (model, _), (teacher, _) = make("norms", shard), make("called twice", shard)

    def loss_fn(model, batch):
        with torch.no_grad():
            targets = teacher(batch[1])
        return regression(model, (batch[0], targets))

    return model, loss_fn


def logged_after_backward(shard):
    model, loss_fn = make("norms", shard)
    step, totals = ss.Step(model, torch.optim.SGD(model.parameters(), 0.1)), set()

    def body(micro_batch):
        step.backward(loss := loss_fn(model, micro_batch))
        dist.all_reduce(total := loss.detach())
        totals.add(total.item())

    for batch in loader_of(data()):
        step.for_each(batch, body)
        step.update()
    return ss.digest(model), sorted(totals)


def everything(shard):
    warnings.simplefilter("ignore", FutureWarning)
    with ss.init(device="cpu"):
        found = {name: trained(partial(make, name, shard)) for name in MODELS}
        for name in "norms", "in the loss", "in both":
            found |= {
                (name, length): trained(partial(make, name, shard), data(length), 6) for length in SHORT
            }
        found["bf16"] = trained(partial(make, "norms", shard), precision="bf16")
        torch.manual_seed(0)
        found["after backward"] = logged_after_backward(shard)
        found["teacher"] = trained(partial(with_a_teacher, shard))
        return found


@cache
def alone(shard):
    return agreed_on(1, everything, shard)


def test_the_weights_are_the_unsharded_models():
    for name, (_, weights) in alone(False).items():
        assert alone(True)[name][1] == pytest.approx(weights, abs=1e-6), name


@pytest.mark.parametrize(("hosts", "env"), [slow("aa", {}), slow("aba", STRICT), slow("aabb", {})])
def test_the_bits_follow_no_number_of_processes(hosts, env):
    found = agreed_on(len(hosts), everything, True, hosts=hosts, env=env)
    assert [name for name in found if found[name] != alone(True)[name]] == []


def fail_and_go_on(fails):
    with ss.init(device="cpu"):
        torch.manual_seed(0)
        model = ss.shard(nn.Sequential(norms(), net(nn.SyncBatchNorm(8), Fails()), norms()))
        step = ss.Step(model, torch.optim.SGD(model.parameters(), 0.1), regression)
        for batch in ss.Loader(data(), batch_size=12, micro_batches=4):
            Fails.where = fails and {1: "forward", 2: "backward"}.get(batch.step)
            if Fails.where:
                with pytest.raises((ValueError, ss.JobError), match="only here"):
                    step(batch)
                Fails.where = None
            step(batch)
        return ss.digest(model)


def test_an_error_inside_a_block_ends_all_passes_and_spoils_nothing():
    assert agreed_on(2, fail_and_go_on, True) == agreed_on(1, fail_and_go_on, False)
