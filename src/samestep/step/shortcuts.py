"""Passes by torch's Python wrappers where they have nothing to do. No bit depends on it.

They cost a small model a tenth of its step. Whatever could notice their absence gets the ordinary call.
"""

import importlib
from typing import Any

import torch
from torch import Tensor, optim

# Raise it after reading a newer torch's wrappers, which may have gained work.
_WRAPPERS_ARE_KNOWN = torch.__version__ < "2.14.0.dev0"
# torch.optim deletes its name for this module.
_optimizer_module = importlib.import_module("torch.optim.optimizer")
_STEP_WRAPPER = optim.Optimizer.profile_hook_step(print).__code__


def backward(value: Tensor, gradient: Tensor) -> None:
    """`value.backward(gradient)`, for a gradient that is known to have the value's shape and type."""
    if (
        _WRAPPERS_ARE_KNOWN
        and not torch.overrides.has_torch_function_unary(value)
        and _backward_is_original()
    ):
        torch.autograd._engine_run_backward(
            (value,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    else:
        value.backward(gradient)


def step(optimizer: optim.Optimizer) -> None:
    """`optimizer.step()`, whose wrapper runs hooks and labels profiles."""
    wrapper: Any = type(optimizer).step
    if (
        _WRAPPERS_ARE_KNOWN
        and getattr(wrapper, "__code__", None) is _STEP_WRAPPER
        and _uses_step_of_class(optimizer)
        and not has_step_hooks(optimizer)
        and not torch.autograd._profiler_enabled()
    ):
        wrapper.__wrapped__(optimizer)
    else:
        optimizer.step()


def has_step_hooks(optimizer: optim.Optimizer) -> bool:
    """Its own, or those registered for every optimizer."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizer_module._global_optimizer_pre_hooks
        or _optimizer_module._global_optimizer_post_hooks
    )


def _backward_is_original() -> bool:
    """Tracers replace these functions, often under the same names."""
    method_home = getattr(Tensor.backward, "__globals__", None)
    function_home = getattr(torch.autograd.backward, "__globals__", None)
    return method_home is vars(torch._tensor) and function_home is vars(torch.autograd)


def _uses_step_of_class(optimizer: optim.Optimizer) -> bool:
    """A scheduler replaces `step` too, but only to learn that it has been called once."""
    own = vars(optimizer)
    return "step" not in own or (
        own.get("_opt_called", False)
        and hasattr(own["step"], "_wrapped_by_lr_sched")
        and own["step"].__wrapped__ is type(optimizer).step
    )
