"""Planted faults, down to one low bit, are found, placed and kept out of the weights."""

import os
import re
import socket

import pytest
import torch
import torch.distributed as dist
from torch import optim

import samestep as ss
from support.marks import slow
from support.processes import agreed_on, run_on
from support.workloads import build, classification_loss, course, mlp, points, train


def test_rechecking_changes_no_bit():
    alone = agreed_on(1, train, "vision", "language")
    assert agreed_on(1, train, "vision", "language", recheck_every=2) == alone
    assert agreed_on(3, train, "vision", "language", recheck_every=1, hosts="aab") == alone


def count_passes():
    passes = []

    def takes_its_data_apart(model, micro_batch):
        passes.append(1)
        labels = micro_batch.pop()
        return classification_loss(model, (micro_batch[0].mul_(2), labels))

    with ss.init(device="cpu"):
        model = mlp()
        step = ss.Step(model, optim.SGD(model.parameters()), takes_its_data_apart, recheck_every=3)
        course(step, ss.Loader(points(96), batch_size=16, micro_batches=4), 6)
    return len(passes)


def test_it_costs_one_pass_a_process():
    assert agreed_on(2, count_passes) == 6 * 2 + 2


def flip(gradient):
    flipped = gradient.clone()
    flipped.view(torch.int32).view(-1)[3] ^= 1
    return flipped


def with_a_fault(fault, own_loop=False, folder=None):
    """It starts at step 3. `once` strikes the pass after the process's own, which is the recheck."""
    with ss.init(device="cpu") as run:
        step, loader = build("mlp", micro_batches=4, recheck_every=3)
        guilty, strikes = run.rank == run.world_size // 2, []
        faults = {
            "always": lambda g: flip(g) if guilty else g,
            "once": lambda g: flip(g) if guilty and strikes and strikes.pop() else g,
            "erratic": lambda g: g + int.from_bytes(os.urandom(3)) / 2**24 * guilty,
            "code": lambda g: g + int.from_bytes(os.urandom(3)) / 2**24,
        }
        with (
            pytest.raises(ss.MismatchError) as caught,
            ss.Checkpoints(folder, step, loader, every=1) as saves,
        ):
            for batch in loader.repeat(steps=6):
                before = ss.digest(step.model)
                if batch.step == 3 and fault == "weights":
                    step.model[2].bias.data[0] += guilty
                    before = ss.digest(step.model)
                elif batch.step == 3:
                    strikes += [True] + [False] * len(batch)
                    step.model[2].weight.register_hook(faults[fault])
                if own_loop:
                    for micro_batch in step.micro_batches(batch):
                        step.backward(classification_loss(step.model, micro_batch))
                    step.update()
                else:
                    step(batch)
                saves.maybe_save()
        assert (ss.digest(step.model), step.updates) == (before, 3)
        assert max(path.name for path in folder.glob("step-*")) == "step-000000003"
        return str(caught.value)


FAULTS = [("always", False), ("once", True), ("erratic", False), ("weights", True), ("code", False)]


def all_faults(folder):
    dist.init_process_group("gloo")
    alone = dist.get_world_size() == 1
    return {
        fault: with_a_fault(fault, own_loop, folder / fault)
        for fault, own_loop in FAULTS
        if not (alone and fault in ("always", "weights"))
    }


@pytest.mark.parametrize("size", [1, 2, 3, slow(4)])
def test_every_process_names_the_fault(size, tmp_path):
    first, *others = run_on(size, all_faults, tmp_path)
    assert all(other == first for other in others)
    for fault, message in first.items():
        named = {int(rank) for rank in re.findall(r"rank (\d+)", message)}
        assert "At step 3" in message
        assert f"host {socket.gethostname()}, device cpu" in message
        assert ("the loss and the gradient of '0.weight'" if fault == "weights" else "'2.weight'.") in message
        if fault == "code" or (fault, size) == ("erratic", 1):
            assert "not deterministic" in message
            assert named == ({0} if size == 1 else set())
        elif size == 2 and fault in ("always", "weights"):
            assert "Three processes can tell" in message
            assert named == {0, 1}
        else:
            assert "the fault is in" in message
            assert named == {size // 2}


def test_refusals(run):
    with pytest.raises(ValueError, match="recheck_every must be at least 1"):
        build("mlp", recheck_every=0)
    with pytest.raises(ValueError, match="recheck_every needs the exact reduction"):
        build("mlp", recheck_every=1, reduction="ddp")
    step, _ = build("mlp", recheck_every=1)
    loader = ss.Loader(points(), batch_size=4, micro_batches=2, collate_fn=lambda samples: lambda: samples)
    with pytest.raises(TypeError, match="must send a micro-batch"):
        course(step, loader, 1)
