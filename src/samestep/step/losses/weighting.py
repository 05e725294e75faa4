"""Weights each micro-batch's mean by what it is a mean over, so that the sum is the whole batch's mean.

A mean over c things weighs c / unit. While all micro-batches have as many for each sample, the unit is that
number, which micro-batch 0 tells the others, and the weights are exactly the samples. Once they have not, or
have one for each sample, the unit is 1 and no process waits.

On an accelerator, telling it would drain the device's queue in every step, so the last step's unit is used.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from samestep.loading.batch import MicroBatch
from samestep.runtime.run import Context
from samestep.step.losses.loss import Term
from samestep.step.losses.means import Mean, Means, check_node_names
from samestep.step.losses.result import Outcome, Row

_MIXED = (
    "The loss {}, and the micro-batches hold unequal numbers of those: {}. No weight for each micro-batch "
    "then gives the whole batch's gradient. Return each sample's sums and counts from the encode of a "
    "samestep.BatchLoss, and divide in its loss, which is exact. Or choose the one count that weighs all "
    "terms, with samestep.Loss(loss * count, count)."
)
_SEVERAL = "adds a mean over counted tokens or labels to a term with another count"
_UNLIKE = "is a mean over counted tokens or labels that each micro-batch scales or builds in its own way"
# Micro-batch 0's count and samples.
_Unit = tuple[float, int]


class Weighting:
    """Lives as long as its Step.

    Attributes:
        asks: The step under way has yet to hear micro-batch 0's count.
    """

    def __init__(self, context: Context) -> None:
        check_node_names()
        self._context = context
        self._has_unit = self.asks = False
        self._last: _Unit | None = None

    def begin(self, call: str, *, asks: bool) -> None:
        self._call, self.asks = call, asks and not self._has_unit and self._last is None
        self._first = self._last

    def ask(self, part: MicroBatch | None = None, means: Means | None = None) -> None:
        """Every process calls it before its first backward, with or without a micro-batch. A joint call."""
        if self.asks:
            self.asks, own = False, None if part is None else _unit(part.number, part.count, means)
            self._first = self._context.group.gather(self._call, own)[0]

    def weigh(self, loss: Term, means: Means | None) -> Term:
        """`loss` counts its samples."""
        if means is None or means.has_others:
            return loss
        count, _, is_number = means.counted[0]
        if self._first is None:
            return (
                loss if not isinstance(count, Tensor) and count == loss.count else loss._replace(count=count)
            )
        if is_number and count == self._first[0]:
            return loss  # A constant, as far as anything shows.
        # CUDA divides by a number through its reciprocal, which is not exact.
        divisor = count.new_full((), self._first[0]) if isinstance(count, Tensor) else self._first[0]
        return loss._replace(count=count * self._first[1] / divisor)

    def conclude(self, rows: Sequence[Row], *, is_whole: bool) -> tuple[dict[int, Term], float]:
        """Refuses weights that were wrong, on every process.

        Returns the losses by micro-batch, and what turns the sum of their counts into a count.
        """
        losses, is_even = {row[0]: Term._make(row[2]) for row in rows}, True
        if not is_whole:
            return losses, 1.0
        # Micro-batches that are all alike cannot be weighted wrongly.
        if len({(samples, loss[1], means) for _, samples, loss, _, means in rows}) > 1:
            is_even = self._check([_outcome(row) for row in rows], losses)
        first, self._first = self._first, None
        if not self._has_unit and any(loss.count for loss in losses.values()):
            self._has_unit = first is None or first[0] == first[1] or not is_even
            self._last = None if self._has_unit else self._unit_to_keep(_outcome(rows[0]))
        if first is None or (is_even and self._last is None):
            return losses, 1.0
        now = self._last or (1, 1)
        return losses, first[0] * now[1] / (first[1] * now[0])

    def state_dict(self) -> dict[str, Any]:
        return {"has_unit": self._has_unit} | ({"last_unit": list(self._last)} if self._last else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._has_unit = bool(state.get("has_unit"))
        last = state.get("last_unit")
        self._last = (float(last[0]), int(last[1])) if last else None

    def _unit_to_keep(self, outcome: Outcome) -> _Unit | None:
        if self._context.device.type == "cpu" or outcome.means is None or outcome.means.counted[0].is_number:
            return None
        return _unit(outcome.number, outcome.samples, outcome.means)

    def _check(self, outcomes: Sequence[Outcome], losses: dict[int, Term]) -> bool:
        """Returns whether the counts are even."""
        counted = [(outcome, outcome.means) for outcome in outcomes if outcome.means is not None]
        is_even = _is_even(counted)
        if not counted or (
            is_even and _all_close([o.loss.count / o.samples for o in outcomes if o.loss.count])
        ):
            return True
        for outcome in outcomes:
            if outcome.means is None and outcome.loss.value == 0:  # What code returns where nothing counts.
                losses[outcome.number] = outcome.loss._replace(count=0)
        weighed = [(outcome, means) for outcome, means in counted if outcome.loss.count]
        if any(m.has_others or not _all_close([each.count for each in m.counted]) for _, m in counted):
            fault = _SEVERAL
        elif (
            any(outcome.means is None and losses[outcome.number].count for outcome in outcomes)
            or not all(
                map(_all_close, zip(*([each.factor for each in m.counted] for _, m in weighed), strict=False))
            )
            or not _all_close([outcome.loss.count / means.counted[0].count for outcome, means in weighed])
        ):
            fault = _UNLIKE
        else:
            return is_even
        shown = "; ".join(
            f"micro-batch {outcome.number} has {' and '.join(f'{m.count:g}' for m in means.counted[:4])} "
            f"in {outcome.samples} sample(s)"
            for outcome, means in counted[:4]
        )
        self._context.promise.refuse("mixed-means", _MIXED.format(fault, shown))
        return is_even


def _unit(number: int, samples: int, means: Means | None) -> _Unit | None:
    if number != 0 or means is None or means.has_others:
        return None
    return (count, samples) if 0 < (count := float(means.counted[0].count)) < math.inf else None


def _outcome(row: Row) -> Outcome:
    number, samples, loss, _, means = row
    return Outcome(
        number, samples, Term(*loss), {}, Means([*map(Mean._make, means[0])], means[1]) if means else None
    )


def _is_even(counted: Sequence[tuple[Outcome, Means]]) -> bool:
    """Whether each term counts as much for every sample, or divides by a constant."""
    for column in zip(*(means.counted for _, means in counted), strict=False):
        is_constant = column[0].is_number and _all_close([mean.count for mean in column])
        shares = [mean.count / outcome.samples for mean, (outcome, _) in zip(column, counted, strict=True)]
        if not (is_constant or _all_close(shares)):
            return False
    return True


def _all_close(numbers: Sequence[Any]) -> bool:
    finite = [number for number in numbers if math.isfinite(number)]  # The step is skipped over the others.
    return not finite or math.isclose(min(finite), max(finite), rel_tol=1e-6)
