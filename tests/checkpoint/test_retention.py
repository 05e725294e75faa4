"""Pruning keeps a checkpoint from before a divergence, and costs no more as checkpoints pile up."""

import math
import os
import random
from contextlib import suppress

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.checkpoint.format.divergence import DivergenceDetector
from samestep.checkpoint.store.folder import Folder, Slot
from samestep.checkpoint.store.retention import Retention
from support.processes import run_on
from support.workloads import classification_loss, mlp, points


def steps_in(folder):
    return [slot.step for slot in Folder(folder).published()]


def train(folder, until, factor, *, keep=3):
    """Just before step 35, the weights are multiplied by `factor`."""
    with ss.init(seed=7, device="cpu", allow=["skipped-steps"]), suppress(FloatingPointError):
        model = mlp()
        step = ss.Step(model, torch.optim.Adam(model.parameters(), lr=0.01), classification_loss)
        loader = ss.Loader(points(), batch_size=16, micro_batches=2)
        with ss.Checkpoints(folder, step, loader, every=10, keep=keep) as checkpoints:
            for batch in loader.repeat(steps=until):
                if batch.step == 35:
                    model[2].weight.data.mul_(factor)
                step(batch)
                checkpoints.maybe_save()
    return steps_in(folder)


@pytest.mark.parametrize(
    ("factor", "kept"), [(math.nan, [30, 60, 70, 80]), (-1000, [30, 80, 90, 100]), (1, [80, 90, 100])]
)
def test_a_checkpoint_from_before_a_divergence_stays(tmp_path, caplog, factor, kept):
    assert train(tmp_path, 100, factor) == kept
    assert caplog.text.count("step-000000030, since the run seems to have diverged") == (factor != 1)


def test_it_stays_through_resumes_on_other_process_counts_and_serves(tmp_path):
    run_on(2, train, tmp_path, 40, -1000, keep=1)
    for until in 50, 70:
        assert train(tmp_path, until, -1000, keep=1) == [30, until]
    (tmp_path / "step-000000070").rename(tmp_path / "away")
    assert train(tmp_path, 60, 1, keep=1) == [60]


def test_a_loop_with_no_step_keeps_its_last_checkpoint_without_nan(tmp_path, run):
    for first in 0, 5:
        model = nn.Linear(2, 2)
        model.register_buffer("mask", torch.tensor([-math.inf, math.inf], dtype=torch.bfloat16))
        with ss.Checkpoints(tmp_path, model, every=1, keep=2) as checkpoints:
            for number in range(first, first + 5):
                model.bias.data[1] *= math.nan if number == 3 else 1
                checkpoints.maybe_save()
    assert steps_in(tmp_path) == [3, 9, 10]


def kept_after(losses, every=10):
    detector, retention, kept, newest = (
        DivergenceDetector({}, None),
        Retention(Folder("run"), 3, [], None),
        set(),
        None,
    )
    for step, loss in enumerate(losses, start=1):
        detector.add("Step", loss, newest)
        if step % every == 0:
            detector.snapshot()
            outdated = retention.add(Slot(newest := step), detector.at_save(step, holds_nan=False)[1])
            kept = (kept | {step}) - {slot.step for slot in outdated}
            assert len(kept) <= 5
    return sorted(kept)[:-3]


def falling(steps, noise=0.1, floor=0.3, seed=0):
    chance = random.Random(seed)
    return [(floor + 2 * 0.9**step) * chance.lognormvariate(0, noise) for step in range(steps)]


@pytest.mark.parametrize(
    ("losses", "extra"),
    [
        (falling(35) + [2.3] * 100, [30]),  # A dead network, back at its first loss.
        (falling(35) + [0.35 * 1.2**step for step in range(100)], [30]),
        (falling(35) + [1e3, math.nan, 0.3] * 50, [30]),
        (falling(35) + [math.nan] * 60 + falling(99)[35:], []),  # It recovers.
        ([math.nan] * 4 + falling(95) + [math.nan] + falling(50)[40:], []),  # A loss scale finds its level.
        (falling(35) + [3.0] * 1500 + [50.0] * 100, [30, 1530]),  # New data, and later a divergence.
        ([1.001**step for step in range(20_000)], None),
        ([-loss for loss in reversed(falling(200))], []),
        *(
            (falling(2000, noise, floor, seed), [])
            for noise in (0.1, 0.5)
            for floor in (0, 1)
            for seed in (1, 2)
        ),
    ],
)
def test_what_counts_as_trouble(losses, extra):
    found = kept_after(losses)
    assert found == extra if extra is not None else len(found) in (1, 2)


@pytest.mark.parametrize("keep", [None, 30])
def test_later_saves_list_no_more_than_earlier_ones(tmp_path, run, monkeypatch, keep):
    listed, listdir = [], os.listdir
    with ss.Checkpoints(tmp_path, nn.Linear(1, 1), every=1, keep=keep) as checkpoints:
        monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
        for _ in range(40):
            checkpoints.maybe_save()
    assert len(listed) <= 40
    assert len(steps_in(tmp_path)) == (keep or 40)
