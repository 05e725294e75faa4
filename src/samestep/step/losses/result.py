"""What a step reports."""

import hashlib
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import mul
from typing import Any, NamedTuple

from torch import Tensor

from samestep.step.losses.loss import Scalar, Term, as_numbers, exact_sum, mean, means
from samestep.step.losses.means import Means

# An Outcome in plain tuples of Python numbers, which pickle several times faster than classes.
Row = tuple[int, int, tuple[Any, ...], dict[str, tuple[Any, ...]], tuple[Any, ...] | None]


class Outcome(NamedTuple):
    """What one micro-batch's forward pass gave."""

    number: int
    samples: int
    loss: Term
    metrics: dict[str, Term]
    means: Means | None = None

    def as_row(self, read: Callable[[Scalar], Any]) -> Row:
        number, samples, (value, count, is_mean), metrics, means = self
        return (
            number,
            samples,
            (read(value), read(count), is_mean),
            {name: (read(t[0]), read(t[1]), t[2]) for name, t in metrics.items()} if metrics else {},
            means and (tuple([(read(mean[0]), read(mean[1]), mean[2]) for mean in means[0]]), means[1]),
        )


def read_outcomes(outcomes: Sequence[Outcome], norms: Sequence[Tensor]) -> tuple[list[Row], list[float]]:
    """As Python numbers, for one wait on the device."""
    scalars: list[Scalar] = []
    for outcome in outcomes:
        outcome.as_row(scalars.append)
    numbers = iter(as_numbers([*scalars, *norms]))
    return [outcome.as_row(lambda _: next(numbers)) for outcome in outcomes], list(numbers)


class Summed:
    """What the processes know once they have compared their rows. Equal on every process.

    Attributes:
        losses: By micro-batch, in order.
        count: The sum of the losses' counts, each of which stands for `unit` samples or tokens.
        norms: Of each trained piece's summed gradient, in the model's order.
        norm: Of all of them together.
    """

    def __init__(self, rows: list[Row], losses: dict[int, Term], unit: float, norms: list[float]) -> None:
        self._rows, self.losses, self._unit = rows, losses, unit
        self.count = math.fsum([loss[1] for loss in losses.values()])
        self.norms, self.norm = norms, math.sqrt(exact_sum(map(mul, norms, norms)))

    def result(self, step: int, grad_norm: float, reason: str | None) -> "StepResult":
        metrics = [row[3] for row in self._rows if row[3]]
        return StepResult(
            step,
            mean(self.losses.values()),
            grad_norm,
            reason is not None,
            means(metrics) if metrics else {},
            self.count if self._unit == 1 else round(self.count * self._unit, 6),
            reason,
            self.losses,
            self.norms,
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
    _losses: dict[int, Term] = field(repr=False, compare=False)
    _norms: Sequence[float] = field(repr=False, compare=False)

    @property
    def fingerprint(self) -> str:
        """A short hash of each micro-batch's loss and each parameter's gradient norm."""
        values = [*[loss[0] for loss in self._losses.values()], *self._norms]
        if any(map(math.isnan, values)):  # A NaN's sign and payload are not kept by every addition.
            values = [0.5 if math.isnan(value) else value for value in values]
        return hashlib.blake2b(struct.pack(f"<{len(values)}d", *values), digest_size=8).hexdigest()


def losses_of(result: StepResult) -> dict[int, Term]:
    """By micro-batch."""
    return result._losses
