"""What a step reports."""

import hashlib
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from samestep.step.passes.loss import Term, exact_sum, mean, means

Row = tuple[int, tuple[Any, ...], dict[str, tuple[Any, ...]]]


@dataclass(slots=True)
class Outcome:
    """What one micro-batch's forward pass gave."""

    number: int
    loss: Term
    metrics: dict[str, Term]

    def as_row(self, numbers: Iterator[float]) -> Row:
        """Plain tuples, which pickle several times faster than classes. `numbers` replace the tensors."""
        loss, metrics = (next(numbers), next(numbers), self.loss.is_mean), {}
        for name, term in self.metrics.items():
            metrics[name] = next(numbers), next(numbers), term.is_mean
        return self.number, loss, metrics

    @staticmethod
    def from_row(row: Row) -> "Outcome":
        number, loss, metrics = row
        return Outcome(
            number, Term(*loss), {name: Term(*t) for name, t in metrics.items()} if metrics else {}
        )


class Summed:
    """What the processes know once they have compared notes. Equal on every process.

    Attributes:
        norms: Of each trained piece's summed gradient, in the model's order.
        norm: Of all of them together.
        count: The batch's samples or tokens.
    """

    def __init__(self, rows: Iterable[Row], norms: list[float]) -> None:
        self.outcomes = list(map(Outcome.from_row, sorted(rows, key=itemgetter(0))))
        self.losses = [outcome.loss for outcome in self.outcomes]
        self.count = math.fsum([loss.count for loss in self.losses])
        self.norms, self.norm = norms, math.sqrt(exact_sum([norm * norm for norm in norms]))

    def result(self, step: int, grad_norm: float, reason: str | None) -> "StepResult":
        loss, metrics = mean(self.losses), means([outcome.metrics for outcome in self.outcomes])
        return StepResult(
            step, loss, grad_norm, bool(reason), metrics, self.count, reason, self.outcomes, self.norms
        )


@dataclass(frozen=True, slots=True)
class StepResult:
    """Equal on every process.

    Attributes:
        step: The batch's step.
        loss: The mean over the batch's samples or tokens. NaN if it has none.
        grad_norm: The gradient's norm, after unscaling and before clipping.
        skipped: No update was applied.
        metrics: The means of what `loss_fn` returned beside the loss.
        count: The samples or tokens that the loss is a mean over.
        reason: Why the step was skipped, with the micro-batch and parameter at fault.
    """

    step: int
    loss: float
    grad_norm: float
    skipped: bool
    metrics: dict[str, float]
    count: float
    reason: str | None
    _outcomes: Sequence[Outcome] = field(repr=False, compare=False)
    _norms: Sequence[float] = field(repr=False, compare=False)

    @property
    def fingerprint(self) -> str:
        """A short hash of each micro-batch's loss and each parameter's gradient norm."""
        values = [outcome.loss.value for outcome in self._outcomes] + list(self._norms)
        # A NaN's sign and payload are not kept by every addition.
        packed = struct.pack(f"<{len(values)}d", *[value if value == value else 0.5 for value in values])
        return hashlib.blake2b(packed, digest_size=8).hexdigest()


def losses_of(result: StepResult) -> dict[int, Term]:
    """By micro-batch."""
    return {outcome.number: outcome.loss for outcome in result._outcomes}
