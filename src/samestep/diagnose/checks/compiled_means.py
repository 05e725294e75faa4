"""Finds a mean over counted tokens inside compiled code, where a step cannot read its count."""

import math
from collections.abc import Generator, Sequence

import torch

from samestep.diagnose.checks.reruns import Reruns
from samestep.diagnose.checks.violations import Violations
from samestep.loading.batch import MicroBatch
from samestep.observers import Rerun, Results
from samestep.step.attempt import Attempt
from samestep.step.losses.loss import Term
from samestep.step.losses.means import means_in

_HIDDEN = (
    "Compiled code takes a mean over counted tokens or labels, whose number a step cannot read there, and "
    "the micro-batches hold unequal numbers: {} for each sample. Return samestep.Loss(loss * count, count), "
    "or compute the loss outside the compiled code."
)


class CompiledMeans:
    """Lives as long as its Step. It runs micro-batches again without compiling."""

    def __init__(self) -> None:
        self._has_none = False

    def begin_step(self, attempt: Attempt, violations: Violations) -> "CompiledMeans":
        self._violations, self._is_compiled = violations, attempt.passes.setup.outside.is_compiled
        self._parts = attempt.passes.local_batch.parts if self._is_compiled else []
        self._shares: list[float] = []
        return self

    def see(self, part: MicroBatch, loss: Term) -> None:
        """A real pass's, as the step has weighed it."""
        self._has_none |= self._is_compiled and bool(not loss.is_mean or loss.count != part.count)

    def check(self, reruns: Reruns) -> Generator[Rerun, None, None]:
        for part in self._parts:
            if self._has_none:
                return

            def see(_: Results, loss: Term | None, part: MicroBatch = part) -> None:
                means = means_in(loss.value, part.count) if loss is not None and loss.is_mean else None
                self._has_none = means is None
                if means is not None and not means.counted[0].is_number:
                    self._shares.append(float(means.counted[0].count) / part.count)

            with reruns.leaving_no_trace(), torch.compiler.set_stance("force_eager"):
                yield Rerun(part, see)

    def report(self) -> list[float]:
        self._parts = []
        return self._shares

    def conclude(self, reports: Sequence[list[float]]) -> None:
        shares = [share for report in reports for share in report]
        if shares and not math.isclose(min(shares), max(shares), rel_tol=1e-6):
            self._violations.add("mixed-means", _HIDDEN, [f"from {min(shares):g} to {max(shares):g}"])
