"""`Step`: one update from one batch."""

import math
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import nn, optim

from samestep import migrations, observers
from samestep.arguments import flag, one_of, whole_number
from samestep.loading.batch import Batch, portion_of
from samestep.runtime.devices.hints import explain
from samestep.runtime.heap import Heap
from samestep.runtime.run import require_context
from samestep.step import checks, mistakes
from samestep.step.attempt import Attempt
from samestep.step.digest import digest_tensors
from samestep.step.dtensors import broadcast_unsharded
from samestep.step.losses.batch_loss import BatchLoss
from samestep.step.losses.loss import mean_factor
from samestep.step.losses.result import StepResult, Summed
from samestep.step.optim.optimizers import Optimizers
from samestep.step.overflow import explain_overflow
from samestep.step.own_loop import OwnLoop, make_way
from samestep.step.parts import StepParts
from samestep.step.passes.graph import LossFunction, compile_loss
from samestep.step.passes.passes import Passes, setting_for
from samestep.step.passes.remembered import Remembered, Together
from samestep.step.preparation import SAME_SCRIPT, Preparation
from samestep.step.seed import StepSeed
from samestep.step.sharding import refusals
from samestep.step.sharding.dealing import dealt_in_rounds
from samestep.step.skips import Skips
from samestep.step.state import StepState
from samestep.step.two_passes import TwoPasses

_numbers = count()
_BROKE_OFF = "a pass broke off, as for an error that the script caught (more micro_batches need less memory)"
_NOTHING_COUNTED = "the batch has nothing to count"
_SYNCED = (
    "{} is a SyncBatchNorm in training mode, whose statistics follow the number of processes. Use BatchNorm "
    'or GroupNorm, freeze it with eval(), or pass reduction="ddp", which does not promise equal bits.'
)


class Step:
    """Trains a model on a `Loader`'s batches, to the same bits on any number of processes.

    Every process builds it and calls it. The model moves to the run's device, takes rank 0's weights and
    stays unwrapped.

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
        self._context = context = require_context("Step")
        self._group, device = context.group, context.device
        optimizers, schedulers = checks.as_list(optimizer), checks.as_list(scheduler)
        checks.check_model(model, one_of("reduction", reduction, ("exact", "ddp")))
        checks.check_optimizers(optimizers)
        checks.check_schedulers(schedulers)
        checks.check_options(loss_fn, clip_norm, recheck_every, reduction, ddp_options)
        self.model, self.optimizer, self.scheduler, self.clip_norm = model, optimizer, scheduler, clip_norm
        self.loss_fn: Any = loss_fn
        self.scaler = checks.choose_scaler(scaler, precision)
        self._skips = Skips(context, max_skips)
        every = None if recheck_every is None else whole_number("recheck_every", recheck_every, 1)
        self._loss_fn = _compiled(loss_fn) if context.settings.mode == "graph" else loss_fn
        divided = None if shard_optimizer is None else flag("shard_optimizer", shard_optimizer)
        self._sharded = refusals.checked_sharding(model)
        if self._sharded is None:
            model.to(device)
        else:
            refusals.check_step(model, optimizers, loss_fn, reduction, recheck_every, divided)
        self._optimizers = Optimizers(model, optimizers, self._group, sharded=divided)
        self._setting = setting = setting_for(
            context, model, loss_fn, precision, scaled=self.scaler is not None
        )
        self._remembered = Remembered(setting.buffers, setting.outside)
        self._seed = StepSeed(context, setting.streams)
        self._observers = list(observers.for_every_step)
        more = Together([self._remembered, setting.weighting, self._seed, self._skips], self._observers)
        self._state = StepState(model, self._optimizers, schedulers, self.scaler, more)
        self._parts = StepParts(
            context, next(_numbers), model, self._optimizers, self._state, setting, self._observers, every
        )
        self._observers[:0] = observers.checks_of_passes(self)
        facts = {
            "precision": precision,
            "clip_norm": clip_norm,
            "reduction": reduction,
            "recheck_every": recheck_every,
            "whether the model is sharded": self._sharded is not None,
        }
        self._group.agree("Step()", facts | self._parts.identity(), SAME_SCRIPT.format("model and Step"))
        broadcast_unsharded(self._group, "Step()", model)
        setting.buffers.join_other_steps()
        self._heap = Heap(holds_gradients=device.type == "cpu")
        self._prepared = Preparation(self._parts, self._sharded)
        # The step under way, and what must be undone when it ends.
        self._attempt: Attempt | None = None
        self._loop: OwnLoop | None = None
        self._dealt = ExitStack()
        if reduction == "ddp":
            self._parts.use_ddp(ddp_options)

    def __call__(self, batch: Batch) -> StepResult:
        """Run `loss_fn` on the micro-batches, sum their gradients and, if the sum is finite, update."""
        if self._loss_fn is None:
            raise TypeError(mistakes.NO_LOSS_FN)
        attempt = self._begin(batch, None)
        with _GivingUp(self):
            self._run_loss_fn(attempt)
        return self.update()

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
        if self._context.settings.mode == "graph":
            warnings.warn("mode='graph' compiles loss_fn, so a loop of your own runs eagerly.", stacklevel=2)
        attempt = self._begin(batch, sys._getframe(1))
        self._loop = loop = OwnLoop(attempt, _GivingUp(self), partial(self._break_off, attempt))
        self._optimizers.refuse_own_steps = True
        return loop.turns()

    def backward(self, loss: Any) -> None:
        """Take what `loss_fn` would return, once in each turn of the loop over `micro_batches`."""
        if (attempt := self._attempt) is None:
            raise RuntimeError(mistakes.OUTSIDE_THE_LOOP)
        try:
            attempt.backward(loss)
        except BaseException as error:
            if attempt.excuses(error):
                return
            explain(error)
            if isinstance(error, torch.OutOfMemoryError) and attempt.reduction.can_break_off:
                attempt.drop()
            else:
                self._give_up()
            raise

    def update(self) -> StepResult:
        """End the step: sum the gradients of all processes and, if the sum is finite, apply it."""
        if (attempt := self._attempt) is None:
            raise RuntimeError(mistakes.NO_STEP)
        passes, batch, activity = attempt.passes, attempt.passes.batch, self._group.activity
        with _GivingUp(self):
            loop = self._close_loop()
            summed = attempt.finish()
            if loop is not None:
                loop.check_gradients()
            factor = mean_factor(summed.losses, summed.count, batch.size) / passes.scale
            norm = math.nan if passes.dropped else summed.norm * factor
            # All decide alike, since they decide on summed values.
            reason = _BROKE_OFF if passes.dropped else None if summed.count else _NOTHING_COUNTED
            if overflowed := reason is None and not math.isfinite(norm):
                reason = self._explain_overflow(attempt, summed)
        self._attempt = None
        if reason is None:
            activity.phase = "update"
            self._apply(attempt, factor * self._clipping(norm))
        if reason is None or overflowed:
            self._state.advance(overflowed=overflowed)
        activity.seconds_computing += time.perf_counter() - activity.seconds_waiting - self._started
        result = summed.result(batch.step, norm, reason)
        if reason is None and not passes.left_out:
            return self._conclude(batch, result)
        self._skips.tell(
            batch, result, passes.left_out, is_fault=passes.dropped or (overflowed and self.scaler is None)
        )
        self._conclude(batch, result)
        self._skips.check(self._state.skips_in_a_row, self.updates)
        return result

    @property
    def updates(self) -> int:
        """The updates applied so far. Skipped steps do not count."""
        return self._state.updates

    def state_dict(self) -> dict[str, Any]:
        """The whole state, gathered from its owners, so every process must call it.

        `Checkpoints` saves the same without gathering it.
        """
        return self._state.gathered(self._group)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, taken on any number of processes."""
        self._state.load(migrations.step_state(state), state["optimizer_state"])

    def _begin(self, batch: Batch, frame: FrameType | None) -> Attempt:
        """`frame` runs the user's own loop."""
        if self._attempt is not None:
            self._end_earlier(self._attempt, batch)
        make_way(self._context)
        if self._parts.ddp is not None:  # A hook may have turned it on.
            checks.check_fits_ddp(self.loss_fn if frame is None else None, self._parts.recheck_every)
        self._prepared.prepare(batch)
        self._state.begin(batch.epoch)
        self._seed.begin()
        self._started = time.perf_counter() - self._group.activity.seconds_waiting
        setting, portion, call = self._setting, portion_of(batch), self._call(batch)
        if self._sharded is not None:
            self._dealt.enter_context(dealt_in_rounds(self._context, call, portion))
        for observer in self._observers:
            observer.before_step(self, batch)
        with _GivingUp(self):
            self._remembered.settle(setting.outside.begin(frame), self._context.promise)
            setting.weighting.begin(call, asks=frame is not None or not isinstance(self.loss_fn, BatchLoss))
            passes = Passes(
                setting, batch, portion.uses, 1.0 if self.scaler is None else self.scaler.get_scale()
            )
            if self._parts.ddp is None and (name := setting.statistics.synced()) is not None:
                self._context.promise.breach("collective", _SYNCED.format(name))
            self._attempt = Attempt(
                call, passes, self._prepared.reduction, self._prepared.trained, self._observers, frame
            )
        portion.uses += 1
        return self._attempt

    def _end_earlier(self, attempt: Attempt, batch: Batch) -> None:
        """A loop that broke off, as for a caught error, is a skipped step. Others may be waiting in it."""
        if not (attempt.left_early or attempt.passes.dropped):
            self._give_up()
            raise RuntimeError(mistakes.NO_UPDATE)
        attempt.drop()
        self.update()
        portion_of(batch).uses -= attempt.passes.batch is batch

    def _call(self, batch: Batch) -> str:
        return f"step {batch.step}" + (f" of Step {self._parts.number + 1}" if self._parts.number else "")

    def _run_loss_fn(self, attempt: Attempt) -> None:
        if isinstance(loss_fn := self._loss_fn, BatchLoss):
            TwoPasses(loss_fn, attempt).run()
            return
        assert loss_fn is not None
        with closing(attempt.turns()) as turns:
            for part in turns:
                try:
                    attempt.backward(loss_fn(attempt.reduction.model, part.data))
                except Exception as error:
                    if not attempt.excuses(error):
                        raise

    def _break_off(self, attempt: Attempt) -> None:
        if self._attempt is attempt and not attempt.reduction.can_break_off:
            self._context.run.log.warning("samestep: %s is skipped, since %s.", attempt.call, _BROKE_OFF)
            self._give_up()
            return
        for observer in self._observers:
            observer.on_abandon(self)

    def _close_loop(self) -> OwnLoop | None:
        loop, self._loop, self._optimizers.refuse_own_steps = self._loop, None, False
        if loop is not None:
            loop.close()
        return loop

    def _apply(self, attempt: Attempt, factor: float) -> None:
        batch, optimizers = attempt.passes.batch, self._optimizers
        with torch.set_grad_enabled(False), ExitStack() as borrowed:
            if optimizers.has_step_hooks or not optimizers.sharded:  # Other people's code may draw.
                streams = borrowed.enter_context(self._setting.streams)
                streams.key("update", batch.step, attempt.passes.use)
            attempt.reduction.update(factor)
            attempt.passes.adopt()

    def _clipping(self, norm: float) -> float:
        """The same rule as `torch.nn.utils.clip_grad_norm_`."""
        return 1.0 if self.clip_norm is None else min(1.0, self.clip_norm / (norm + 1e-6))

    def _explain_overflow(self, attempt: Attempt, summed: Summed) -> str:
        def again(observer: observers.Observer) -> None:
            first, setting = attempt.passes, self._setting
            setting.weighting.begin(attempt.call, asks=False)
            passes = Passes(setting, first.batch, first.use, first.scale)
            repeated = Attempt(attempt.call, passes, attempt.reduction, attempt.trained, [observer])
            with ExitStack() as unseen:
                for each in self._observers:
                    unseen.enter_context(each.around_repeat(repeated))
                self._run_loss_fn(repeated)
            repeated.reduction.finish()

        can_repeat = self._parts.ddp is None and attempt.frame is None
        return explain_overflow(summed, self._optimizers, self._group, again if can_repeat else None)

    def _conclude(self, batch: Batch, result: StepResult) -> StepResult:
        if self._context.settings.debug:
            tensors = self.model.state_dict().items()
            digests = {
                name: digest_tensors([(name, t)])[:12] for name, t in tensors if isinstance(t, torch.Tensor)
            }
            remedy = f"By step {batch.step}, something outside Step changed it on some processes only."
            self._group.agree("comparing weights", digests, remedy)
        self._heap.release_holes()
        self._group.activity.phase = "user code"
        for observer in self._observers:
            observer.after_step(self, batch, result)
        self._dealt.close()
        return result

    def _give_up(self) -> None:
        """Drop the step under way. Nothing of it has reached the weights."""
        attempt, self._attempt = self._attempt, None
        if attempt is not None and portion_of(attempt.passes.batch).uses == attempt.passes.use + 1:
            portion_of(attempt.passes.batch).uses -= 1
        self._close_loop()
        self._dealt.close()
        for parameter in self._prepared.trained:
            parameter.grad = None
        for observer in self._observers:
            observer.on_abandon(self)


class _GivingUp:
    """An error inside the block drops the step, so that a script which catches it can take the next."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not isinstance(error, GeneratorExit):
            explain(error)
            self._step._give_up()


def _compiled(loss_fn: LossFunction | BatchLoss | None) -> LossFunction | BatchLoss | None:
    if isinstance(loss_fn, BatchLoss):
        return BatchLoss(compile_loss(loss_fn.encode), compile_loss(loss_fn.loss))
    return None if loss_fn is None else compile_loss(loss_fn)


def parts_of(step: Step) -> StepParts:
    return step._parts
