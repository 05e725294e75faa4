"""Trainer, `verify` and `replay` over samplers, lengths, packed rows and split streams."""

import pytest
import torch

import samestep as ss
from support import workloads
from support.processes import ROOT, samestep
from support.samplers import TokenBudget


def points_of(part, parts):
    return list(workloads.points(12 + 9 * part))


def loaders():
    points, sizes = workloads.points(40), {"batch_size": 12, "micro_batches": 3}
    return [
        ss.Loader(points, micro_batches=3, batch_sampler=TokenBudget(range(40), 200)),
        ss.Loader(points, lengths=range(40), **sizes),
        ss.Loader(ss.SplitStream(points_of), **sizes),
    ]


def fit(folder, number, **until):
    with ss.init(seed=1, device="cpu", strict=True):
        model = workloads.mlp()
        step = ss.Step(model, torch.optim.SGD(model.parameters(), lr=0.1), workloads.classification_loss)
        hooks = [ss.hooks.CheckpointHook(folder)]
        trainer = ss.Trainer(step, loaders()[number], val_loader=loaders()[number], hooks=hooks)
        trainer.fit(**until)
        return ss.digest(model), trainer.metrics, trainer.iter


@pytest.mark.parametrize("number", range(3))
def test_a_trainer_resumes_and_evaluates(tmp_path, number):
    fit(tmp_path / "cut", number, steps=6)
    assert fit(tmp_path / "cut", number, epochs=3) == fit(tmp_path / "whole", number, epochs=3)


SCRIPT = f"""
import sys
sys.path[:0] = [{str(ROOT / "tests")!r}, {str(ROOT / "tests/loading")!r}]
from test_orders_in_the_loops import *

with ss.init(seed=1, device="cpu", strict=True):
    model, loader = workloads.mlp(), loaders()[int(sys.argv[1])]
    step = ss.Step(model, torch.optim.SGD(model.parameters(), lr=0.1), workloads.classification_loss)
    with ss.Checkpoints("run", step, loader, every=3, keep=None) as checkpoints:
        for batch in loader.repeat(steps=10):
            step(batch)
            checkpoints.maybe_save()
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 2])
def test_verify_and_replay(tmp_path, number):
    (tmp_path / "train.py").write_text(SCRIPT)
    for command in (["verify", "-n", "1,2", "--steps=10"], ["launch", "-n", "2"], ["replay", "--step=7"]):
        result = samestep(*command, "train.py", number, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
