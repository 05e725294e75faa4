"""What a step asks of the part that sums its gradients."""

from collections.abc import Generator, Sequence
from typing import Protocol

from torch import nn

from samestep.loading.batch import MicroBatch
from samestep.step.observers import GradientListener
from samestep.step.passes.loss import Term
from samestep.step.passes.passes import Passes
from samestep.step.result import Summed


class Reduction(Protocol):
    # What `loss_fn` gets.
    model: nn.Module

    def turns(self, call: str, passes: Passes, *, overlap: bool) -> Generator[MicroBatch, None, None]:
        """The micro-batches to run, each with one `backward`. With `overlap`, sums may leave early."""

    def backward(self, loss: Term, listeners: Sequence[GradientListener]) -> None:
        """Add the gradient of the current turn's loss."""

    def finish(self) -> Summed:
        """Sum the gradients of all processes."""

    def update(self, factor: float) -> None:
        """Apply the sum times `factor`, and leave all processes with the same weights. Gradients are off."""
