"""`Step`: one update from one batch. `__call__` and `update` show the order of things."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import nn, optim

from samestep import migrations, observers
from samestep.loading.batch import Batch, MicroBatch
from samestep.step import mistakes, validation
from samestep.step.assembly import assemble
from samestep.step.attempt import Attempt
from samestep.step.decision import decide
from samestep.step.drivers.loss_fn import compiled, run_loss_fn
from samestep.step.lifecycle import Lifecycle
from samestep.step.losses.batch_loss import BatchLoss
from samestep.step.losses.result import StepResult
from samestep.step.meet.turns import SetAside
from samestep.step.parts import StepParts
from samestep.step.passes.graph import LossFunction
from samestep.step.passes.passes import Passes

_FIXED = ("model", "optimizer", "loss_fn", "scheduler", "scaler")


class Step:
    """Trains a model on a `Loader`'s batches, to the same bits on any number of processes.

    Every process builds it and calls it. The model moves to the run's device, takes rank 0's weights and
    stays unwrapped. `model`, `optimizer`, `loss_fn`, `scheduler`, `scaler` and `clip_norm` are attributes
    too. Only `clip_norm` can be assigned.

    Args:
        model: Holds every parameter that the optimizers have.
        optimizer: One that needs no closure, or a list of them.
        loss_fn: `loss_fn(model, micro_batch)` returns the mean over the samples or a `Loss`, alone or as
            `(loss, metrics)` with a dict of the same. It may be a `BatchLoss`. Leave it out to write your
            own loop over `micro_batches`.
        scheduler: One or a list, advanced after each applied update.
        clip_norm: The largest global gradient norm to apply.
        precision: "fp32", or "bf16" or "fp16" for autocast.
        scaler: Scales the loss. With "fp16" the default is `Scaler()`.
        max_skips: The run stops at this many skipped steps in a row, by default 50. Without a scaler it also
            stops once it has skipped this many, by default 3, and a hundredth of its updates more.
        shard_optimizer: Whether only a parameter's owner updates it. The default is to, for the optimizers
            of `torch.optim`. True vouches that no parameter's update depends on another or on chance.
        reduction: "exact", or "ddp" for the real DistributedDataParallel, which gives up equal bits.
        recheck_every: At every so many steps, each process computes one of another's micro-batches again. If
            the bits differ, all raise `MismatchError`.
        ddp_options: Arguments for DistributedDataParallel, such as `find_unused_parameters`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer | Sequence[optim.Optimizer],
        loss_fn: LossFunction | BatchLoss | None = None,
        *,
        scheduler: Any = None,
        clip_norm: float | None = None,
        precision: str = "fp32",
        scaler: Any = None,
        max_skips: int | None = None,
        shard_optimizer: bool | None = None,
        reduction: str = "exact",
        recheck_every: int | None = None,
        **ddp_options: Any,
    ) -> None:
        self._parts = parts = assemble(
            model,
            optimizer,
            loss_fn,
            scheduler=scheduler,
            clip_norm=clip_norm,
            precision=precision,
            scaler=scaler,
            max_skips=max_skips,
            shard_optimizer=shard_optimizer,
            reduction=reduction,
            recheck_every=recheck_every,
            ddp_options=ddp_options,
        )
        self.model, self.optimizer, self.scheduler, self.clip_norm = model, optimizer, scheduler, clip_norm
        self.loss_fn, self.scaler = parts.loss_fn, parts.scaler
        self._loss_fn = compiled(loss_fn) if parts.context.settings.mode == "graph" else loss_fn
        self._lifecycle = Lifecycle(self, parts)
        parts.observers[:0] = observers.checks_of_passes(self)

    def __call__(self, batch: Batch) -> StepResult:
        """Run `loss_fn` on the micro-batches, sum their gradients and, if the sum is finite, update."""
        if self._loss_fn is None:
            raise TypeError(mistakes.NO_LOSS_FN)
        attempt = self._begin(batch, None, can_meet=not isinstance(self._loss_fn, BatchLoss))
        with self._lifecycle:
            run_loss_fn(self._loss_fn, attempt)  # Forward and backward, into this process's partial sums.
        return self.update()

    def update(self) -> StepResult:
        """End the step: sum the gradients of all processes and, if the sum is finite, apply it."""
        parts, lifecycle = self._parts, self._lifecycle
        if (attempt := lifecycle.attempt) is None:
            raise RuntimeError(mistakes.NO_STEP)
        with lifecycle:
            summed = lifecycle.finish(attempt)  # The exchange. From here on, all hold the same numbers.
            decision = decide(parts, attempt, summed, self._loss_fn, self.clip_norm)
        lifecycle.commit()
        if decision.reason is None:
            attempt.apply(decision.factor, parts.optimizers)  # Owners update, and share the new weights.
        if decision.reason is None or decision.overflowed:
            parts.state.advance(overflowed=decision.overflowed)  # The scaler and the schedulers.
        result = summed.result(attempt.passes.batch.step, decision.norm, decision.reason)
        has_skipped = parts.skips.tell(attempt.passes, result, is_fault=decision.is_fault)
        lifecycle.end(attempt.passes.batch, result)
        if has_skipped:
            parts.skips.check(parts.state.skips_in_a_row, parts.state.updates)
        return result

    def micro_batches(self, batch: Batch) -> Iterator[Any]:
        """This process's micro-batches, on the device, for a loop of your own. It gives the bits of a call.

        The loop's body runs under that micro-batch's random streams, buffers and autocast. It calls
        `backward` once, and `update` follows the loop. A few steps have more turns, which check the code.

        Example:
            ```py
            for x, y in step.micro_batches(batch):
                step.backward(criterion(model(x), y))
            result = step.update()
            ```
        """
        if self._parts.context.settings.mode == "graph":
            warnings.warn("mode='graph' compiles loss_fn, so a loop of your own runs eagerly.", stacklevel=2)
        return self._lifecycle.open_loop(self._begin(batch, sys._getframe(1), can_meet=False)).turns()

    def for_each(self, batch: Batch, body: Callable[[Any], object]) -> None:
        """A loop over `micro_batches`, with its body as a function. Its passes can call collectives.

        Example:
            ```py
            def body(micro_batch):
                step.backward(criterion(model(micro_batch)))

            step.for_each(batch, body)
            result = step.update()
            ```
        """
        _for_each(self, batch, body)

    def backward(self, loss: Any) -> None:
        """Take what `loss_fn` would return, once in each turn of the loop over `micro_batches`."""
        self._lifecycle.backward(loss)

    @property
    def updates(self) -> int:
        """The updates applied so far. Skipped steps do not count."""
        return self._parts.state.updates

    def state_dict(self) -> dict[str, Any]:
        """The whole state, gathered from its owners, so every process must call it.

        `Checkpoints` saves the same without gathering it.
        """
        return self._parts.state.gathered(self._parts.context.group)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, taken on any number of processes."""
        self._parts.state.load(migrations.step_state(state), state["optimizer_state"])

    if not TYPE_CHECKING:  # Or a checker would accept any name.

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "clip_norm":
                validation.check_clip_norm(value)
            elif name in _FIXED and vars(self).get(name, value) is not value:
                raise AttributeError(f"A Step's {name} is fixed. Build another Step with the new one.")
            super().__setattr__(name, value)

    def _begin(self, batch: Batch, frame: FrameType | None, *, can_meet: bool) -> Attempt:
        if (unfinished := self._lifecycle.attempt) is not None:
            self._lifecycle.drop(unfinished, batch)
            self.update()
        return self._lifecycle.begin(batch, frame, can_meet=can_meet)


def parts_of(step: Step) -> StepParts:
    return step._parts


def run_passes(
    step: Step,
    batch: Batch,
    body: Callable[[MicroBatch, bool], object],
    tables: Sequence[dict[str, Any]] = (),
    asides: Sequence[SetAside] = (),
) -> None:
    """As `for_each`. `body` is also told whether the pass counts, which a rerun does not.

    The caller's variables are what passes can reach. In the `tables`, each pass has its own entries.
    """
    attempt = step._begin(batch, sys._getframe(1), can_meet=True)
    attempt.meetings.tables, attempt.meetings.asides = tables, asides
    step._lifecycle.open_loop(attempt).run(lambda part: body(part, attempt.counts))


def begin_passes(step: Step, batch: Batch, frame: FrameType, refusal: str) -> tuple[Iterator[Any], Passes]:
    """As `micro_batches`, for a loop that `frame` runs over an iterator of ours.

    `refusal` is the message for a collective in a pass.
    """
    attempt = step._begin(batch, frame, can_meet=False)
    attempt.meetings.refusal = refusal
    return step._lifecycle.open_loop(attempt).turns(), attempt.passes


def abandon_passes(step: Step) -> None:
    """Before any backward, after which no other process waits for this one."""
    step._lifecycle.give_up()


def _for_each(step: Step, batch: Batch, body: Callable[[Any], object]) -> None:
    run_passes(step, batch, lambda part, _: body(part.data))
