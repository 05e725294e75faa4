"""What a step reports."""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from samestep.step.loss import Term

Row = tuple[int, tuple[Any, ...], dict[str, tuple[Any, ...]]]


@dataclass(slots=True)
class Outcome:
    """What one micro-batch's forward pass gave."""

    number: int
    loss: Term
    metrics: dict[str, Term]

    def as_row(self) -> Row:
        """Plain tuples, which pickle several times faster than classes."""
        return self.number, tuple(self.loss), {name: tuple(term) for name, term in self.metrics.items()}

    @staticmethod
    def from_rows(rows: Iterable[Row]) -> list["Outcome"]:
        return [
            Outcome(number, Term(*loss), {name: Term(*term) for name, term in metrics.items()})
            for number, loss, metrics in sorted(rows, key=lambda row: row[0])
        ]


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
        values = [*(outcome.loss.value for outcome in self._outcomes), *self._norms]
        # A NaN's sign and payload are not kept by every addition.
        packed = struct.pack(f"<{len(values)}d", *(value if value == value else 0.5 for value in values))
        return hashlib.blake2b(packed, digest_size=8).hexdigest()
