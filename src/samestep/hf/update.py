"""One update: a Trainer's own `training_step` on each micro-batch, inside a `Step`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from transformers import TrainerCallback

from samestep.hf.trl_metrics import TrlMetrics
from samestep.hf.world import alone
from samestep.loading.batch import Batch, MicroBatch, local_batch_of
from samestep.overrides import overriding
from samestep.step.losses.loss import Loss
from samestep.step.losses.result import StepResult
from samestep.step.sharding.model import sharded_of
from samestep.step.step import Step, parts_of, run_passes

_AROUND_OPTIMIZER = ("on_pre_optimizer_step", "on_optimizer_step")
_ONE_BACKWARD = (
    "training_step called self.accelerator.backward {}. samestep.hf needs one call for each micro-batch, "
    "with the sum of its losses, and no loss.backward(). To leave a micro-batch out, multiply its loss by 0."
)


class _Count(NamedTuple):
    """Of one micro-batch."""

    # What the loss is a mean over, if the Trainer counts it.
    items: float | None
    flos: float
    tokens: int


class Updates:
    def __init__(self, trainer: Any, step: Step, model: Any, trl_metrics: TrlMetrics) -> None:
        self._trainer, self._step, self._model, self._trl_metrics = trainer, step, model, trl_metrics
        self._context = parts_of(step).context
        self._told: set[str] = set()
        self._is_hooked = False
        self._epoch: int | None = None

    @contextmanager
    def showing_gradients(self) -> Iterator[None]:
        """Callbacks around the optimizer's step become its hooks, where the summed gradients can be seen.

        That makes every process run the whole optimizer, so it is done only if a callback listens.
        """
        trainer, optimizer = self._trainer, self._step.optimizer
        listens = any(
            getattr(getattr(callback, event, None), "__func__", None) is not getattr(TrainerCallback, event)
            for callback in trainer.callback_handler.callbacks
            for event in _AROUND_OPTIMIZER
        )
        with ExitStack() as undo:
            can_show = sharded_of(trainer.model) is None
            self._is_hooked = can_show and any(self._context.group.gather("Trainer.train()", listens))
            if self._is_hooked:
                before, after = _AROUND_OPTIMIZER
                undo.enter_context(optimizer.register_step_pre_hook(lambda *_: self._tell(before)))  # type: ignore[union-attr]
                undo.enter_context(optimizer.register_step_post_hook(lambda *_: self._tell(after)))  # type: ignore[union-attr]
            yield

    def __call__(self, batch: Batch) -> StepResult:
        trainer, group = self._trainer, self._context.group
        # Here, since the first call after an evaluation may move the weights, which no pass may.
        self._model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        with alone(trainer.args, local_batch_of(batch).micro_batches):
            own = {part.number: self._count(part.data) for part in local_batch_of(batch).parts}
        counts = [count for each in group.gather("counting a batch", own) for count in each.values()]
        items = None
        if all(count.items is not None for count in counts):
            total = math.fsum(count.items or 0 for count in counts)
            items = torch.full((), total, dtype=torch.float32, device=self._context.device)
        trainer.current_gradient_accumulation_steps = len(counts)
        with alone(trainer.args, local_batch_of(batch).micro_batches):
            _passes(trainer, self._step, self._model, batch, items, self._trl_metrics)
        self._check_clipping(batch)
        for _ in range(len(batch) - 1):
            fire(trainer, "on_substep_end")
        self._told = set()
        if not self._is_hooked:
            self._tell(_AROUND_OPTIMIZER[0])
        result = self._step.update()
        for event in _AROUND_OPTIMIZER:
            self._tell(event)
        self._trl_metrics.merge(group)
        trainer.current_flos += math.fsum(count.flos for count in counts)
        trainer.state.num_input_tokens_seen += sum(count.tokens for count in counts)
        return result

    def _check_clipping(self, batch: Batch) -> None:
        """In the first step of each epoch, since a callback may freeze or thaw between them."""
        trainer, is_first = self._trainer, batch.epoch != self._epoch
        self._epoch = batch.epoch
        if not is_first or self._step.clip_norm is None:
            return
        trained = {parameter for group in trainer.optimizer.param_groups for parameter in group["params"]}
        idle = [
            name for name, p in trainer.model.named_parameters() if p.grad is not None and p not in trained
        ]
        if names := [name for own in self._context.group.gather("Trainer.train()", idle) for name in own]:
            self._context.promise.refuse(
                "clipping",
                f"{names[0]} gets a gradient, but is not in the optimizer. The stock Trainer counts such "
                "gradients in the norm that it clips, and samestep does not. Freeze it, or let it train.",
            )

    def _count(self, inputs: Any) -> _Count:
        """From the data on the host, so that nothing waits for the device."""
        trainer = self._trainer
        _, items = trainer.get_batch_samples(iter([inputs]), 1, torch.device("cpu"))
        with overriding(trainer.state, num_input_tokens_seen=0):
            trainer._track_num_input_tokens(inputs)
            tokens = trainer.state.num_input_tokens_seen
        return _Count(None if items is None else float(items), trainer.floating_point_ops(inputs), tokens)

    def _tell(self, event: str) -> None:
        if event not in self._told:
            self._told.add(event)
            fire(self._trainer, event)


def _passes(trainer: Any, step: Step, model: Any, batch: Batch, items: Any, trl_metrics: TrlMetrics) -> None:
    # A Trainer's losses add up to the batch's, so each counts as a fraction of one.
    share = 1 / trainer.current_gradient_accumulation_steps
    turn = {"is_due": False}

    def backward(loss: Any, **_: Any) -> None:
        if not turn["is_due"]:
            raise RuntimeError(_ONE_BACKWARD.format("more than once"))
        turn["is_due"] = False
        step.backward(Loss(loss, share))

    def body(part: MicroBatch, counts: bool) -> None:
        turn["is_due"] = True
        with trl_metrics.apart(part.number if counts else None):
            trainer.training_step(model, part.data, items)
        if turn["is_due"]:
            raise RuntimeError(_ONE_BACKWARD.format("not at all"))

    with overriding(trainer.accelerator, backward=backward):
        run_passes(step, batch, body, [turn, vars(trainer), *trl_metrics.tables()])


def fire(trainer: Any, event: str) -> None:
    trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
