"""Passes under `torch.compile`: the script's own, and that of `mode="graph"`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import torch

from samestep.runtime.promise import Promise

LossFunction = Callable[[Any, Any], Any]
MAX_GRAPHS = 256
_WRAPS, _DISABLED = "_torchdynamo_orig_callable", "_torchdynamo_disable"


def is_compiled(value: Any) -> bool:
    """Whether it is a function or a module that `torch.compile` has taken."""
    if "torch._dynamo" not in sys.modules:
        return False
    wrapper = _wrapper_class()
    if issubclass(type(value), torch.nn.Module):
        return issubclass(type(value), wrapper) or value._compiled_call_impl is not None
    markers = vars(value) if type(value) is FunctionType else {}
    return _WRAPS in markers and not markers.get(_DISABLED)


@cache
def _wrapper_class() -> type:
    """Of compiled modules. torch has no public way to ask, so this also tries the markers on functions."""
    from torch._dynamo import OptimizedModule

    if not vars(torch.compiler.disable(lambda: None)).keys() >= {_WRAPS, _DISABLED}:
        raise RuntimeError(
            "This PyTorch marks compiled functions in another way. Use one that samestep supports."
        )
    return OptimizedModule


def compile_loss(loss_fn: LossFunction) -> LossFunction:
    """Inductor must not choose kernels by timing them."""
    return torch.compile(loss_fn, dynamic=False, options={"deterministic": True})


@contextmanager
def compiling_each_shape(promise: Promise) -> Iterator[None]:
    """A process meets shapes in an order that follows the process count, so no kernel may depend on it.

    Each shape therefore gets its own graph: one generalised from earlier shapes, or a fall-back to eager
    after too many, would round differently.
    """
    from torch._dynamo import config, exc

    if promise.allows("compile"):
        yield
        return
    limits: dict[str, Any] = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), MAX_GRAPHS)
    try:
        with config.patch(**limits, fail_on_recompile_limit_hit=True, automatic_dynamic_shapes=False):
            yield
    except exc.FailOnRecompileLimitHit:
        promise.refuse(
            "compile",
            "So that the bits do not follow the number of processes, each shape is compiled on its own, and "
            f"that has reached its limit of {MAX_GRAPHS}. Pad micro-batches to a few lengths.",
        )
