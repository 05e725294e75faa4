"""A step's forward passes: each micro-batch gets its own random stream and the step's buffers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from samestep.loading.batch import Batch, MicroBatch, portion_of
from samestep.runtime.activity import Activity
from samestep.runtime.streams import Streams
from samestep.step.observers import Observer
from samestep.step.passes.buffers import Buffers
from samestep.step.passes.loss import Seed, Term, as_numbers, detached, read_output
from samestep.step.passes.precision import Precision, seed_for
from samestep.step.reduce.accumulate import GradientListener
from samestep.step.result import Outcome, Row

LossFunction = Callable[[Any, Any], Any]


class Forward:
    """Lives for one step.

    Attributes:
        start: The buffers as the step found them.
        kept: The buffers as micro-batch 0 left them, on the process that ran it.
    """

    def __init__(
        self,
        batch: Batch,
        loss_fn: LossFunction,
        precision: Precision,
        streams: Streams,
        buffers: Buffers,
        bystanders: Buffers,
        activity: Activity,
        observers: Sequence[Observer],
        *,
        scale: float,
        narrow: bool,
    ) -> None:
        self.batch, self.observers, self.scale = batch, observers, scale
        self._loss_fn, self._precision, self._streams, self._narrow = loss_fn, precision, streams, narrow
        self._buffers, self._bystanders, self._activity = buffers, bystanders, activity
        self.start = self.kept = buffers.snapshot()
        self._bystanders_start = bystanders.snapshot()
        self._use = portion_of(batch).uses
        self._outcomes: list[Outcome] = []
        self._touched = False

    def seed(self, model: nn.Module, part: MicroBatch) -> Seed | None:
        loss = self.loss(model, part)
        return seed_for(
            loss, self.scale, self.batch.size, portion_of(self.batch).micro_batches, narrow=self._narrow
        )

    def loss(self, model: nn.Module, part: MicroBatch) -> Term:
        """Run `loss_fn`. The caller runs backward from the result before it calls this again."""
        self.reset_buffers()
        self._touched = True
        self._activity.phase = "forward"
        self._streams.key("model", self.batch.step, part.number, self._use)
        with self._precision.autocast():
            output = self._loss_fn(model, part.data)
        loss, metrics = read_output(output, len(part.indices))
        plain = detached(loss)
        self._outcomes.append(Outcome(part.number, plain, metrics))
        if part.number == 0:
            self.kept = self._buffers.snapshot()
        for observer in self.observers:
            observer.after_forward(part, plain)
        self._activity.phase = "backward"
        return loss

    def reset_buffers(self) -> None:
        if self._touched:
            self._buffers.restore(self.start)
            self._bystanders.restore(self._bystanders_start)
            self._touched = False

    def listener(self, part: MicroBatch, names: dict[Tensor, str]) -> GradientListener | None:
        watching = [observer for observer in self.observers if observer.sees_gradients]
        return partial(_show, watching, part, names) if watching else None

    def take_rows(self, norms: Sequence[Tensor]) -> tuple[list[Row], list[float]]:
        """This process's outcomes and `norms` as Python numbers: the step's one wait for the device."""
        outcomes, self._outcomes = self._outcomes, []
        scalars = [part for o in outcomes for term in (o.loss, *o.metrics.values()) for part in term[:2]]
        numbers = iter(as_numbers([*scalars, *norms]))
        return [outcome.as_row(numbers) for outcome in outcomes], list(numbers)


def _show(
    observers: list[Observer], part: MicroBatch, names: dict[Tensor, str], parameter: Tensor, gradient: Tensor
) -> None:
    for observer in observers:
        observer.on_gradient(part, names[parameter], gradient)
