"""What a `Loader` asks of whatever chooses the samples of a map-style dataset."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from samestep.arguments import whole_number
from samestep.order.permutation import Indices
from samestep.order.plan import Plan

_COUNTERS = ("step", "epoch", "epoch_step", "epoch_samples")


class Position(NamedTuple):
    step: int = 0
    epoch: int = 0
    # The step at which that epoch began, and the samples that earlier epochs held.
    epoch_step: int = 0
    epoch_samples: int = 0
    # Names what that epoch holds, where the seed alone does not decide it. Empty until the epoch is begun.
    fingerprint: str = ""
    # Whatever else it takes to go on from here, which may differ between processes.
    detail: Any = None

    def saved(self) -> dict[str, Any]:
        counters = dict(zip(_COUNTERS, self, strict=False))
        return {**counters, "mark": self.fingerprint} if self.fingerprint else counters

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "Position":
        step, epoch, began, samples = (whole_number(key, state.get(key, 0), 0) for key in _COUNTERS)
        return cls(step, epoch, began, samples, str(state.get("mark", "")))


class Draw(NamedTuple):
    # One for each micro-batch that was asked for.
    parts: list[Indices]
    # Over all micro-batches.
    size: int
    epoch: int
    # The run's samples, this step's included.
    consumed: int
    after: Position


class Order(Protocol):
    def steps_per_epoch(self) -> int: ...

    def seek(self, position: Position) -> float:
        """Get ready to draw from this position on. Returns the first step that is then out of reach."""

    def draw(self, step: int, numbers: range) -> Draw: ...

    def save(self, position: Position) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> Position: ...


class Planned:
    """A plan as an order. Every step is in reach, and the step alone is the position."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def steps_per_epoch(self) -> int:
        return self.plan.steps_per_epoch

    def seek(self, position: Position) -> float:
        return math.inf

    def draw(self, step: int, numbers: range) -> Draw:
        plan = self.plan
        epoch, consumed = step // plan.steps_per_epoch, plan._samples_before(step + 1)
        return Draw(plan._parts(step, numbers), plan._size(step), epoch, consumed, self._at(step + 1))

    def save(self, position: Position) -> dict[str, Any]:
        return {"step": position.step}

    def restore(self, state: Mapping[str, Any]) -> Position:
        return self._at(whole_number("step", state["step"], 0))

    def _at(self, step: int) -> Position:
        epoch, step_in_epoch = divmod(step, self.plan.steps_per_epoch)
        return Position(step, epoch, step - step_in_epoch)
