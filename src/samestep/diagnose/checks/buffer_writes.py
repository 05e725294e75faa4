"""Finds a module's state that needs every micro-batch's writes, where only micro-batch 0's are kept."""

from collections.abc import Collection, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.diagnose.checks.reruns import Reruns
from samestep.diagnose.checks.violations import Violations
from samestep.loading.batch import MicroBatch
from samestep.observers import Rerun
from samestep.runtime.devices.checksum import checksum, is_plain_tensor
from samestep.step.attempt import Attempt
from samestep.step.passes.attributes import InPlace
from samestep.step.passes.buffers import BufferChanges, Place, is_torchs
from samestep.step.passes.outside import PREFIX
from samestep.step.passes.statistics import is_running_statistic

# Of the values that are tried one by one.
_MOST_TRIED = 8
_LOST = (
    "Every micro-batch adds to {}, but only micro-batch 0's write is kept, as DDP keeps rank 0's. A queue, a "
    "centre or a codebook so misses most of the batch. Update it in the loss of a samestep.BatchLoss, which "
    "sees the whole batch, or between steps. A moving average is averaged over the batch if it is a buffer "
    "whose name starts with running_mean."
)


class BufferReport(NamedTuple):
    # For each pass, the checksums of what it wrote.
    written: list[dict[Place, int]]
    # Counts that grew by the micro-batch's samples.
    counts: set[Place]
    # What reruns showed to add up, and to matter.
    needed: set[Place]


class BufferWrites:
    """For one step."""

    def __init__(self, attempt: Attempt, violations: Violations) -> None:
        self._passes, self._buffers, self._violations = (
            attempt.passes,
            attempt.passes.setup.buffers,
            violations,
        )
        self._written: dict[int, dict[Place, int]] = {}
        self._counts: set[Place] = set()
        self._needed: set[Place] = set()
        self._last: tuple[int, BufferChanges] | None = None

    def see(self, part: MicroBatch) -> None:
        """While the state is as the pass's forward left it."""
        written = self._writes(changes := self._passes.changes())
        self._written[part.number] = {place: int(checksum(value)) for place, value in written.items()}
        self._counts |= {p for p, value in written.items() if self._growth(p, value) == part.count}
        if self._last is None or part.number >= self._last[0]:
            self._last = part.number, changes

    def check(self, reruns: Reruns) -> Generator[Rerun, None, None]:
        if self._last is None or not (first := self._writes(left := self._last[1])):
            return
        second: dict[Place, Tensor] = {}
        matters = yield from reruns.differences(
            partial(self._start_from, reruns, left), lambda _: second.update(_tensors(self._passes.changes()))
        )
        growing = [p for p, value in first.items() if p in second and not _same(value, second[p])]
        self._needed |= {place for place in growing if self._is_average(place, first[place], second[place])}

        def from_only(*places: Place) -> Generator[Rerun, None, list[str] | None]:
            return reruns.differences(partial(self._start_from, reruns, _only(left, places)))

        if matters and growing and (yield from from_only(*growing)):
            alone = []
            for place in growing[:_MOST_TRIED] if len(growing) > 1 else ():
                alone += [place] if (yield from from_only(place)) else []
            self._needed.update(alone or growing)

    def report(self) -> BufferReport:
        return BufferReport(list(self._written.values()), self._counts, self._needed)

    def conclude(self, reports: Sequence[BufferReport]) -> None:
        passes = [each for report in reports for each in report.written]
        lost = [
            place
            for place in sorted({place for report in reports for place in report.needed})
            if len({each.get(place) for each in passes}) > 1
            or (len(passes) > 1 and all(place in report.counts for report in reports if report.written))
        ]
        self._violations.add("buffer-writes", _LOST, list(map(_shown, lost)))

    def _start_from(self, reruns: Reruns, changes: BufferChanges) -> None:
        reruns.as_it_was()
        noted = {name: set(keys) for name, keys in self._buffers.noted.items()}
        self._buffers.apply(changes, self._passes.start)
        self._buffers.noted = noted

    def _writes(self, changes: BufferChanges) -> dict[Place, Tensor]:
        """But for counts of calls, running statistics and the buffers of torch's own modules."""
        return {
            place: value
            for place, value in _tensors(changes).items()
            if place not in changes.values
            or not (is_running_statistic(place[1], value) or is_torchs(self._buffers.modules[place[0]]))
            if not _same(value, self._at_start(place)) and self._growth(place, value) != 1
        }

    def _at_start(self, place: Place) -> Tensor | None:
        start = self._passes.start
        if place in start.attributes.tensors:
            return start.attributes.tensors[place][1]
        default = getattr(type(self._buffers.modules[place[0]]), place[1], None)
        return start.values.get(
            place, _tensor(start.attributes.values.get(place[0], {}).get(place[1], default))
        )

    def _growth(self, place: Place, value: Tensor) -> float | None:
        then = self._at_start(place)
        is_number = then is not None and value.numel() == then.numel() == 1 and not value.is_complex()
        return float(value) - float(then) if then is not None and is_number else None

    def _is_average(self, place: Place, first: Tensor, second: Tensor) -> bool:
        """A saved buffer that a second write moves less, and evaluation may use. A tally moves alike."""
        then, is_saved = self._passes.start.values.get(place), self._buffers.persists(place)
        if (
            then is None
            or not is_saved
            or not first.is_floating_point()
            or not then.shape == first.shape == second.shape
        ):
            return False
        moves = (first - then).float().norm(), (second - first).float().norm()
        return bool(0 < moves[1] < moves[0] * 0.9995) and first.dtype.itemsize >= 4


def _tensors(changes: BufferChanges) -> dict[Place, Tensor]:
    attributes = {
        (name, key): _tensor(v) for name, own in changes.attributes.items() for key, v in own.items()
    }
    return {p: v for p, v in (changes.values | attributes).items() if v is not None and is_plain_tensor(v)}


def _tensor(value: Any) -> Tensor | None:
    if isinstance(value, InPlace):
        return value.values
    if isinstance(value, int | float | np.number | np.ndarray) and not isinstance(value, bool):
        return torch.from_numpy(np.array(value, dtype=np.float64))
    return value if isinstance(value, Tensor) else None


def _same(one: Tensor, other: Tensor | None) -> bool:
    return other is not None and one.shape == other.shape and int(checksum(one)) == int(checksum(other))


def _only(changes: BufferChanges, places: Collection[Place]) -> BufferChanges:
    values = {place: value for place, value in changes.values.items() if place in places}
    attributes = {
        name: {key: value for key, value in own.items() if (name, key) in places}
        for name, own in changes.attributes.items()
    }
    return BufferChanges(values, changes.replaced.intersection(places), attributes)


def _shown(place: Place) -> str:
    module, key = place
    owner = module.removeprefix(PREFIX) if module.startswith(PREFIX) else f"model.{module}".rstrip(".")
    return f"{owner}.{key}"
