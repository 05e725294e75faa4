"""A step hides nothing from a hook, a subclass or a profiler."""

from functools import wraps
from unittest.mock import patch

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import samestep as ss
from support.processes import agreed_on
from support.workloads import build, classification_loss, course

REGISTRARS = {
    "own, before": torch.optim.Optimizer.register_step_pre_hook,
    "own, after": torch.optim.Optimizer.register_step_post_hook,
    "global, before": lambda _, hook: register_optimizer_step_pre_hook(hook),
    "global, after": lambda _, hook: register_optimizer_step_post_hook(hook),
}


def hook_calls_in_a_step():
    counts = {}
    with ss.init(device="cpu"):
        step, loader = build("large", micro_batches=2, shard_optimizer=True)
        course(step, loader, 1)
        for kind, register in REGISTRARS.items():
            calls = []
            with register(step.optimizer, lambda *_, calls=calls: calls.append(1)):
                digest, _ = course(step, loader, loader.step + 1)
            counts[kind] = len(calls)
    return counts, digest


def test_an_optimizer_hook_runs_once_a_step_on_any_processes():
    alone = agreed_on(1, hook_calls_in_a_step)
    assert alone[0] == dict.fromkeys(REGISTRARS, 1)
    assert agreed_on(2, hook_calls_in_a_step, hosts="ab") == alone


@pytest.mark.parametrize("place", ["optimizer", "its class", "Tensor", "autograd"])
def test_a_replaced_function_is_called(run, place):
    step, loader = build("mlp", micro_batches=1)
    course(step, loader, 2)
    owner, name = {
        "optimizer": (step.optimizer, "step"),
        "its class": (torch.optim.AdamW, "step"),
        "Tensor": (torch.Tensor, "backward"),
        "autograd": (torch.autograd, "backward"),
    }[place]
    if place == "its class":
        del step.optimizer.step  # The scheduler's holds the old function.
    original, calls = getattr(owner, name), []

    @wraps(original)
    def replacement(*args, **kwargs):
        calls.append(1)
        return original(*args, **kwargs)

    with patch.object(owner, name, replacement):
        course(step, loader, 4)
    assert len(calls) == 2


def test_a_tensor_subclass_sees_backward(run):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    built, loader = build("mlp", micro_batches=1)
    step = ss.Step(built.model, built.optimizer, lambda *a: classification_loss(*a)[0].as_subclass(Watched))
    course(step, loader, 2)
    assert seen.count(torch.Tensor.backward) == 2


def test_a_profile_keeps_the_optimizers_label(run):
    step, loader = build("mlp")
    course(step, loader, 1)
    with torch.profiler.profile() as profile:
        course(step, loader, 3)
    assert [event.name for event in profile.events()].count("Optimizer.step#AdamW.step") == 2
