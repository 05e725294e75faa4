"""Tells of each skipped step, and stops a run that skips more than a rare one."""

import math
from collections.abc import Mapping
from typing import Any

from samestep.arguments import whole_number
from samestep.runtime.promise import PromiseError
from samestep.runtime.run import Context
from samestep.step.losses.result import StepResult, losses_of
from samestep.step.passes.passes import Passes

_IN_A_ROW = 50
# Without a scaler, a run may skip this many, and this share of its updates more.
_AT_FIRST, _SHARE = 3, 0.01
_SAMPLES_SHOWN = 256
_LEFT_OUT = (
    "the loop went past micro-batch {} without step.backward, as after `continue` (to leave one out on "
    "purpose, pass it samestep.Loss(0, 0))"
)


class TooManySkips(PromiseError, FloatingPointError):
    pass


class Skips:
    def __init__(self, context: Context, max_skips: int | None) -> None:
        self._context = context
        given = None if max_skips is None else whole_number("max_skips", max_skips, 1)
        self._in_a_row, self._at_first = given or _IN_A_ROW, given or _AT_FIRST
        self._total = 0

    def tell(self, passes: Passes, result: StepResult, *, is_fault: bool) -> bool:
        """Whether the step was skipped, or a part of it. If so, a joint call."""
        batch, left_out = passes.batch, passes.left_out
        if not (result.skipped or left_out):
            return False
        self._total += is_fault or bool(left_out)
        own = {part.number: part.indices[:_SAMPLES_SHOWN].tolist() for part in passes.local_batch.parts}
        parts = {n: each for held in self._context.group.gather("a skip", own) for n, each in held.items()}
        faulty = [n for n, loss in losses_of(result).items() if loss.count and not math.isfinite(loss.value)]
        if left_out and not is_fault:
            what, reason, faulty = "a part of step", _LEFT_OUT.format(left_out[0]), list(left_out)
        else:
            what, reason = "step", str(result.reason)
        samples = [str(index) for number in faulty or sorted(parts) for index in parts.get(number, ())]
        listed = ", ".join(samples[:_SAMPLES_SHOWN]) + " and more" * (len(samples) > _SAMPLES_SHOWN)
        self._latest = f"At step {batch.step}, {reason}. Check those samples and the learning rate"
        if self._context.run.is_main:
            self._context.run.log.warning(
                "samestep: %s %d is skipped, since %s. Samples: %s",
                what,
                batch.step,
                reason,
                listed or "none",
            )
        return True

    def check(self, in_a_row: int, updates: int) -> None:
        """After `tell`."""
        if in_a_row >= self._in_a_row:
            raise FloatingPointError(
                f"{in_a_row} steps in a row were skipped. {self._latest}, or raise Step(max_skips=...)."
            )
        if self._total > self._at_first + _SHARE * updates:
            self._context.promise.refuse(
                "skipped-steps",
                f"{self._total} steps were skipped, beside {updates} updates, so their samples were not "
                f"trained on. {self._latest}.",
                error=TooManySkips,
            )

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self._total} if self._total else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._total = int(state.get("skipped", 0))
