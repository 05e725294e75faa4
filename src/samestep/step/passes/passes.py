"""A step's passes: each micro-batch gets its own random stream, the step's buffers and autocast."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.loading.batch import Batch, MicroBatch, portion_of
from samestep.runtime.run import Context
from samestep.runtime.streams import Streams
from samestep.step.observers import GradientListener, Observer
from samestep.step.passes.buffers import NO_CHANGES, Buffers, Changes, News
from samestep.step.passes.loss import Seed, Term, as_numbers, detached
from samestep.step.passes.precision import Precision, seed_for
from samestep.step.passes.watch import PassWatch
from samestep.step.result import Outcome, Row

_NOTHING: AbstractContextManager[object] = nullcontext()


class Setting(NamedTuple):
    """What all of a Step's passes run under."""

    context: Context
    precision: Precision
    streams: Streams
    buffers: Buffers
    # Whether gradients pass through fp16.
    narrow: bool


class Passes:
    """Lives for one step. Passes run inside `borrowing`, each from `enter` to `leave`.

    Attributes:
        start: The buffers as the step found them.
        kept: The buffers as micro-batch 0 left them, on the process that ran it.
        watch: None unless this step is watched.
    """

    def __init__(
        self,
        setting: Setting,
        batch: Batch,
        scale: float,
        observers: Sequence[Observer],
        watch: PassWatch | None,
    ) -> None:
        self.setting, self.batch, self.scale, self.watch = setting, batch, scale, watch
        self._observers, self._portion = observers, portion_of(batch)
        self._activity = setting.context.group.activity
        self.start, self.kept = setting.buffers.snapshot(), NO_CHANGES
        self._kept_everywhere = False
        self._outcomes: list[Outcome] = []
        self._autocast = self._watching = _NOTHING
        if watch is not None:
            watch.note_start()

    def borrowing(self) -> ExitStack:
        """A block in which the global generators are the step's, and gradients are on."""
        block = ExitStack()
        block.enter_context(self.setting.streams)
        block.enter_context(torch.set_grad_enabled(True))
        return block

    def enter(self, part: MicroBatch | None, *, watched: bool = True) -> None:
        """With None, for a loss over the whole batch."""
        self._activity.phase = "forward"
        if self.watch is not None and watched:
            watching = self.watch.over(part)
            watching.__enter__()
            self._watching = watching
        if part is None:
            self.key("batch loss", 0)
        else:
            self.key("model", part.number)
        self.resume_forward()

    def key(self, purpose: str, number: int) -> None:
        self.setting.streams.key(purpose, self.batch.step, number, self._portion.uses)

    def resume_forward(self) -> None:
        self._autocast = self.setting.precision.autocast()
        self._autocast.__enter__()

    def end_forward(self) -> None:
        """Backward runs outside autocast."""
        self._end_autocast()
        self._activity.phase = "backward"

    def _end_autocast(self) -> None:
        autocast, self._autocast = self._autocast, _NOTHING
        autocast.__exit__(None, None, None)

    def leave(self) -> None:
        self._end_autocast()
        watching, self._watching = self._watching, _NOTHING
        try:
            self.setting.buffers.restore(self.start)
        finally:
            watching.__exit__(None, None, None)

    def minds_buffers_of(self, part: MicroBatch) -> bool:
        return part.number == 0 or self.watch is not None

    def see_buffers(self, part: MicroBatch | None) -> None:
        """Call it once a pass has written all that it will."""
        if self.watch is not None:
            self.watch.see_buffers(part)
        if part is None or part.number == 0:
            self.kept, self._kept_everywhere = self.changes(), part is None

    def news(self) -> News | None:
        """What rank 0 must tell the others, for their `Buffers.learn`, before `adopt`."""
        is_news = self.setting.context.group.rank == 0 and not self._kept_everywhere
        return self.setting.buffers.news(self.kept) if is_news else None

    def adopt(self, *, for_now: bool = False) -> None:
        """Give every process the kept buffers: for good, or until the pass ends. A joint call."""
        context, buffers = self.setting.context, self.setting.buffers
        if self._kept_everywhere:
            buffers.apply(self.kept)
        else:
            buffers.adopt(context.group, context.device, self.kept, self.start if for_now else None)

    def changes(self) -> Changes:
        return self.setting.buffers.changes(self.start)

    def record(self, part: MicroBatch, loss: Term, metrics: dict[str, Term]) -> None:
        plain = detached(loss)
        self._outcomes.append(Outcome(part.number, plain, metrics))
        for observer in self._observers:
            observer.after_forward(part, plain)

    def seed(self, loss: Term) -> Seed | None:
        size, micro_batches = self.batch.size, self._portion.micro_batches
        return seed_for(loss, self.scale, size, micro_batches, narrow=self.setting.narrow)

    def listeners(self, part: MicroBatch) -> list[GradientListener]:
        return [partial(each.on_gradient, part) for each in self._observers if each.sees_gradients]

    def take_rows(self, norms: Sequence[Tensor]) -> tuple[list[Row], list[float]]:
        """This process's outcomes and `norms` as Python numbers: the step's one wait for the device."""
        outcomes, self._outcomes = self._outcomes, []
        scalars = [part for o in outcomes for term in (o.loss, *o.metrics.values()) for part in term[:2]]
        numbers = iter(as_numbers([*scalars, *norms]))
        return [outcome.as_row(numbers) for outcome in outcomes], list(numbers)
