"""A Trainer's own `training_step` on each micro-batch, as on one rank of DDP without accumulation."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from samestep.hf.counts import Counts
from samestep.hf.items import Convention
from samestep.hf.rollouts import Rollouts
from samestep.hf.trl_metrics import TrlMetrics
from samestep.hf.world import as_ranks, become_rank, state_tables
from samestep.loading.batch import Batch, MicroBatch
from samestep.overrides import overriding
from samestep.step.losses.loss import Loss
from samestep.step.step import Step, run_passes

_ONE_BACKWARD = (
    "training_step called self.accelerator.backward {}. samestep.hf needs one call for each micro-batch, "
    "with the sum of its losses, and no loss.backward(). To leave a micro-batch out, multiply its loss by 0."
)


def run_training_steps(
    trainer: Any,
    step: Step,
    model: Any,
    batch: Batch,
    counts: Counts,
    convention: Convention,
    trl_metrics: TrlMetrics,
    rollouts: Rollouts,
) -> None:
    """The checks take these variables for what passes can reach."""
    turn = {"is_due": False}
    # The checks look inside no library's trainer.
    rewards, loss_function = getattr(trainer, "reward_funcs", None), trainer.compute_loss_func  # noqa: F841

    def backward(loss: Any, **_: Any) -> None:
        if not turn["is_due"]:
            raise RuntimeError(_ONE_BACKWARD.format("more than once"))
        turn["is_due"] = False
        ranks = dist.get_world_size()
        part = loss / convention.divisor(ranks)
        step.backward(Loss(part.float() if _is_widened(part, step) else part, 1 / ranks))

    def body(part: MicroBatch, is_real: bool) -> None:
        turn["is_due"], rank, ranks = True, dist.get_rank(), dist.get_world_size()
        items = None if counts.items is None else convention.items(counts.items, ranks, trainer.args.device)
        become_rank(rank, ranks)
        with rollouts.as_rank(rank, counts=is_real), trl_metrics.apart(part.number, counts=is_real):
            trainer.training_step(model, part.data, items)
        if turn["is_due"]:
            raise RuntimeError(_ONE_BACKWARD.format("not at all"))

    with ExitStack() as undo:
        undo.enter_context(as_ranks(trainer.args, counts.micro_batches))
        undo.enter_context(overriding(trainer.args, average_tokens_across_devices=False))
        undo.enter_context(overriding(trainer.accelerator, backward=backward))
        undo.enter_context(trl_metrics.collecting())
        run_passes(step, batch, body, [turn, vars(trainer), *state_tables(), *trl_metrics.tables()])


def _is_widened(loss: Any, step: Step) -> bool:
    """By the count alone."""
    return loss.dtype == torch.float64 and all(p.dtype != torch.float64 for p in step.model.parameters())
