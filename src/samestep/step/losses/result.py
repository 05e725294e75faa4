"""What a step reports."""

import hashlib
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from samestep.step.losses.loss import Scalar, Term, exact_sum, mean, means
from samestep.step.losses.means import Mean, Means

Row = tuple[int, int, tuple[Any, ...], dict[str, tuple[Any, ...]], tuple[Any, ...] | None]


@dataclass(slots=True)
class Outcome:
    """What one micro-batch's forward pass gave."""

    number: int
    samples: int
    loss: Term
    metrics: dict[str, Term]
    means: Means | None = None

    def scalars(self) -> list[Scalar]:
        terms = self.loss, *self.metrics.values(), *(self.means.counted if self.means else ())
        return [part for term in terms for part in term[:2]]

    def as_row(self, numbers: Iterator[float]) -> Row:
        """Plain tuples, which pickle several times faster than classes. `numbers` replace the `scalars`."""
        loss, metrics, means = (next(numbers), next(numbers), self.loss.is_mean), {}, None
        for name, term in self.metrics.items():
            metrics[name] = next(numbers), next(numbers), term.is_mean
        if self.means is not None:
            means = [(next(numbers), next(numbers), m.is_number) for m in self.means.counted], self.means[1]
        return self.number, self.samples, loss, metrics, means

    @staticmethod
    def from_row(row: Row) -> "Outcome":
        number, samples, loss, metrics, means = row
        return Outcome(
            number,
            samples,
            Term(*loss),
            {name: Term(*term) for name, term in metrics.items()} if metrics else {},
            Means([Mean(*each) for each in means[0]], means[1]) if means else None,
        )


class Summed:
    """What the processes know once they have compared notes. Equal on every process.

    Attributes:
        norms: Of each trained piece's summed gradient, in the model's order.
        norm: Of all of them together.
        count: The sum of the losses' counts, each of which stands for `unit` samples or tokens.
    """

    def __init__(self, outcomes: list[Outcome], norms: list[float], unit: float) -> None:
        self.outcomes, self.losses, self._unit = outcomes, [outcome.loss for outcome in outcomes], unit
        self.count = math.fsum([loss.count for loss in self.losses])
        self.norms, self.norm = norms, math.sqrt(exact_sum([norm * norm for norm in norms]))

    def result(self, step: int, grad_norm: float, reason: str | None) -> "StepResult":
        loss, metrics = mean(self.losses), means([outcome.metrics for outcome in self.outcomes])
        count = self.count if self._unit == 1 else round(self.count * self._unit, 6)
        return StepResult(
            step, loss, grad_norm, bool(reason), metrics, count, reason, self.outcomes, self.norms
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
