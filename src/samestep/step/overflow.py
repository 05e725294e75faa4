"""Explains a gradient that is not finite."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from samestep.loading.batch import MicroBatch
from samestep.observers import Observer
from samestep.runtime.comm.group import Group
from samestep.step.losses.result import Summed
from samestep.step.optim.optimizers import Optimizers


class _Search(Observer):
    sees_gradients = True

    def __init__(self) -> None:
        self.checks: list[tuple[int, str, Tensor]] = []

    def on_gradient(self, part: MicroBatch, name: str, gradient: Tensor) -> None:
        self.checks.append((part.number, name, torch.isfinite(gradient).all()))


def explain_overflow(
    summed: Summed, optimizers: Optimizers, group: Group, again: Callable[[Observer], object] | None
) -> str:
    """`again(observer)` repeats the step's passes, which is cheaper than checking every gradient always."""
    pieces = zip(optimizers.pieces, summed.norms, strict=True)
    names = list(
        dict.fromkeys(optimizers.names[piece.parameter] for piece, norm in pieces if not math.isfinite(norm))
    )
    for outcome in summed.outcomes:
        if outcome.loss.count and not math.isfinite(outcome.loss.value):
            loss = f"micro-batch {outcome.number} has a loss of {outcome.loss.value}"
            return f"{loss}, and the gradient of {_list(names)} is not finite"
    if again is not None:
        again(search := _Search())
        own = [(number, name) for number, name, finite in search.checks if not finite]
        if faults := {fault for found in group.gather("find the overflow", own) for fault in found}:
            first = min(number for number, _ in faults)
            names = [name for name in optimizers.names.values() if (first, name) in faults]
            return f"in micro-batch {first}, the gradient of {_list(names)} is not finite"
    return f"the summed gradient of {_list(names)} is not finite"


def _list(names: list[str]) -> str:
    """Backward spreads a fault towards the input, so the last parameter is nearest to where it began."""
    if len(names) < 2:
        return repr(names[0]) if names else "the model"
    return f"{names[-1]!r} (and {len(names) - 1} more before it)"
