"""Begins and ends a Step's attempts, one at a time, and gives one up when it fails."""

import time
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch

from samestep.loading.batch import Batch, local_batch_of
from samestep.runtime.devices.hints import explain
from samestep.runtime.heap import Heap
from samestep.runtime.link import current_link
from samestep.step import mistakes, validation
from samestep.step.attempt import Attempt
from samestep.step.balance import Balance
from samestep.step.decision import BROKE_OFF
from samestep.step.digest import digest_tensors
from samestep.step.drivers.own_loop import OwnLoop, finish_open_loops
from samestep.step.losses.batch_loss import BatchLoss
from samestep.step.losses.result import StepResult, Summed
from samestep.step.parts import StepParts
from samestep.step.passes.passes import Passes
from samestep.step.preparation import Preparation
from samestep.step.sharding.dealing import dealt_in_rounds

_NOT_A_BATCH = (
    "Step takes a whole batch from samestep.Loader, not {}. Write `for batch in loader: step(batch)`."
)


class Lifecycle:
    """An error in its `with` block gives up the attempt, so that a script which catches it can go on.

    Attributes:
        attempt: From `begin` until it is given up, or `commit` lets it reach the weights.
    """

    def __init__(self, step: Any, parts: StepParts) -> None:
        """`step` is only handed to observers."""
        self._step, self._parts, self._context = step, parts, parts.context
        self._activity, self._prepared = parts.context.group.activity, Preparation(parts)
        self._heap = Heap(holds_gradients=parts.context.device.type == "cpu")
        self.attempt: Attempt | None = None
        self._loop: OwnLoop | None = None
        self._dealt, self._balance = ExitStack(), Balance(parts.context)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not isinstance(error, GeneratorExit):
            explain(error)
            self.give_up()

    def begin(self, batch: Batch, frame: FrameType | None, *, can_meet: bool) -> Attempt:
        """`frame` runs the user's own loop. Only passes that a function runs `can_meet`. A joint call."""
        parts, setup = self._parts, self._parts.setup
        if not isinstance(batch, Batch):
            raise TypeError(_NOT_A_BATCH.format(type(batch).__name__))
        finish_open_loops(self._context)
        if parts.ddp is not None:  # A hook may have turned it on.
            validation.check_fits_ddp(parts.loss_fn if frame is None else None, parts.recheck_every)
        local_batch, self._activity.step = local_batch_of(batch), batch.step
        if (link := current_link()) is not None:
            link.begin_step(batch.step)
        call = f"step {batch.step} of Step {parts.number + 1}" if parts.number else f"step {batch.step}"
        local_batch.take_back()
        self._prepared.prepare(local_batch)
        parts.state.begin(batch.epoch)
        parts.seed.begin()
        self._started = time.perf_counter() - self._activity.seconds_waiting
        setup.ranks.is_shown = parts.ddp is None and (
            can_meet or not self._context.promise.allows("collective")
        )
        setup.ranks.can_meet = can_meet
        setup.ranks.begin(call, batch)
        if parts.sharded is not None:
            self._dealt.enter_context(dealt_in_rounds(self._context, call, local_batch))
        for observer in parts.observers:
            observer.before_step(self._step, batch)
        # Passes that meet hold all their activations, and real collectives need equal counts.
        if parts.sharded or parts.ddp or setup.ranks.has_met or self._context.promise.allows("collective"):
            self._context.group.shares.keep_even()
        self._balance.begin_passes(local_batch)
        with self:
            parts.pass_state.settle(setup.outside.begin(frame), self._context.promise)
            setup.weighting.begin(call, asks=frame is not None or not isinstance(parts.loss_fn, BatchLoss))
            passes = Passes(
                setup, batch, local_batch.uses, 1.0 if parts.scaler is None else parts.scaler.get_scale()
            )
            self.attempt = Attempt(
                call, passes, self._prepared.reduction, self._prepared.trained, parts.observers, frame
            )
        self.attempt.on_finish = self._balance.end_passes
        local_batch.uses += 1
        return self.attempt

    def open_loop(self, attempt: Attempt) -> OwnLoop:
        self._loop = OwnLoop(attempt, self, partial(self._break_off, attempt))
        self._parts.optimizers.refuse_own_steps = True
        return self._loop

    def backward(self, loss: Any) -> None:
        """In the user's own loop."""
        if (attempt := self.attempt) is None:
            raise RuntimeError(mistakes.OUTSIDE_THE_LOOP)
        try:
            attempt.backward(loss)
        except BaseException as error:
            if attempt.excuses(error):
                return
            explain(error)
            if attempt.is_run:
                attempt.broken = attempt.broken or error
                raise
            attempt.drop()  # Or the half-done gradients would be taken for a stray backward's.
            if not (isinstance(error, torch.OutOfMemoryError) and attempt.reduction.can_break_off):
                self.give_up()
            raise

    def drop(self, attempt: Attempt, following: Batch) -> None:
        """A loop that broke off, as for a caught error, is a skipped step. Others may be waiting in it."""
        if not (attempt.left_early or attempt.passes.dropped):
            self.give_up()
            raise RuntimeError(mistakes.NO_UPDATE)
        attempt.drop()
        attempt.passes.local_batch.uses -= attempt.passes.batch is following

    def finish(self, attempt: Attempt) -> Summed:
        """A joint call."""
        if (loop := self._loop) is None:
            return attempt.finish()
        self._close_loop()
        summed = attempt.finish()
        loop.check_gradients()
        return summed

    def commit(self) -> None:
        self.attempt = None

    def end(self, batch: Batch, result: StepResult) -> None:
        self._activity.seconds_computing += (
            time.perf_counter() - self._activity.seconds_waiting - self._started
        )
        if self._context.settings.debug:
            self._compare_weights(batch.step)
        self._balance.end_step(batch.step, local_batch_of(batch), self._prepared.trained_bytes)
        self._heap.release_holes()
        self._activity.phase = "user code"
        for observer in self._parts.observers:
            observer.after_step(self._step, batch, result)
        if self._parts.sharded is not None:
            self._dealt.close()

    def _compare_weights(self, step: int) -> None:
        tensors = self._parts.model.state_dict().items()
        digests = {
            name: digest_tensors([(name, t)])[:12] for name, t in tensors if isinstance(t, torch.Tensor)
        }
        remedy = f"By step {step}, something outside Step changed it on some processes only."
        self._context.group.agree("comparing weights", digests, remedy)

    def _break_off(self, attempt: Attempt) -> None:
        if self.attempt is attempt and not attempt.reduction.can_break_off:
            self._context.run.log.warning("samestep: %s is skipped, since %s.", attempt.call, BROKE_OFF)
            self.give_up()
            return
        for observer in self._parts.observers:
            observer.on_abandon(self._step)

    def _close_loop(self) -> None:
        loop, self._loop, self._parts.optimizers.refuse_own_steps = self._loop, None, False
        if loop is not None:
            loop.close()

    def give_up(self) -> None:
        """Nothing of the attempt has reached the weights."""
        attempt, self.attempt = self.attempt, None
        if attempt is not None and attempt.passes.local_batch.uses == attempt.passes.use + 1:
            attempt.passes.local_batch.uses -= 1
        self._close_loop()
        if attempt is not None:
            attempt.meetings.close()
        self._dealt.close()
        for parameter in self._prepared.trained:
            parameter.grad = None
        for observer in self._parts.observers:
            observer.on_abandon(self._step)
