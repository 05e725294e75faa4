"""Owner-only updates with the user's own optimizers."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn, optim

import samestep as ss
from samestep.step import pieces
from support.optimizers import use_small_chunks
from support.processes import agreed_on, run_on
from support.warned import refusal_of
from support.workloads import build, classification_loss, course, mlp, points, sentences, token_loss


class Normalised(optim.Optimizer):
    """Looks across parameters and draws noise, so it must not be sharded."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        largest = max(parameter.grad.abs().max() for parameter in parameters)
        for parameter in parameters:
            parameter -= 0.01 * parameter.grad.div_(largest) + 1e-4 * torch.randn_like(parameter)


def muon_with_adamw(parameters):
    parameters = list(parameters)
    return [
        optim.Muon(p for p in parameters if p.dim() == 2),
        optim.AdamW(p for p in parameters if p.dim() < 2),
    ]


def groups(parameters):
    first, *rest = parameters
    return optim.AdamW([{"params": [first], "lr": 0.1}, {"params": rest, "weight_decay": 0}], fused=True)


TORCH_OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW"]},
    **{name: getattr(optim, name) for name in ["Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]},
    "SGD": lambda parameters: optim.SGD(parameters, momentum=0.9, nesterov=True),
    "foreach": lambda parameters: optim.Adam(parameters, amsgrad=True, foreach=True),
    "Muon with AdamW": muon_with_adamw,
    "groups": groups,
}
OPTIMIZERS = {**TORCH_OPTIMIZERS, "unknown": Normalised}


def train_with_each(restart_at=None):
    use_small_chunks()
    courses = {}
    for name, make in OPTIMIZERS.items():
        with ss.init(device="cpu"):
            model, loader = mlp(), ss.Loader(points(), batch_size=35, micro_batches=4)
            step = ss.Step(model, make(model.parameters()), classification_loss)
            if restart_at:
                course(step, loader, restart_at)
                state, model = step.state_dict(), mlp()
                step = ss.Step(model, make(model.parameters()), classification_loss)
                step.load_state_dict(state)
            courses[name] = course(step, loader, 5)[0]
    return courses


def test_every_optimizer_keeps_the_bits_through_its_state_dict():
    expected = agreed_on(1, train_with_each)
    assert len(set(expected.values())) == len(OPTIMIZERS)
    assert agreed_on(3, train_with_each, restart_at=2) == expected


def beside_the_bare_optimizers():
    use_small_chunks()
    for name, make in TORCH_OPTIMIZERS.items():
        with ss.init(device="cpu"):
            model = mlp()
            twin = copy.deepcopy(model)
            step, theirs = (
                ss.Step(model, make(model.parameters()), classification_loss),
                make(twin.parameters()),
            )
            for batch in ss.Loader(points(), batch_size=35, micro_batches=1):
                step(batch)
                twin.zero_grad()
                classification_loss(twin, *batch)[0].backward()
                for optimizer in theirs if isinstance(theirs, list) else [theirs]:
                    optimizer.step()
            torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-7, msg=name)
            if not isinstance(theirs, list):
                torch.testing.assert_close(step.optimizer.state_dict()["state"], theirs.state_dict()["state"])


def test_chunks_change_no_optimizers_arithmetic_or_state_dict():
    run_on(1, beside_the_bare_optimizers)


def train_sparse(make):
    with ss.init(seed=2, device="cpu"):
        model = nn.Embedding(300, 300, sparse=True)
        twin, data = copy.deepcopy(model), sentences(20)
        step, theirs = ss.Step(model, make(model.parameters()), token_loss), make(twin.parameters())
        plan = ss.Plan(20, batch_size=8, micro_batches=4, seed=2)
        for batch in ss.Loader(data, batch_size=8, micro_batches=4).repeat(steps=5):
            result = step(batch)
            theirs.zero_grad()
            for rows in plan.indices(batch.step):
                loss = token_loss(twin, data[rows])
                if loss.count:
                    (loss.total / result.count).backward()
            theirs.step()
        torch.testing.assert_close(model.weight, twin.weight)
        return ss.digest(model)


@pytest.mark.parametrize("make", [optim.SparseAdam, optim.Adagrad])
def test_sparse_gradients(make):
    assert agreed_on(3, train_sparse, make) == agreed_on(1, train_sparse, make)


def state_of_a_large_embedding(threads=1):
    with ss.init(device="cpu", threads=threads):
        model = nn.Sequential(nn.Embedding(50_001, 127), nn.Linear(127, 300))
        optimizer = optim.AdamW(model.parameters(), fused=True)
        step = ss.Step(model, optimizer, token_loss, clip_norm=0.1)
        found = course(step, ss.Loader(sentences(), batch_size=12, micro_batches=3), 2)
        return found, sum(state["exp_avg"].numel() for state in optimizer.state.values())


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_parameter_is_shared_out_with_the_same_bits(threads):
    expected, whole = agreed_on(1, state_of_a_large_embedding, threads)
    courses, shares = zip(*run_on(3, state_of_a_large_embedding, threads), strict=True)
    assert courses == (expected,) * 3
    assert sum(shares) == whole
    assert max(shares) < 1.25 * whole / 3


def test_distilgpt2_is_balanced_on_8_processes():
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained("distilbert/distilgpt2")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    parts = [piece for parameter in model.parameters() for piece in pieces.cut(parameter, divisible=True)]
    pieces.assign_owners(parts, [], 8)
    shares = [sum(piece.size for piece in parts if piece.owner == rank) for rank in range(8)]
    assert sum(shares) == 81_912_576
    assert max(shares) <= 1.25 * sum(shares) / 8


def change_what_trains(restart):
    with ss.init(device="cpu"):
        model, loader = mlp(), ss.Loader(points(), batch_size=35, micro_batches=4)
        optimizer = optim.AdamW(model[2].parameters())
        step = ss.Step(model, optimizer, classification_loss)
        start = model[0].weight.clone()
        course(step, loader, 2)
        assert torch.equal(model[0].weight, start)
        optimizer.add_param_group({"params": list(model[0].parameters())})
        model[2].requires_grad_(False)
        frozen = model[2].weight.clone()
        course(step, loader, 4)
        assert torch.equal(model[2].weight, frozen)
        assert not torch.equal(model[0].weight, start)
        if restart:
            state = step.state_dict()
            optimizer = optim.AdamW([{"params": model[2].parameters()}, {"params": model[0].parameters()}])
            step = ss.Step(model, optimizer, classification_loss)
            step.load_state_dict(state)
        model[2].requires_grad_(True)
        with torch.no_grad():
            model[0].weight.mul_(0.5)
        return course(step, loader, 6)


def test_freezing_thawing_and_editing_weights_between_steps():
    assert agreed_on(3, change_what_trains, True) == agreed_on(1, change_what_trains, False)


def continue_from_plain_pytorch(load_first):
    with ss.init(device="cpu"):
        model = mlp()
        earlier = optim.AdamW(model.parameters())
        classification_loss(model, points()[:])[0].backward()
        earlier.step()
        optimizer = optim.AdamW(model.parameters())
        if load_first:
            optimizer.load_state_dict(earlier.state_dict())
        step = ss.Step(model, optimizer, classification_loss)
        if not load_first:
            step.state_dict()
            optimizer.load_state_dict(earlier.state_dict())
        found = course(step, ss.Loader(points(), batch_size=35, micro_batches=4), 2)
        return found, {
            float(piece["state"]["step"]) for piece in step.state_dict()["optimizer_state"].values()
        }


def test_state_from_an_ordinary_checkpoint_is_divided():
    expected = agreed_on(1, continue_from_plain_pytorch, True)
    assert expected[1] == {3}
    assert agreed_on(2, continue_from_plain_pytorch, False) == expected


def save(optimizer, file):
    torch.save({"optimizer": optimizer.state_dict()}, file)


def save_the_optimizer(folder):
    """What rank 0 alone gets of it."""
    with ss.init(device="cpu") as run:
        step, loader = build("mlp")
        optimizer = step.optimizer
        assert not optimizer.state_dict()["state"]
        course(step, loader, 1)
        if run.is_main:
            (file := folder / f"{run.world_size}.pt").write_text("earlier")
            assert (
                bool(refusal_of(save, optimizer, file))
                == (file.read_bytes() == b"earlier")
                == bool(run.world_size - 1)
            )
            assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.01 * 0.9
            uses = (lambda state: len(state["state"]), copy.deepcopy, partial(torch.save, f=io.BytesIO()))
            return [refusal_of(use, optimizer.state_dict()) for use in uses]
        return None


def test_one_processs_share_of_the_state_does_not_pass_for_the_whole(tmp_path):
    assert save_the_optimizer(tmp_path) == [None] * 3
    for refusal in run_on(2, save_the_optimizer, tmp_path)[0]:
        assert refusal.startswith("[optimizer] optimizer.state_dict() holds only this process's share")


def change_memory_format_midway():
    with ss.init(device="cpu"):
        step, loader = build("vision", shard_optimizer=False)
        course(step, loader, 2)
        step.model.to(memory_format=torch.channels_last)
        return course(step, loader, 4)


def test_a_memory_format_that_changes_between_steps():
    assert agreed_on(2, change_memory_format_midway) == agreed_on(1, change_memory_format_midway)
