"""A Trainer's own `training_step` on each micro-batch, as on one rank of DDP without accumulation."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
import transformers

from samestep.hf.counts import Counts
from samestep.hf.items import Processes, mean_count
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
    trl_metrics: TrlMetrics,
    rollouts: Rollouts,
) -> None:
    """The checks take these variables for what passes can reach."""
    turn = {"is_due": False}
    has_own_loss = _has_own_loss(trainer)

    def backward(loss: Any, **_: Any) -> None:
        if not turn["is_due"]:
            raise RuntimeError(_ONE_BACKWARD.format("more than once"))
        turn["is_due"] = False
        ranks = dist.get_world_size()
        part = loss / ranks
        step.backward(Loss(part.float() if _is_widened(part, step) else part, 1 / ranks))

    def body(part: MicroBatch, is_real: bool) -> None:
        turn["is_due"], rank, ranks = True, dist.get_rank(), dist.get_world_size()
        items = None if counts.items is None else mean_count(counts.items, ranks, trainer.args.device)
        become_rank(rank, Processes.beside(items, ranks) if has_own_loss and items is not None else ranks)
        with rollouts.as_rank(rank, counts=is_real), trl_metrics.apart(part.number if is_real else None):
            trainer.training_step(model, part.data, items)
        if turn["is_due"]:
            raise RuntimeError(_ONE_BACKWARD.format("not at all"))

    trainer.current_gradient_accumulation_steps = 1
    with ExitStack() as undo:
        undo.enter_context(as_ranks(trainer.args, counts.micro_batches))
        undo.enter_context(overriding(trainer.args, average_tokens_across_devices=False))
        undo.enter_context(overriding(trainer.accelerator, backward=backward))
        undo.enter_context(trl_metrics.collecting())
        run_passes(step, batch, body, [turn, vars(trainer), *state_tables(), *trl_metrics.tables()])


def _has_own_loss(trainer: Any) -> bool:
    """Those of transformers and TRL scale by the processes only under `average_tokens_across_devices`."""
    methods = (getattr(trainer, name) for name in ("training_step", "compute_loss"))
    homes = {getattr(method, "__module__", "").partition(".")[0] for method in methods}
    return callable(trainer.compute_loss_func) or not homes <= {transformers.__name__, "trl"}


def _is_widened(loss: Any, step: Step) -> bool:
    """By the count alone."""
    return loss.dtype == torch.float64 and all(p.dtype != torch.float64 for p in step.model.parameters())
