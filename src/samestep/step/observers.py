"""A way to look inside steps, for the step record, `verify` and `replay`. Observers change nothing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from samestep.loading.batch import Batch, MicroBatch
from samestep.step.passes.loss import Term
from samestep.step.result import StepResult

GradientListener = Callable[[str, Tensor], None]  # Gets a parameter's name, and its gradient.


class Observer:
    """Called on every process, for that process's micro-batches."""

    sees_gradients = False

    def before_step(self, step: Any, batch: Batch) -> None:
        pass

    def after_forward(self, part: MicroBatch, loss: Term) -> None:
        pass

    def on_gradient(self, part: MicroBatch, name: str, gradient: Tensor) -> None:
        """A micro-batch's gradient as it enters the sum: weighted by its share, and by any loss scale."""

    def after_step(self, step: Any, batch: Batch, result: StepResult) -> None:
        pass

    def on_abandon(self, step: Any) -> None:
        """Instead of `after_step`, for a step that was given up with the weights and optimizer untouched."""


# Every `Step` built from now on starts with these.
for_every_step: list[Observer] = []
