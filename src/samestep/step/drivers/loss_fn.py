"""Drives a step with the `loss_fn` that `Step` was given."""

from samestep.step.attempt import Attempt
from samestep.step.drivers.two_passes import TwoPasses
from samestep.step.losses.batch_loss import BatchLoss
from samestep.step.passes.graph import LossFunction, compile_loss


def run_loss_fn(loss_fn: LossFunction | BatchLoss, attempt: Attempt) -> None:
    if isinstance(loss_fn, BatchLoss):
        TwoPasses(loss_fn, attempt).run()
        return
    model = attempt.reduction.model
    attempt.run(lambda part: attempt.backward(loss_fn(model, part.data)))


def compiled(loss_fn: LossFunction | BatchLoss | None) -> LossFunction | BatchLoss | None:
    if isinstance(loss_fn, BatchLoss):
        return BatchLoss(compile_loss(loss_fn.encode), compile_loss(loss_fn.loss))
    return None if loss_fn is None else compile_loss(loss_fn)
