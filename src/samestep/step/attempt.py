"""One step under way: the turns of its loop, from the first micro-batch to the summed gradient."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from operator import itemgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from samestep.loading.batch import MicroBatch
from samestep.observers import NOTHING, GradientListener, Observer, Rerun, Results
from samestep.step import mistakes
from samestep.step.losses.loss import Roots, Term, detached, read_output
from samestep.step.losses.means import means_in
from samestep.step.losses.result import Outcome, Summed
from samestep.step.optim.optimizers import Optimizers
from samestep.step.passes.passes import Passes
from samestep.step.reduce.reduction import Reduction

_NUMBER = itemgetter(0)
_LEFT_OUT = Term(0.0, 0.0, False)


class Attempt:
    """Whoever drives it calls `backward` once in each of the `turns`.

    Attributes:
        frame: Runs the user's own loop, if that drives it.
        can_rerun: The driver takes more turns than there are micro-batches.
        overlaps: Gradients may leave during the last backward.
        complete: Every turn has been taken.
        left_early: The driver ended its loop, as with `break` or an error.
    """

    def __init__(
        self,
        call: str,
        passes: Passes,
        reduction: Reduction,
        trained: dict[Tensor, str],
        observers: Sequence[Observer],
        frame: FrameType | None = None,
    ) -> None:
        self.call, self.passes, self.reduction, self.trained = call, passes, reduction, trained
        self.frame, self.can_rerun, self.overlaps = frame, frame is None, True
        self.complete = self.left_early = self._in_turn = False
        self._parts = passes.local_batch.parts
        # The turn's micro-batch, until its backward has run.
        self._waiting: MicroBatch | None = None
        self._rerun: Rerun | None = None
        self._summed: Summed | None = None
        for parameter in trained:
            parameter.grad = None
        self._of_passes = [each for observer in observers if (each := observer.before_passes(self))]
        self._observers = [*observers, *self._of_passes]
        self._seeing = [observer for observer in self._observers if observer.sees_gradients]

    @property
    def counts(self) -> bool:
        """False in a rerun."""
        return self._rerun is None

    def turns(self) -> Generator[MicroBatch, None, None]:
        passes = self.passes
        with passes.borrowing(), closing(self._schedule()) as schedule:
            for part, self._rerun in schedule:
                with self.observed(part) if self._of_passes and self.counts else NOTHING:
                    passes.enter(part)
                    self._waiting, self._in_turn = part, True
                    try:
                        try:
                            yield part
                        except GeneratorExit:
                            self.left_early = True
                            if not self._has_all_gradients(part):
                                raise
                        if self.frame is not None and self.counts:
                            self._end_own_turn(part)
                    finally:
                        self._in_turn = False
                        passes.leave()
        self.complete = True

    @contextmanager
    def observed(self, part: MicroBatch | None) -> Iterator[None]:
        with ExitStack() as observing:
            for observer in self._of_passes:
                observing.enter_context(observer.around_pass(part))
            yield

    def excuses(self, error: BaseException) -> bool:
        """Whether the step goes on after this error in a turn. It is no evidence that a rerun failed."""
        rerun = self._rerun
        if rerun is None or rerun.is_joint or not self.reduction.can_break_off:
            return False
        for parameter in self.trained:
            parameter.grad = None
        return isinstance(error, Exception)

    def backward(self, output: Any) -> None:
        """From what `loss_fn` returns."""
        passes, part = self.passes, self._take_turn()
        samples, counts, weighting = part.count, self._rerun is None, passes.setup.weighting
        passes.end_forward()
        loss, metrics = read_output(output, samples)
        # Checkpoints run forward again in backward. What the body writes after it still counts.
        keeps_writes = self.frame is not None and (part.number == 0 or bool(self._of_passes))
        written = passes.setup.buffers.snapshot() if keeps_writes else None
        if counts:
            passes.see_forward(part)
            if self.frame is None:
                passes.see_buffers(part)
        means = means_in(loss.value, samples) if loss.is_mean and isinstance(loss.value, Tensor) else None
        if weighting.asks:
            self._ask(part, means)
        weighed = weighting.weigh(loss, means)
        results = {"the loss": loss.value, "the loss's count": weighed.count}
        if counts:
            self.record(part, Outcome(part.number, samples, detached(weighed), metrics, means))
            self.reduction.backward(weighed, self.listeners(part, results))
        else:
            self.rerun_backward(results, loss, passes.roots(weighed))
        if written is not None:
            passes.setup.buffers.restore(written)
        if self.frame is not None:
            passes.resume_forward()

    def record(self, part: MicroBatch, outcome: Outcome) -> None:
        self.passes.record(outcome)
        for observer in self._observers:
            observer.after_forward(part, outcome.loss)

    def listeners(self, part: MicroBatch, results: Results) -> list[GradientListener]:
        """For the gradients of a turn that counts."""
        if not (self._seeing or self._of_passes):
            return []
        listeners = [partial(each.on_gradient, part) for each in self._seeing]
        return [*listeners, *filter(None, (each.before_backward(part, results) for each in self._of_passes))]

    def rerun_backward(self, results: Results, loss: Term | None, roots: Roots | None) -> None:
        assert self._rerun is not None
        if (listener := self._rerun.see(results, loss)) is not None:
            self.reduction.inspect(roots, [listener])

    def end_turn(self) -> None:
        """For a driver that has run the turn's backward itself."""
        self._waiting = None

    def drop(self) -> None:
        """Have every process skip this step, since a pass broke off here."""
        self.passes.dropped, self._waiting = True, None
        for parameter in self.trained:
            parameter.grad = None

    def finish(self) -> Summed:
        """Sum the gradients of all processes, once, and refuse what any of them found."""
        if self._summed is None:
            if not (self.complete or self.passes.dropped):
                raise RuntimeError(mistakes.LEFT_EARLY)
            setup = self.passes.setup
            setup.context.group.activity.phase = "exchange"
            setup.weighting.ask()
            rows, norms = self.reduction.finish()
            setup.statistics.end()
            observers = self._observers
            self._observers = self._of_passes = self._seeing = []  # They refer to this.
            for observer in observers:
                observer.before_update()
            setup.context.promise.settle()
            rows = sorted(rows, key=_NUMBER)
            self._summed = Summed(
                rows, *setup.weighting.conclude(rows, is_whole=not self.passes.dropped), norms
            )
        return self._summed

    def apply(self, factor: float, optimizers: Optimizers) -> None:
        """Update with the sum times `factor`, and keep what the passes wrote to buffers. A joint call."""
        passes, streams = self.passes, self.passes.setup.streams
        passes.setup.context.group.activity.phase = "update"
        may_draw = optimizers.has_step_hooks or not optimizers.sharded  # Other people's code runs.
        with torch.set_grad_enabled(False), streams if may_draw else NOTHING:
            if may_draw:
                streams.key("update", passes.batch.step, passes.use)
            self.reduction.update(factor)
            passes.adopt()

    def _schedule(self) -> Generator[tuple[MicroBatch, Rerun | None], None, None]:
        with closing(self.reduction.turns(self.call, self.passes, overlap=self.overlaps)) as turns:
            for part in turns:
                yield part, None
                if self.passes.dropped:
                    return
        for observer in self._observers:
            if (reruns := observer.after_passes()) is not None:
                with closing(reruns), closing(self.reduction.spare_turns(self._possible(reruns))) as spare:
                    for rerun in spare:
                        yield rerun.part, rerun

    def _possible(self, reruns: Iterator[Rerun]) -> Iterator[Rerun]:
        for rerun in reruns:
            if self.left_early and rerun.is_joint:
                raise GeneratorExit
            if not rerun.is_joint and (self.left_early or not self.can_rerun):
                return
            yield rerun

    def _has_all_gradients(self, part: MicroBatch) -> bool:
        if self._rerun is not None:
            return not self._rerun.is_joint
        return self._waiting is None and part is self._parts[-1] and not self.passes.dropped

    def _ask(self, part: MicroBatch, means: Any = None) -> None:
        if self.passes.setup.weighting.asks:
            self.reduction.pause()
            self.passes.setup.weighting.ask(part, means)

    def _take_turn(self) -> MicroBatch:
        if (part := self._waiting) is None:
            raise RuntimeError(mistakes.SECOND_BACKWARD if self._in_turn else mistakes.OUTSIDE_THE_LOOP)
        self._waiting = None
        if self.frame is not None:
            mistakes.refuse_stray_gradients(self.trained)
        return part

    def _end_own_turn(self, part: MicroBatch) -> None:
        if self.passes.dropped:
            return
        mistakes.refuse_stray_gradients(self.trained)
        if self._waiting is None:
            self.passes.see_buffers(part)
            return
        # As after `continue`. What the pass wrote may be half done.
        self._waiting = None
        self.passes.left_out.append(part.number)
        self.passes.end_forward()
        self._ask(part)
        self.reduction.backward(_LEFT_OUT, ())
