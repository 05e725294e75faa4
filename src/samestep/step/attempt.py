"""One step under way: the turns of its loop, from the first micro-batch to the summed gradient."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from torch import Tensor

from samestep.loading.batch import MicroBatch, portion_of
from samestep.step import slips
from samestep.step.observers import GradientListener
from samestep.step.passes import breaches
from samestep.step.passes.loss import Term, read_output
from samestep.step.passes.passes import Passes
from samestep.step.recheck import Recheck
from samestep.step.reduce.exact import ExactReduction
from samestep.step.reduce.reduction import Reduction
from samestep.step.result import Summed


class Attempt:
    """Whoever drives it calls `backward` once in each of the `turns`.

    Attributes:
        complete: Every turn has had its backward.
    """

    def __init__(
        self,
        call: str,
        passes: Passes,
        reduction: Reduction,
        trained: dict[Tensor, str],
        recheck: Recheck | None,
        *,
        own_loop: bool,
    ) -> None:
        self.passes, self.reduction, self.own_loop = passes, reduction, own_loop
        self.call, self._trained, self._recheck = call, trained, recheck
        self._parts = portion_of(passes.batch).parts
        # The turn's micro-batch, until its backward has run.
        self._waiting: MicroBatch | None = None
        self._in_turn = self._counts = self.complete = False
        for parameter in trained:
            parameter.grad = None

    def turns(self) -> Generator[MicroBatch, None, None]:
        passes = self.passes
        with passes.borrowing(), closing(self._schedule()) as schedule:
            for part, self._counts in schedule:
                passes.enter(part, watched=self._counts)
                self._waiting, self._in_turn = part, True
                try:
                    try:
                        yield part
                    except GeneratorExit:
                        # Leaving the last turn after its backward skips nothing.
                        if self._waiting is not None or self._recheck or part is not self._parts[-1]:
                            raise
                    if self.own_loop:
                        self._end_own_turn(part)
                finally:
                    self._in_turn = False
                    passes.leave()
        self.complete = True

    def backward(self, output: Any) -> None:
        """From what `loss_fn` returns."""
        passes, part = self.passes, self._take_turn()
        passes.end_forward()
        loss, metrics = read_output(output, part.count)
        if self._counts:
            self._record(part, loss, metrics)
        listeners = self.listeners(part, {"the loss": loss.value, "the loss's count": loss.count})
        # Checkpoints run forward again in backward. What the body writes after it still counts.
        written = (
            passes.setting.buffers.snapshot() if self.own_loop and passes.minds_buffers_of(part) else None
        )
        if self._counts:
            self.reduction.backward(loss, listeners)
        elif self._recheck is not None:
            self._recheck.reduction.inspect(passes.seed(loss), listeners)
        if written is not None:
            passes.setting.buffers.restore(written)
        if self.own_loop:
            passes.resume_forward()

    def finish(self) -> Summed:
        """Sum the gradients of all processes, and tell what the watch found."""
        if not self.complete:
            raise RuntimeError(slips.LEFT_EARLY)
        if self.own_loop:
            slips.refuse_stray_gradients(self._trained)
        self.passes.setting.context.group.activity.phase = "exchange"
        summed = self.reduction.finish()
        if self.passes.watch is not None:
            self.passes.watch.conclude()
        return summed

    def listeners(self, part: MicroBatch, results: dict[str, Any]) -> Sequence[GradientListener]:
        """For the turn's gradients. `results` are what its forward gave."""
        listeners = self.passes.listeners(part) if self._counts else []
        if self._recheck is not None:
            listeners += self._recheck.listeners(part, results, counts=self._counts)
        return listeners

    @property
    def counts(self) -> bool:
        """False in a turn that only rechecks."""
        return self._counts

    def end_turn(self) -> None:
        """For a driver that has run the turn's backward itself."""
        self._waiting = None

    def _schedule(self) -> Generator[tuple[MicroBatch, bool], None, None]:
        recheck = self._recheck
        if recheck is not None:
            yield from _uncounted(recheck.borrowed())
        with closing(self.reduction.turns(self.call, self.passes, overlap=recheck is None)) as turns:
            for part in turns:
                yield part, True
        if recheck is not None:
            yield from _uncounted(recheck.compare())

    def _take_turn(self) -> MicroBatch:
        if (part := self._waiting) is None:
            raise RuntimeError(slips.SECOND_BACKWARD if self._in_turn else slips.OUTSIDE_THE_LOOP)
        self._waiting = None
        if self.own_loop:
            slips.refuse_stray_gradients(self._trained)
        return part

    def _record(self, part: MicroBatch, loss: Term, metrics: dict[str, Term]) -> None:
        passes = self.passes
        if part.doubt and loss.is_mean:
            passes.setting.context.promise.note("collated-rows", part.doubt)
        if passes.watch is not None:
            passes.watch.after_forward(part, loss)
            if isinstance(self.reduction, ExactReduction):  # DDP adds up in `grad`.
                passes.watch.find(breaches.stray_backward, slips.with_gradients(self._trained))
        if not self.own_loop:
            passes.see_buffers(part)
        passes.record(part, loss, metrics)

    def _end_own_turn(self, part: MicroBatch) -> None:
        slips.refuse_stray_gradients(self._trained)
        if self._waiting is not None:
            raise RuntimeError(slips.no_backward(part.number))
        if self._counts:
            self.passes.see_buffers(part)


def _uncounted(parts: Iterator[MicroBatch]) -> Iterator[tuple[MicroBatch, bool]]:
    return ((part, False) for part in parts)
