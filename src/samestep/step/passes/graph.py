"""`mode="graph"`: the loss function under `torch.compile`."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

LossFunction = Callable[[Any, Any], Any]
MAX_GRAPHS = 256


def is_compiled(value: object) -> bool:
    """Whether it is a function or a module that `torch.compile` has taken."""
    if issubclass(type(value), torch.nn.Module):
        own = vars(value)
        return "_orig_mod" in own.get("_modules", ()) or own.get("_compiled_call_impl") is not None
    marks = vars(value) if type(value) is FunctionType else {}
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def compile_loss(loss_fn: LossFunction) -> LossFunction:
    """A process meets shapes in an order that follows the process count, so no kernel may depend on it.

    Each shape therefore gets its own graph: one generalised from earlier shapes, or a fall-back to eager
    after too many, would round differently. Inductor must not choose kernels by timing them either.
    """
    from torch._dynamo import config, exc

    compiled = torch.compile(loss_fn, dynamic=False, options={"deterministic": True})
    limits = {
        "recompile_limit": MAX_GRAPHS,
        "accumulated_recompile_limit": MAX_GRAPHS,
        "fail_on_recompile_limit_hit": True,
    }

    def run(model: Any, micro_batch: Any) -> Any:
        try:
            with config.patch(limits):
                return compiled(model, micro_batch)
        except exc.FailOnRecompileLimitHit as error:
            raise RuntimeError(
                f"mode='graph' compiles each shape on its own, and has reached its limit of {MAX_GRAPHS}. "
                "Pad micro-batches to a few lengths, or use mode='eager'."
            ) from error

    return run
