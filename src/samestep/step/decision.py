"""Whether a summed gradient is applied, and by what factor. All decide alike, from summed values."""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.loading.batch import MicroBatch
from samestep.observers import Observer
from samestep.step.attempt import Attempt
from samestep.step.drivers.loss_fn import run_loss_fn
from samestep.step.losses.loss import mean_factor
from samestep.step.losses.result import Summed
from samestep.step.parts import StepParts
from samestep.step.passes.passes import Passes

BROKE_OFF = "a pass broke off, as for an error that the script caught (more micro_batches need less memory)"


class Decision(NamedTuple):
    # Of the mean gradient, after unscaling and before clipping.
    norm: float
    # Turns the sum into the clipped mean.
    factor: float = 0.0
    # Why the step is skipped.
    reason: str | None = None
    overflowed: bool = False
    # No fault is a batch with nothing to count, or a scaler that seeks its scale.
    is_fault: bool = False


def decide(
    parts: StepParts, attempt: Attempt, summed: Summed, loss_fn: Any, clip_norm: float | None
) -> Decision:
    passes = attempt.passes
    factor = mean_factor(summed.losses.values(), summed.count, passes.batch.size) / passes.scale
    norm = summed.norm * factor
    if passes.dropped:
        return Decision(math.nan, reason=BROKE_OFF, is_fault=True)
    if not summed.count:
        return Decision(norm, reason="the batch has nothing to count")
    if not math.isfinite(norm):
        reason = _explain_overflow(parts, attempt, summed, loss_fn)
        return Decision(norm, reason=reason, overflowed=True, is_fault=parts.scaler is None)
    # The same rule as `torch.nn.utils.clip_grad_norm_`.
    return Decision(norm, factor if clip_norm is None else factor * min(1.0, clip_norm / (norm + 1e-6)))


def _explain_overflow(parts: StepParts, attempt: Attempt, summed: Summed, loss_fn: Any) -> str:
    optimizers = parts.optimizers
    pieces = zip(optimizers.pieces, summed.norms, strict=True)
    names = list(
        dict.fromkeys(optimizers.names[piece.parameter] for piece, norm in pieces if not math.isfinite(norm))
    )
    for number, loss in summed.losses.items():
        if loss.count and not math.isfinite(loss.value):
            cause = f"micro-batch {number} has a loss of {loss.value}"
            return f"{cause}, and the gradient of {_list(names)} is not finite"
    if parts.ddp is None and attempt.frame is None:
        own = _search(parts, attempt, loss_fn)
        if faults := {
            fault for found in parts.context.group.gather("find the overflow", own) for fault in found
        }:
            first = min(number for number, _ in faults)
            names = [name for name in optimizers.names.values() if (first, name) in faults]
            return f"in micro-batch {first}, the gradient of {_list(names)} is not finite"
    return f"the summed gradient of {_list(names)} is not finite"


def _search(parts: StepParts, attempt: Attempt, loss_fn: Any) -> list[tuple[int, str]]:
    """Runs the passes again, which is cheaper than checking every gradient always."""
    first, search = attempt.passes, _Search()
    parts.setup.weighting.begin(attempt.call, asks=False)
    passes = Passes(parts.setup, first.batch, first.use, first.scale)
    repeated = Attempt(attempt.call, passes, attempt.reduction, attempt.trained, [search])
    with ExitStack() as unseen:
        for observer in parts.observers:
            unseen.enter_context(observer.around_repeat(repeated))
        run_loss_fn(loss_fn, repeated)
    repeated.reduction.finish()
    repeated.meetings.close()
    return [(number, name) for number, name, finite in search.checks if not finite]


class _Search(Observer):
    sees_gradients = True

    def __init__(self) -> None:
        self.checks: list[tuple[int, str, Tensor]] = []

    def on_gradient(self, part: MicroBatch, name: str, gradient: Tensor) -> None:
        self.checks.append((part.number, name, torch.isfinite(gradient).all()))


def _list(names: list[str]) -> str:
    """Backward spreads a fault towards the input, so the last parameter is nearest to where it began."""
    if len(names) < 2:
        return repr(names[0]) if names else "the model"
    return f"{names[-1]!r} (and {len(names) - 1} more before it)"
