"""The one way to look inside fetches and steps: for the checks, the step record, `verify` and `replay`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from samestep.loading.batch import Batch, MicroBatch
    from samestep.step.losses.loss import Term
    from samestep.step.losses.result import StepResult

GradientListener = Callable[[str, Tensor], None]  # Gets a parameter's name, and its gradient.
# What a forward gave, by name: the loss, and any outputs of a BatchLoss's encode.
Results = Mapping[str, Any]
NOTHING: AbstractContextManager[object] = nullcontext()


class Fetch(Protocol):
    """The making of one micro-batch."""

    def __call__(self) -> MicroBatch: ...

    def repeatable(self) -> Callable[[bool], MicroBatch] | None:
        """Before the call: what makes it again, or if asked a variant of it. None if nothing can."""


class Rerun(NamedTuple):
    """One more pass over a micro-batch, under its random key, which adds nothing to the step."""

    part: MicroBatch
    # Gets what the forward gave. Without a listener in return, no backward runs.
    see: Callable[[Results, Term | None], GradientListener | None]
    # Other processes wait for it. Otherwise it is left out where it cannot run, and its errors are dropped.
    is_joint: bool = False


class Observer:
    """Called on every process, for that process's micro-batches. It may raise, and changes no bit."""

    sees_gradients = False

    def on_fetch(self, fetch: Fetch) -> MicroBatch:
        """In the process or worker that fetches. Returns the result of `fetch`, to which it may add notes."""
        return fetch()

    def on_probe(self, fetch: Fetch) -> MicroBatch:
        """The same, for a fetch that the loop never gets."""
        return fetch()

    def before_step(self, step: Any, batch: Batch) -> None:
        pass

    def before_passes(self, attempt: Any) -> Observer | None:
        """May return another, which gets the calls from `around_pass` to `before_update` in this step."""

    def around_pass(self, part: MicroBatch | None) -> AbstractContextManager[object]:
        """With the undoing of its buffers. None is the loss of a BatchLoss."""
        return NOTHING

    def after_forward(self, part: MicroBatch, loss: Term) -> None:
        pass

    def before_backward(self, part: MicroBatch, results: Results) -> GradientListener | None:
        """Also for the first of a BatchLoss's two passes, which has no backward."""

    def on_gradient(self, part: MicroBatch, name: str, gradient: Tensor) -> None:
        """A micro-batch's gradient as it enters the sum: weighted by its share, and by any loss scale."""

    def after_passes(self) -> Generator[Rerun | None, None, None] | None:
        """None must be the answer on all processes or on none. Gradients may be on their way.

        The generator yields None to sit out a turn that the other processes take, before a joint call.
        """

    def before_update(self) -> None:
        """The gradients are summed, so joint calls may follow."""

    def around_repeat(self, attempt: Any) -> AbstractContextManager[object]:
        """The step runs its passes again, to find an overflow."""
        return NOTHING

    def after_step(self, step: Any, batch: Batch, result: StepResult) -> None:
        pass

    def on_abandon(self, step: Any) -> None:
        """For a step that was given up with the weights and optimizer untouched."""

    def state_dict(self) -> dict[str, Any]:
        """Entries that are saved with the Step."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


# Every `Step` built from now on starts with these.
for_every_step: list[Observer] = []


def checks_of_passes(step: Any) -> list[Observer]:
    """These two go by name, since `diagnose` is built on the parts that call them."""
    checks: list[Observer] = import_module("samestep.diagnose.checks.passes").checks_for(step)
    return checks


def check_of_data(roots: Mapping[str, Any]) -> Observer:
    """`roots` are the dataset and the functions, by name."""
    check: Observer = import_module("samestep.diagnose.checks.data").Refetcher(roots)
    return check
