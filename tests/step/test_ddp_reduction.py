"""`reduction="ddp"`. test_arithmetic.py compares it with a plain loop."""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import samestep as ss
from samestep.step.step import parts_of
from support.processes import agreed_on, outcomes_on
from support.workloads import build, course, mlp, points


def with_an_unused_branch():
    with ss.init(device="cpu"):
        step, loader = build("vision", reduction="ddp", find_unused_parameters=True)
        wrapped, never = parts_of(step).ddp.model, step.model.never.weight.clone()
        found = course(step, loader)
        assert parts_of(step).ddp.model is wrapped
        assert isinstance(wrapped, DistributedDataParallel)
        assert wrapped.module is step.model
        assert torch.equal(step.model.never.weight, never)
        return found


def test_options_pass_through_and_the_promise_is_withdrawn():
    first, second = outcomes_on(2, with_an_unused_branch)
    assert first.status == 0, first.output
    assert first.value == second.value
    assert "does not promise the same bits" in first.output


def spanning_loss(model, micro_batch):
    """Each output's distance from the mean over all processes."""
    outputs = model(micro_batch[0])
    centre = collectives.all_reduce(outputs.mean(0)) / dist.get_world_size()
    return (outputs - centre).square().mean()


def train_across_processes(micro_batches):
    with ss.init(device="cpu"):
        model = mlp()
        step = ss.Step(model, optim.SGD(model.parameters(), lr=0.1), spanning_loss, reduction="ddp")
        course(step, ss.Loader(points(64), batch_size=32, micro_batches=micro_batches), 4)
        return model[0].weight.tolist()


def test_a_loss_that_spans_processes():
    alone, together = (torch.tensor(agreed_on(size, train_across_processes, size)) for size in (1, 2))
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-6)


def train_until(steps, folder):
    with ss.init(device="cpu"):
        step, loader = build("language", reduction="ddp")
        with ss.Checkpoints(folder, step, loader, every=100):
            return course(step, loader, steps)[0]


def test_a_resume_on_as_many_processes_keeps_the_bits(tmp_path):
    agreed_on(2, train_until, 3, tmp_path / "cut")
    assert agreed_on(2, train_until, 6, tmp_path / "cut") == agreed_on(2, train_until, 6, tmp_path / "whole")


def test_sync_batch_norm_is_accepted(run):
    """PyTorch synchronises it on accelerators only, so tests/gpu has the rest."""
    model = nn.Sequential(nn.SyncBatchNorm(8))
    step = ss.Step(model, optim.SGD(model.parameters()), lambda m, b: m(b[0]).mean(), reduction="ddp")
    course(step, ss.Loader(points(), batch_size=8, micro_batches=1), 2)
    assert model[0].num_batches_tracked == 2
