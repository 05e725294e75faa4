"""Evaluation, the user's own draws and a second Step leave a step's course alone."""

import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import samestep as ss
from samestep.runtime.run import context_of
from support.processes import agreed_on
from support.workloads import WORKLOADS, build, course, points


def count_samples():
    seen = []

    def measure(model, rows):
        seen.extend(rows.tolist())
        even = rows[rows % 2 == 0].double()
        return {"mean": rows.double().mean(), "even": ss.Loss(even.sum(), len(even)), "noise": torch.rand(())}

    with ss.init(device="cpu") as run:
        loader = ss.Loader(torch.arange(1797), batch_size=128, micro_batches=8, drop_last=True)
        metrics = ss.evaluate(nn.Identity(), loader, measure)
        return metrics, sorted(row for own in context_of(run).group.gather("seen", seen) for row in own)


def test_evaluation_counts_each_of_1797_samples_once():
    metrics, seen = agreed_on(4, count_samples)
    assert seen == list(range(1797))
    assert (metrics["mean"], metrics["even"]) == pytest.approx((898, 898), rel=1e-12)
    assert agreed_on(1, count_samples)[0] == metrics


def draw():
    return torch.rand(()).item(), np.random.rand(), np.random.randn(), random.random(), random.gauss()


def train_with_distractions(distracted):
    with ss.init(seed=5, device="cpu") as run:
        step, loader = build("vision")
        step.model.head.eval()
        for batch in loader.repeat(steps=5):
            step(batch)
            if distracted:
                [draw() for _ in range(run.rank + 1)]
                ss.evaluate(step.model, loader, lambda m, b: WORKLOADS["vision"][2](m, b)[1])
        return ss.digest(step.model), step.model.training, step.model.head.training


def test_evaluating_and_drawing_between_steps_changes_no_bit():
    assert agreed_on(3, train_with_distractions, True) == agreed_on(1, train_with_distractions, False)


def test_the_users_streams_go_on_as_if_no_step_had_run(run):
    step, loader = build("vision")
    ss.seed_everything(1)
    expected = [draw() for _ in range(4)]
    ss.seed_everything(1)
    assert [step(batch) and draw() for batch in loader.repeat(steps=4)] == expected


def train_a_gan():
    noises = []

    def fake(real):
        noises.append(torch.randn(len(real), 4))
        return generator(noises[-1])

    def discriminator_loss(model, micro_batch):
        real = micro_batch[0]
        return (F.softplus(-model(real)) + F.softplus(model(fake(real).detach()))).mean()

    def generator_loss(model, micro_batch):
        return F.softplus(-discriminator(fake(micro_batch[0]))).mean()

    with ss.init(device="cpu"):
        generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8))
        discriminator = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16)), nn.BatchNorm1d(16), nn.Linear(16, 1)
        )
        start = ss.digest(generator), ss.digest(discriminator)
        critic = ss.Step(discriminator, optim.Adam(discriminator.parameters()), discriminator_loss)
        artist = ss.Step(generator, optim.Adam(generator.parameters()), generator_loss)
        for batch in ss.Loader(points(64), batch_size=16, micro_batches=4).repeat(steps=5):
            critic(batch), critic(batch), artist(batch)
        assert len({noise[0, 0].item() for noise in noises}) == len(noises), "two passes shared a stream"
        assert ss.digest(generator) not in start
        assert ss.digest(discriminator) not in start
        return ss.digest(generator), ss.digest(discriminator)


def test_two_steps_on_one_batch():
    assert agreed_on(3, train_a_gan) == agreed_on(1, train_a_gan)


def train_after_another_run(earlier):
    for _ in range(earlier + 1):
        with ss.init(seed=5, device="cpu"):
            found = course(*build("vision"), 2)
    return found


def test_a_notebook_cell_that_runs_again_gives_the_same_bits():
    assert agreed_on(2, train_after_another_run, 1) == agreed_on(1, train_after_another_run, 0)


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_numpys_whole_state_comes_back(run, kind):
    step, loader = build("vision")
    original = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(3))
    try:
        for batch in loader.repeat(steps=4):
            np.random.randn(311)  # An odd number leaves a spare value every other time.
            before = np.random.get_state(legacy=False)
            step(batch)
            np.testing.assert_equal(np.random.get_state(legacy=False), before)
    finally:
        np.random.set_bit_generator(original)
