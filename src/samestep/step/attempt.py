"""One step under way: the turns of its loop, from the first micro-batch to the summed gradient."""

from collections.abc import Callable, Generator, Iterator, Sequence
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
from samestep.step.meetings import Meetings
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
        on_finish: Called when the passes are over, before the exchange.
        overlaps: Gradients may leave during the last backward.
        complete: Every turn has been taken.
        broken: An error in a backward, which the function that `run` got may have caught.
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
        self._body: Callable[[MicroBatch], object] | None = None
        self._summed: Summed | None = None
        self.on_finish: Callable[[], None] = lambda: None
        self._error: BaseException | None = None
        self.broken: BaseException | None = None
        # Adds the running pass's gradient to the sum, if that has had to wait for the pass's turn.
        self._add: Callable[[], None] | None = None
        self.meetings = Meetings(passes, reduction, self._set_aside, is_own_loop=frame is not None)
        for parameter in trained:
            parameter.grad = None
        self._of_passes = [each for observer in observers if (each := observer.before_passes(self))]
        self._observers = [*observers, *self._of_passes]
        self._seeing = [observer for observer in self._observers if observer.sees_gradients]
        self.meetings.records = bool(self._of_passes)

    @property
    def counts(self) -> bool:
        """False in a rerun."""
        return self._rerun is None

    @property
    def is_run(self) -> bool:
        """Whether `run` drives it."""
        return self._body is not None

    def run(self, body: Callable[[MicroBatch], object]) -> None:
        """Take the turns with a function, which lets passes meet."""
        self._body, self.can_rerun = body, True
        try:
            with closing(self.turns()) as turns:
                for part in turns:
                    try:
                        body(part)
                    except BaseException as error:
                        if not self.excuses(error):
                            self._error = error
                            raise
        except BaseException as error:
            if self.meetings.failure in (None, error):
                raise
        finally:
            self._error, self._body = None, _nothing
        if (failure := self.meetings.failure) is not None:
            raise failure

    def turns(self) -> Generator[MicroBatch, None, None]:
        with self.passes.borrowing(), closing(self._schedule()) as schedule:
            for part, self._rerun in schedule:
                with self.observed(part) if self._of_passes and self.counts else NOTHING:
                    self._enter(part)
                    try:
                        try:
                            yield part
                        except GeneratorExit:
                            self.left_early = True
                            if self.is_run or not self._has_all_gradients(part):
                                raise
                        if self.frame is not None and self.counts:
                            self._end_own_turn(part)
                    finally:
                        self._leave()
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
            self._backward(part, weighed, self.listeners(part, results))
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
            self.on_finish()
            setup = self.passes.setup
            setup.context.group.activity.phase = "exchange"
            setup.weighting.ask()
            rows, norms = self.reduction.finish()
            setup.statistics.end()
            setup.ranks.end()
            observers = self._observers
            self._observers = self._of_passes = self._seeing = []  # They refer to this.
            self.meetings.close()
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
        meetings, setup = self.meetings, self.passes.setup
        may_meet = self.is_run and setup.ranks.may_meet
        turns = self.reduction.turns(self.call, self.passes, overlap=self.overlaps and not may_meet)
        meetings.open(partial(self._run_ahead, turns) if self.is_run else None)
        with closing(turns):
            try:
                for part in turns:
                    yield part, None
                    if self.passes.dropped:
                        return
                    if meetings.have_begun:
                        next(turns, None)
                        meetings.finish()
            except BaseException as error:
                meetings.cancel(self._error or error)
                raise
            if may_meet:
                setup.context.group.gather(self.call)
        for observer in self._observers:
            if (reruns := observer.after_passes()) is not None:
                with closing(reruns), closing(self.reduction.spare_turns(self._possible(reruns))) as spare:
                    for rerun in spare:
                        yield rerun.part, rerun

    def _enter(self, part: MicroBatch) -> None:
        self.passes.enter(part, self.meetings.view(part, counts=self.counts))
        self._waiting, self._in_turn = part, True

    def _leave(self) -> None:
        self._in_turn = False
        self.meetings.end_pass()
        self.passes.leave()

    def _run_ahead(self, turns: Iterator[MicroBatch], part: MicroBatch) -> None:
        """On a thread of its own. Passes end in order, so its turn has come by its end."""
        assert self._body is not None
        with self.observed(part):
            self._enter(part)
            try:
                self._body(part)
                if self.frame is not None:
                    self._end_own_turn(part)
            finally:
                self._leave()
        if not self.meetings.is_failing:
            add, self._add = self._add, None
            assert add is not None
            add()
            next(turns, None)

    def _backward(self, part: MicroBatch, loss: Term, listeners: Sequence[GradientListener]) -> None:
        if self.meetings.is_ahead(part):
            self._add = self.reduction.backward_ahead(loss, listeners)
        else:
            self.reduction.backward(loss, listeners)

    def _set_aside(self) -> Callable[[], None]:
        own, self._add = (self._waiting, self._in_turn, self._add), None

        def put_back() -> None:
            self._waiting, self._in_turn, self._add = own

        return put_back

    def _possible(self, reruns: Iterator[Rerun | None]) -> Iterator[Rerun | None]:
        for rerun in reruns:
            is_joint = rerun is None or rerun.is_joint
            if self.left_early and is_joint:
                raise GeneratorExit
            if not is_joint and (self.left_early or not self.can_rerun):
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
        if self.broken is not None:
            raise self.broken
        if self._waiting is None:
            self.passes.see_buffers(part)
            return
        # As after `continue`. What the pass wrote may be half done.
        self._waiting = None
        self.passes.left_out.append(part.number)
        self.passes.end_forward()
        self._ask(part)
        self._backward(part, _LEFT_OUT, ())


def _nothing(_: MicroBatch) -> None:
    """In place of a function that has run, and may refer to the attempt."""
