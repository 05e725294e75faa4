"""What a step asks of the part that sums its gradients."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from torch import Tensor, nn

from samestep.loading.batch import MicroBatch
from samestep.observers import GradientListener, Rerun
from samestep.step.losses.loss import Roots, Term
from samestep.step.losses.result import Row
from samestep.step.meet.exchange import Channel
from samestep.step.passes.passes import Passes

T = TypeVar("T")


class Reduction(Protocol):
    # What `loss_fn` gets.
    model: nn.Module
    # Whether `finish` still works after a pass has raised.
    can_break_off: bool
    # Whether a graph from `ahead` can still run backward in its turn.
    can_hold_a_graph: bool = True
    # How the processes' passes meet.
    channel: Channel

    def turns(self, call: str, passes: Passes, *, overlap: bool) -> Generator[MicroBatch, None, None]:
        """The micro-batches to run, each with one `backward`. With `overlap`, sums may leave early."""

    def backward(self, loss: Term, listeners: Sequence[GradientListener]) -> None:
        """Add the gradient of the current turn's loss."""

    def add(self, roots: Roots | None, listeners: Sequence[GradientListener]) -> None:
        """As `backward`, from any roots."""
        raise TypeError(f"{type(self).__name__} starts backward only from a loss.")

    def ahead(self, call: str, inputs: Sequence[T]) -> Generator[T, None, None]:
        """Before the turns, those for passes that add nothing. Processes may have unequal numbers."""
        yield from inputs

    def holders(self) -> Iterable[Tensor]:
        """The tensors on which a pass leaves the gradients of the parameters that train."""
        return self.model.parameters()

    def backward_ahead(self, loss: Term, listeners: Sequence[GradientListener]) -> Callable[[], None]:
        """For a pass that has met others, and so has begun before its turn. Call the result in that turn."""
        self.backward(loss, listeners)
        return lambda: None

    def make_way(self, collective: str) -> Callable[[], None]:
        """For one that the running pass calls. Raises if it cannot. Call the result once all have met."""
        return lambda: None

    def set_aside(self) -> Callable[[], None]:
        """Lets another pass run in the middle of this one. Returns what lets this one go on."""
        return lambda: None

    def pause(self) -> None:
        """Between a forward and its backward, make way for a joint call."""
        return

    def spare_turns(self, reruns: Iterator[Rerun | None]) -> Generator[Rerun, None, None]:
        """After the turns, those for passes that do not count. Processes may have unequal numbers."""
        yield from filter(None, reruns)

    def inspect(self, roots: Roots | None, listeners: Sequence[GradientListener]) -> None:
        """In a spare turn, run a backward whose gradients only the listeners get, if it can."""
        return

    def finish(self) -> tuple[Iterable[Row], list[float]]:
        """Sum the gradients of all processes. Returns every micro-batch's row, and each piece's norm."""

    def update(self, factor: float) -> None:
        """Apply the sum times `factor`, and leave all processes with the same weights. Gradients are off."""
