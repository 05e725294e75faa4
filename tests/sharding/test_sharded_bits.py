"""A sharded run has the unsharded run's bits, on any number of processes."""

from functools import partial

import pytest
import torch
from torch import optim

import samestep as ss
from support.marks import slow
from support.processes import agreed_on
from support.sharded import Decoder, adamw, build, trained
from support.strict import strictly
from support.workloads import token_loss


def muon(model):
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return [optim.Muon(matrices, lr=1e-2), optim.SGD(rest, lr=1e-2, momentum=0.9)]


def partly_frozen():
    model = Decoder()
    model.embedding.requires_grad_(False)
    model.blocks[0].requires_grad_(False)
    model.blocks[2].up.requires_grad_(False)
    return model


def two_forwards(model, micro_batch):
    with torch.no_grad():
        reference = model(micro_batch[0])
    first, second = model(micro_batch[0]), model(micro_batch[0].flip(1))
    return (first - reference).square().mean() + second.logsumexp(-1).mean()


def sometimes_nothing(model, micro_batch):
    """Some micro-batches run no backward, and some not even forward."""
    chance = torch.rand(())
    loss = token_loss(model, micro_batch) if chance < 0.8 else None
    return loss if chance < 0.6 else ss.Loss(0, 0)


def sometimes_huge(model, micro_batch):
    total, count = token_loss(model, micro_batch)
    return ss.Loss(total * (1e6 if torch.rand(()) < 0.1 else 1e-2), count)


CASES = {
    "plain": {},
    "fused, in chunks": {
        "model": partial(Decoder, vocabulary=200_003),
        "optimizer": partial(adamw, fused=True),
        "steps": 2,
        "micro_batches": 4,
    },
    "muon": {"optimizer": muon},
    "adagrad": {"optimizer": lambda model: optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)},
    "bf16": {"precision": "bf16"},
    "fp16, with an overflow": {"precision": "fp16", "loss_fn": sometimes_huge},
    "bf16 weights": {"model": lambda: Decoder().bfloat16()},
    "frozen": {"model": partly_frozen},
    "checkpoints": {"model": partial(Decoder, reentrant=False)},
    "reentrant checkpoints": {"model": partial(Decoder, reentrant=True)},
    "two forwards": {"loss_fn": two_forwards},
    "passes that count nothing": {"loss_fn": sometimes_nothing},
}


def own_loop(sharded):
    step, loader = build(sharded, loss_fn=None)
    for batch in loader.repeat(steps=3):
        for micro_batch in step.micro_batches(batch):
            step.backward(token_loss(step.model, micro_batch))
        step.update()
    measure = lambda model, micro_batch: {"loss": token_loss(model, micro_batch)}  # noqa: E731
    return ss.digest(step.model), ss.evaluate(step.model, loader, measure)


def courses(sharded, names=CASES):
    with ss.init(seed=5, device="cpu", strict=True):
        return {name: trained(sharded, **CASES[name]) for name in names} | {"own loop": own_loop(sharded)}


@pytest.fixture(scope="module")
def unsharded():
    found = agreed_on(1, courses, False)
    skipped = ["skipped=True" in result for result in found["fp16, with an overflow"][1]]
    assert any(skipped) and not all(skipped)
    return found


@pytest.mark.parametrize("processes", [2, slow(1), slow(3), slow(4)])
def test_sharded_runs_have_the_unsharded_bits(unsharded, processes):
    for name, found in agreed_on(processes, courses, True).items():
        assert found == unsharded[name], name


@pytest.mark.parametrize(
    ("hosts", "names"),
    [("aba", ["plain"]), slow("abab", ["plain", "bf16 weights", "passes that count nothing"])],
)
def test_hosts_sum_their_own_first_under_the_rules_of_nccl(unsharded, hosts, names):
    for name, found in agreed_on(len(hosts), strictly, courses, True, names, hosts=hosts).items():
        assert found == unsharded[name], name
