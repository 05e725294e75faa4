"""`Step`: one update from one batch."""

import math
import sys
import time
import warnings
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import nn, optim

from samestep.arguments import flag, one_of, whole_number
from samestep.loading.batch import Batch, portion_of
from samestep.runtime.determinism import explain_nondeterminism
from samestep.runtime.heap import Heap
from samestep.runtime.run import require_context
from samestep.runtime.streams import Streams
from samestep.step import checks, observers, slips
from samestep.step.attempt import Attempt
from samestep.step.batch_loss import BatchLoss
from samestep.step.digest import digest_tensors
from samestep.step.optim.optimizers import Optimizers
from samestep.step.overflow import explain_overflow
from samestep.step.parts import StepParts
from samestep.step.passes.buffers import Buffers
from samestep.step.passes.graph import LossFunction, compile_loss
from samestep.step.passes.loss import mean_factor
from samestep.step.passes.passes import Passes, Setting
from samestep.step.passes.precision import Precision
from samestep.step.passes.remembered import Remembered
from samestep.step.passes.watch import PassWatch
from samestep.step.preparation import SAME_SCRIPT, Preparation
from samestep.step.recheck import Recheck
from samestep.step.reduce.exact import ExactReduction
from samestep.step.result import StepResult, Summed
from samestep.step.sharding import refusals
from samestep.step.sharding.dealing import dealt_in_rounds
from samestep.step.sharding.rows import broadcast_unsharded
from samestep.step.state import StepState
from samestep.step.two_passes import TwoPasses

_numbers = count()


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
        max_skips: The run stops at this many non-finite gradients in a row.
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
        max_skips: int = 50,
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
        checks.warn_if_compiled(
            context.promise, model, vars(loss_fn).values() if isinstance(loss_fn, BatchLoss) else [loss_fn]
        )
        self.model, self.optimizer, self.scheduler, self.clip_norm = model, optimizer, scheduler, clip_norm
        self.loss_fn: Any = loss_fn
        self.scaler = checks.choose_scaler(scaler, precision)
        self._max_skips = whole_number("max_skips", max_skips, 1)
        self._recheck_every = (
            None if recheck_every is None else whole_number("recheck_every", recheck_every, 1)
        )
        self._loss_fn = _compiled(loss_fn) if context.settings.mode == "graph" else loss_fn
        divided = None if shard_optimizer is None else flag("shard_optimizer", shard_optimizer)
        self._sharded = refusals.checked_sharding(model)
        if self._sharded is None:
            model.to(device)
        else:
            refusals.check_step(model, optimizers, loss_fn, reduction, recheck_every, divided)
        self._optimizers = Optimizers(model, optimizers, self._group, sharded=divided)
        narrow = self.scaler is not None or any(p.dtype == torch.float16 for p in model.parameters())
        streams, buffers = Streams(context.settings.seed, device), Buffers(model)
        self._setting = Setting(context, Precision(precision, device), streams, buffers, narrow)
        self._watch = PassWatch(context, model, buffers, loss_fn)
        self._remembered = Remembered(buffers, self._watch)
        self._state = StepState(model, self._optimizers, schedulers, self.scaler, self._remembered)
        self._observers = list(observers.for_every_step)
        self._parts = StepParts(
            context,
            next(_numbers),
            model,
            self._optimizers,
            self._state,
            self._setting.precision,
            self._observers,
        )
        facts = {
            "precision": precision,
            "clip_norm": clip_norm,
            "reduction": reduction,
            "recheck_every": recheck_every,
            "whether the model is sharded": self._sharded is not None,
        }
        self._group.agree("Step()", facts | self._parts.identity(), SAME_SCRIPT.format("model and Step"))
        broadcast_unsharded(self._group, "Step()", model)
        buffers.join_other_steps()
        self._heap = Heap(holds_gradients=device.type == "cpu")
        self._prepared = Preparation(self._parts, self._sharded)
        # The step under way, and what must be undone when it ends.
        self._attempt: Attempt | None = None
        self._open, self._dealt = ExitStack(), ExitStack()
        if reduction == "ddp":
            self._parts.use_ddp(ddp_options)

    def __call__(self, batch: Batch) -> StepResult:
        """Run `loss_fn` on the micro-batches, sum their gradients and, if the sum is finite, update."""
        if self._loss_fn is None:
            raise TypeError(slips.NO_LOSS_FN)
        attempt = self._begin(batch, None)
        with _GivingUp(self):
            self._run_loss_fn(attempt)
        return self.update()

    def micro_batches(self, batch: Batch) -> Iterator[Any]:
        """This process's micro-batches, on the device, for a loop of your own. It gives the bits of a call.

        The loop's body runs under that micro-batch's random streams, buffers and autocast. It calls
        `backward` once, and `update` follows the loop. A step that rechecks has one or two more turns.

        Example:
            ```py
            for x, y in step.micro_batches(batch):
                step.backward(criterion(model(x), y))
            result = step.update()
            ```
        """
        if self._context.settings.mode == "graph":
            warnings.warn("mode='graph' compiles loss_fn, so a loop of your own runs eagerly.", stacklevel=2)
        turns = self._own_turns(self._begin(batch, sys._getframe(1)))
        # Held weakly, so that leaving the loop gives the script its own random streams back at once.
        self._open.callback(_close, weakref.ref(turns))
        self._optimizers.refuse_own_steps = True
        self._open.callback(setattr, self._optimizers, "refuse_own_steps", False)
        return turns

    def backward(self, loss: Any) -> None:
        """Take what `loss_fn` would return, once in each turn of the loop over `micro_batches`."""
        if self._attempt is None:
            raise RuntimeError(slips.OUTSIDE_THE_LOOP)
        with _GivingUp(self):
            self._attempt.backward(loss)

    def update(self) -> StepResult:
        """End the step: sum the gradients of all processes and, if the sum is finite, apply it."""
        if (attempt := self._attempt) is None:
            raise RuntimeError(slips.NO_STEP)
        passes, batch, activity = attempt.passes, attempt.passes.batch, self._group.activity
        with _GivingUp(self):
            self._open.close()
            summed = attempt.finish()
            self._context.promise.settle()
            factor = mean_factor(summed.losses, summed.count, batch.size) / passes.scale
            norm = summed.norm * factor
            # All decide alike, since they decide on summed values.
            overflowed = not math.isfinite(norm)
            reason = None if summed.count else "the batch has nothing to count"
            if summed.count and overflowed:
                reason = self._explain_overflow(attempt, summed)
        self._attempt = None
        if reason is None:
            activity.phase = "update"
            self._apply(attempt, factor * self._clipping(norm))
        if summed.count:
            self._state.advance(overflowed=overflowed)
        portion_of(batch).uses += 1
        activity.seconds_computing += time.perf_counter() - activity.seconds_waiting - self._started
        return self._conclude(batch, summed.result(batch.step, norm, reason))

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
        self._state.load(state, state["optimizer_state"])

    def _begin(self, batch: Batch, frame: FrameType | None) -> Attempt:
        """`frame` runs the user's own loop."""
        if self._attempt is not None:
            self._give_up()
            raise RuntimeError(slips.NO_UPDATE)
        if self._parts.ddp is not None:  # A hook may have turned it on.
            checks.check_fits_ddp(self.loss_fn if frame is None else None, self._recheck_every)
        self._prepared.prepare(batch)
        self._started = time.perf_counter() - self._group.activity.seconds_waiting
        if self._sharded is not None:
            self._dealt.enter_context(dealt_in_rounds(self._context, self._call(batch), portion_of(batch)))
        for observer in self._observers:
            observer.before_step(self, batch)
        with _GivingUp(self):
            watched = self._watch.begin(batch.step, frame, ddp=self._parts.ddp is not None)
            if watched:
                self._remembered.settle()
            recheck, every = None, self._recheck_every
            if every is not None and batch.step % every == 0:
                assert isinstance(self._prepared.reduction, ExactReduction)
                recheck = Recheck(self._context, self._prepared.reduction, batch, batch.step // every)
            scale = 1.0 if self.scaler is None else self.scaler.get_scale()
            passes = Passes(self._setting, batch, scale, self._observers, self._watch if watched else None)
            self._attempt = Attempt(
                self._call(batch),
                passes,
                self._prepared.reduction,
                self._prepared.trained,
                recheck,
                own_loop=frame is not None,
            )
        return self._attempt

    def _call(self, batch: Batch) -> str:
        return f"step {batch.step}" + (f" of Step {self._parts.number + 1}" if self._parts.number else "")

    def _run_loss_fn(self, attempt: Attempt) -> None:
        if isinstance(loss_fn := self._loss_fn, BatchLoss):
            TwoPasses(loss_fn, attempt).run()
            return
        assert loss_fn is not None
        with closing(attempt.turns()) as turns:
            for part in turns:
                attempt.backward(loss_fn(attempt.reduction.model, part.data))

    def _own_turns(self, attempt: Attempt) -> Generator[Any, None, None]:
        with _GivingUp(self), closing(attempt.turns()) as turns:
            for part in turns:
                yield part.data
        self._group.activity.phase = "user code"
        if attempt.passes.watch is not None:
            self._open.enter_context(slips.guarding_gradients(self._prepared.trained))

    def _apply(self, attempt: Attempt, factor: float) -> None:
        batch, optimizers = attempt.passes.batch, self._optimizers
        with torch.set_grad_enabled(False), ExitStack() as borrowed:
            if optimizers.has_step_hooks or not optimizers.sharded:  # Other people's code may draw.
                streams = borrowed.enter_context(self._setting.streams)
                streams.key("update", batch.step, portion_of(batch).uses)
            attempt.reduction.update(factor)
            attempt.passes.adopt()

    def _clipping(self, norm: float) -> float:
        """The same rule as `torch.nn.utils.clip_grad_norm_`."""
        return 1.0 if self.clip_norm is None else min(1.0, self.clip_norm / (norm + 1e-6))

    def _explain_overflow(self, attempt: Attempt, summed: Summed) -> str:
        def again(observer: observers.Observer) -> None:
            batch = attempt.passes.batch
            passes = Passes(self._setting, batch, attempt.passes.scale, [observer], None)
            repeated = Attempt(
                attempt.call, passes, attempt.reduction, self._prepared.trained, None, own_loop=False
            )
            self._run_loss_fn(repeated)
            repeated.finish()

        can_repeat = self._parts.ddp is None and not attempt.own_loop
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
        if result.skipped and result.count and self._state.skips_in_a_row >= self._max_skips:
            raise FloatingPointError(
                f"{self._state.skips_in_a_row} steps in a row were skipped. At step {batch.step}, "
                f"{result.reason}. Check those samples and the learning rate, or raise Step(max_skips=...)."
            )
        return result

    def _give_up(self) -> None:
        """Drop the step under way. Nothing of it has reached the weights."""
        self._attempt = None
        self._open.close()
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
            if isinstance(error, RuntimeError):
                explain_nondeterminism(error)
            self._step._give_up()


def _close(turns: "weakref.ref[Generator[Any, None, None]]") -> None:
    if (alive := turns()) is not None and not alive.gi_running:  # type: ignore[attr-defined]
        alive.close()


def _compiled(loss_fn: LossFunction | BatchLoss | None) -> LossFunction | BatchLoss | None:
    if isinstance(loss_fn, BatchLoss):
        return BatchLoss(compile_loss(loss_fn.encode), compile_loss(loss_fn.loss))
    return None if loss_fn is None else compile_loss(loss_fn)


def parts_of(step: Step) -> StepParts:
    return step._parts
