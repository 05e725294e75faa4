"""One update: a Trainer's own `training_step` on each micro-batch, inside a `Step`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import TrainerCallback
from transformers.optimization import AdafactorSchedule

from samestep.hf.counts import Counter
from samestep.hf.items import Conventions
from samestep.hf.passes import run_training_steps
from samestep.hf.rollouts import Rollouts
from samestep.hf.trl_metrics import TrlMetrics
from samestep.loading.batch import Batch
from samestep.overrides import overriding
from samestep.step.dtensors import is_sharded
from samestep.step.losses.result import StepResult
from samestep.step.sharding.model import sharded_of
from samestep.step.step import Step, parts_of

_AROUND_OPTIMIZER = ("on_pre_optimizer_step", "on_optimizer_step")


class Updates:
    def __init__(
        self, trainer: Any, step: Step, model: Any, trl_metrics: TrlMetrics, rollouts: Rollouts
    ) -> None:
        self._trainer, self._step, self._model, self._trl_metrics = trainer, step, model, trl_metrics
        self._context = parts_of(step).context
        self._count, self._rollouts = Counter(trainer, self._context), rollouts
        self._conventions = Conventions(trainer, model, self._context, trl_metrics)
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

    def __call__(self, batch: Batch, steps_into_epoch: int) -> tuple[StepResult, int]:
        """Also returns how many of the micro-batches had samples."""
        trainer, group = self._trainer, self._context.group
        # Here, since the first call after an evaluation may move the weights, which no pass may.
        self._model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        counts = self._count(batch)
        convention = self._conventions.of(batch, counts)
        limit = trainer.args.max_grad_norm  # Which a callback may change.
        self._step.clip_norm = limit if limit and limit > 0 else None
        with self._rollouts.step(steps_into_epoch):
            run_training_steps(
                trainer, self._step, self._model, batch, counts, convention, self._trl_metrics, self._rollouts
            )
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
        trainer.current_flos += counts.flos
        trainer.state.num_input_tokens_seen += counts.tokens
        return result, counts.micro_batches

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

    def _tell(self, event: str) -> None:
        if event not in self._told:
            self._told.add(event)
            fire(self._trainer, event)


def advance(scheduler: Any) -> None:
    """AdafactorSchedule reads the rate of each group that has a gradient, and ours are gone by now."""
    with ExitStack() as undo:
        for group in scheduler.optimizer.param_groups if isinstance(scheduler, AdafactorSchedule) else ():
            if not is_sharded(first := group["params"][0]) and scheduler.optimizer.state.get(first):
                undo.enter_context(overriding(first, grad=first.new_zeros(()).expand_as(first)))
        scheduler.step()


def fire(trainer: Any, event: str) -> None:
    trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
