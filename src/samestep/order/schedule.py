"""`Schedule`: a difficulty for each step, with DeepSpeed's arithmetic."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

from samestep.arguments import whole, whole_number
from samestep.order.config import Section

_KEYS = ("min_difficulty", "max_difficulty", "schedule_type", "schedule_config")
# DeepSpeed hands its scheduler the whole of a metric's section, or of the legacy one.
_METRIC_KEYS = ("index_to_sample_path", "index_to_metric_path", "difficulty_type", "clustering_type")
_LEGACY_KEYS = ("enabled", "curriculum_type")
_LOOK_AHEAD = 1024
_FOLLOWED = 10**6
_RAMP_KEYS = ("total_curriculum_step", "difficulty_step", "root_degree")


class Schedule:
    """A whole-number difficulty for each step. Steps count from 1 here, as in DeepSpeed.

    Build one with `linear`, `root`, `discrete`, `custom` or `from_config`. A difficulty that reaches
    `maximum` stays there.
    """

    minimum: int
    maximum: int

    @staticmethod
    def linear(minimum: int, maximum: int, *, steps: int, multiple_of: int = 1) -> "Schedule":
        """From `minimum` to `maximum` over `steps` steps, rounded down to a multiple."""
        return Schedule.root(minimum, maximum, steps=steps, degree=1, multiple_of=multiple_of)

    @staticmethod
    def root(
        minimum: int, maximum: int, *, steps: int, degree: float = 2, multiple_of: int = 1
    ) -> "Schedule":
        """As `linear`, along `(step / steps) ** (1 / degree)`, which rises fast at first."""
        limits = _limits(("minimum", "maximum"), minimum, maximum)
        steps, multiple_of = whole("steps", steps, 1), whole("multiple_of", multiple_of, 1)
        return _Ramp(*limits, steps, multiple_of, _degree("degree", degree))

    @staticmethod
    def discrete(difficulties: Sequence[int], *, until: Sequence[int]) -> "Schedule":
        """`difficulties[i]` up to and including step `until[i]`, and then the last."""
        section = Section({"difficulties": list(difficulties), "until": list(until)})
        levels, ends = _stages(section, "difficulties", "until")
        return _Discrete(min(levels), max(levels), levels, ends)

    @staticmethod
    def custom(function: Callable[[int], int], *, minimum: int, maximum: int) -> "Schedule":
        """`function(step)`, which must depend on the step alone. It is called once for every step so far."""
        return _Custom(*_limits(("minimum", "maximum"), minimum, maximum), function)

    @staticmethod
    def from_config(config: Mapping[str, Any], custom: Callable[[int], int] | None = None) -> "Schedule":
        """From the dict that DeepSpeed's curriculum scheduler takes. `custom` serves the type "custom"."""
        return read_schedule(Section(config), custom)

    def difficulty(self, step: int) -> int:
        """The difficulty at this step. The first is step 1, so a batch's is `difficulty(batch.step + 1)`."""
        return self._at(whole_number("The schedule's step", step, 1))

    def _at(self, step: int) -> int:
        raise NotImplementedError

    def _next_change(self, step: int) -> float:
        """The next step at which the difficulty may change, or infinity."""
        raise NotImplementedError

    def _levels(self, limit: int) -> list[int]:
        """Every difficulty that it can give, or more than `limit` of them."""
        levels, step = list[int](), 1.0
        while step < math.inf and len(levels) <= limit:
            levels.append(self._at(int(step)))
            step = self._next_change(int(step))
        return levels

    def _settles(self) -> int:
        """The step from which the difficulty stays as it is."""
        raise NotImplementedError

    def _lowest(self) -> tuple[int, int]:
        """The step and value of the lowest difficulty that is known before training."""
        return 1, self._at(1)


class _Ramp(Schedule):
    def __init__(self, minimum: int, maximum: int, steps: int, multiple: int, degree: float) -> None:
        self.minimum, self.maximum = minimum, maximum
        self._steps, self._multiple, self._degree = steps, multiple, degree
        self._least = -(-minimum // multiple) * multiple

    def _at(self, step: int) -> int:
        try:
            # In doubles and in this order, to round as DeepSpeed does.
            progress = (step / self._steps) ** (1.0 / self._degree)
            value: int = math.floor(progress * (self.maximum - self.minimum) + self.minimum)
        except OverflowError:
            return self.maximum
        return min(self.maximum, max(value - value % self._multiple, self._least))

    def _next_change(self, step: int) -> float:
        level, reach = self._at(step), 1
        if level == self.maximum:
            return math.inf
        while self._at(step + reach) == level:
            reach *= 2
            if reach > 2**60:
                return math.inf
        return step + bisect_left(range(step, step + reach), level + 1, key=self._at)

    def _settles(self) -> int:
        return 1 + bisect_left(range(1, 2**60), self._at(2**60), key=self._at)

    def __repr__(self) -> str:
        return (
            f"Schedule.root({self.minimum}, {self.maximum}, steps={self._steps}, "
            f"degree={self._degree}, multiple_of={self._multiple})"
        )


class _Discrete(Schedule):
    def __init__(self, minimum: int, maximum: int, levels: list[int], ends: list[int]) -> None:
        self.minimum, self.maximum = minimum, maximum
        last = next((place for place, level in enumerate(levels) if level >= maximum), len(levels) - 1)
        self._stages, self._ends = levels[: last + 1], ends[:last]

    def _at(self, step: int) -> int:
        return self._stages[bisect_left(self._ends, step)]

    def _next_change(self, step: int) -> float:
        stage = bisect_left(self._ends, step)
        return self._ends[stage] + 1 if stage < len(self._ends) else math.inf

    def _lowest(self) -> tuple[int, int]:
        stage = self._stages.index(min(self._stages))
        return [0, *self._ends][stage] + 1, self._stages[stage]

    def _settles(self) -> int:
        return [0, *self._ends][-1] + 1

    def __repr__(self) -> str:
        return f"Schedule.discrete({self._stages}, until={self._ends})"


class _Custom(Schedule):
    """Remembers the steps at which the function changed, as far as it has been asked."""

    def __init__(self, minimum: int, maximum: int, function: Callable[[int], int]) -> None:
        self.minimum, self.maximum = minimum, maximum
        self._function = function
        self._stages, self._ends, self._known = [self._call(1)], list[int](), 1

    def _call(self, step: int) -> int:
        name = f"The custom schedule's difficulty at step {step}"
        return min(self.maximum, whole(name, self._function(step), self.minimum))

    def _advance(self) -> bool:
        """Learn one more step, unless the maximum has been reached."""
        if self._stages[-1] == self.maximum:
            return False
        if (level := self._call(self._known + 1)) != self._stages[-1]:
            self._stages.append(level)
            self._ends.append(self._known)
        self._known += 1
        return True

    def _at(self, step: int) -> int:
        while self._known < step and self._advance():
            pass
        return self._stages[bisect_left(self._ends, step)]

    def _next_change(self, step: int) -> float:
        if self._at(step) == self.maximum:
            return math.inf
        # It looks only as far as a fixed step, so the answer does not depend on what was asked before.
        horizon = -(-step // _LOOK_AHEAD) * _LOOK_AHEAD
        self._at(horizon)
        stage = bisect_left(self._ends, step)
        return min([horizon, *self._ends[stage : stage + 1]]) + 1

    def _levels(self, limit: int) -> list[int]:
        return list(range(self.minimum, self.maximum + 1)[: limit + 1])

    def _settles(self) -> int:
        self._at(_FOLLOWED)  # It may never reach its maximum.
        return [0, *self._ends][-1] + 1

    def __repr__(self) -> str:
        early = [self._at(step) for step in (1, 10, 100, 1000)]
        return f"Schedule.custom(minimum={self.minimum}, maximum={self.maximum}, at powers of ten {early})"


def read_schedule(section: Section, custom: Callable[[int], int] | None) -> Schedule:
    section.allow(*_KEYS, *_METRIC_KEYS, *_LEGACY_KEYS)
    names = section.name("min_difficulty"), section.name("max_difficulty")
    limits = _limits(names, section.require("min_difficulty"), section.require("max_difficulty"))
    kind = section.choice("schedule_type", ("fixed_linear", "fixed_root", "fixed_discrete", "custom"))
    if kind == "custom":
        if custom is None:
            raise ValueError(
                f"{section.name('schedule_type')} is 'custom', so it needs a function of the step. Pass "
                "custom=f to Schedule.from_config, or custom={metric: f} to Curriculum.from_config."
            )
        return _Custom(*limits, custom)
    details = section.section("schedule_config").allow(*_RAMP_KEYS, "difficulty", "max_step")
    if kind == "fixed_discrete":
        return _Discrete(*limits, *_stages(details, "difficulty", "max_step"))
    degree = 1 if kind == "fixed_linear" else details.require("root_degree")
    steps, multiple = details.whole("total_curriculum_step", 1), details.whole("difficulty_step", 1)
    return _Ramp(*limits, steps, multiple, _degree(details.name("root_degree"), degree))


def _limits(names: tuple[str, str], minimum: object, maximum: object) -> tuple[int, int]:
    low, high = whole(names[0], minimum), whole(names[1], maximum)
    if low > high:
        raise ValueError(f"{names[0]} is {low}, above {names[1]}, which is {high}.")
    return low, high


def _degree(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def _stages(section: Section, levels_key: str, ends_key: str) -> tuple[list[int], list[int]]:
    levels, ends = section.wholes(levels_key), section.wholes(ends_key)
    if len(levels) != len(ends) + 1:
        raise ValueError(
            f"{section.name(ends_key)} has {len(ends)} values and {section.name(levels_key)} has "
            f"{len(levels)}. Give a last step for every difficulty but the final one."
        )
    if any(earlier >= later for earlier, later in pairwise([0, *ends])):
        raise ValueError(f"{section.name(ends_key)} must rise, from 1 up, and it is {ends}.")
    return levels, ends
