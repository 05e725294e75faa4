"""Finds passes that write to weights, and weights that differ between processes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from samestep.diagnose.checks.violations import Violations
from samestep.loading.batch import MicroBatch
from samestep.runtime.devices.checksum import checksums, is_plain_tensor
from samestep.runtime.objects.members import named_globals, own_variables
from samestep.runtime.run import Context
from samestep.step.attempt import Attempt
from samestep.step.dtensors import local
from samestep.step.sharding.model import sharded_of

_WRITTEN = (
    "A pass changes the parameter {}, so micro-batches see other weights on one number of processes than on "
    "another. Make that change between steps, on every process."
)
_LOST = (
    "A pass changes the parameter {} of a sharded block. The change is lost when the block returns, and its "
    "backward sees the old values. Make that change between steps, on every process."
)
_DIFFERENT = (
    "The processes start a step with other values for {}. Build and change it alike on every process. If an "
    "optimizer of your own trains it, that sees one process's gradients: put it in the model, and give Step "
    "that optimizer too."
)


class ParameterReport(NamedTuple):
    at_start: dict[str, int]
    # For each pass, the checksums of the parameters that are not as at the start.
    written: list[dict[str, int]]


class ParameterWrites:
    """For one step. A write that leaves every pass the same weights, such as a mask or a clamp, is right.

    Attributes:
        changed_again: A rerun has written other values than the real pass.
    """

    def __init__(self, attempt: Attempt, objects: Mapping[str, Any], violations: Violations) -> None:
        self._attempt, self._violations, self._sharded = attempt, violations, sharded_of(objects["model"])
        self._model: nn.Module = objects["model"]
        self._is_alone = attempt.passes.local_batch.micro_batches == 1
        roots = attempt.passes.setup.outside.roots(attempt.frame)
        functions = [value for value in objects.values() if type(value) is FunctionType]
        loose = chain(roots.items(), *((named_globals(f) | own_variables(f)).items() for f in functions))
        self._loose = {name: value for name, value in loose if type(value) is nn.Parameter}
        self._parameters = self._loose | {
            f"{path}.{name}": parameter
            for path, module in objects.items()
            if issubclass(type(module), nn.Module)
            and not (self._sharded and path.partition(".")[0] == "model")
            for name, parameter in module._parameters.items()
            if parameter is not None and is_plain_tensor(parameter)
        }
        self._at_start = self._then = _checksums(self._parameters)
        self._written: list[dict[str, int]] = []
        self._shards: dict[str, Tensor] = {}
        self.changed_again = False

    @contextmanager
    def around(self, part: MicroBatch | None) -> Iterator[None]:
        with self._around_shards():
            yield
        now = _checksums(self._parameters)
        if part is None:  # Every process runs it once.
            self._then = now
        else:
            self._written.append({name: value for name, value in now.items() if value != self._then[name]})

    @contextmanager
    def kept_as_they_are(self) -> Iterator[None]:
        """Around a rerun."""
        written = {name: self._parameters[name] for each in self._written for name in each}
        copies, before = {name: p.detach().clone() for name, p in written.items()}, _checksums(written)
        try:
            yield
        finally:
            if again := [name for name, value in _checksums(written).items() if value != before[name]]:
                self.changed_again = True
                self._violations.add("parameter-writes", _WRITTEN, [] if self._is_alone else again)
            for name in again:
                written[name].data.copy_(copies[name])

    def untrained(self) -> list[Tensor]:
        return [p for p in self._parameters.values() if p.is_leaf and p not in self._attempt.trained]

    def report(self, of_other_modules: Mapping[str, int]) -> ParameterReport:
        used = {name for name, parameter in self._loose.items() if parameter.grad is not None}
        own = {
            name: value for name, value in self._at_start.items() if name.startswith("model.") or name in used
        }
        return ParameterReport(own | dict(of_other_modules), self._written)

    def conclude(self, reports: Sequence[ParameterReport]) -> dict[str, Tensor]:
        """Returns the parameters that all passes write alike."""
        passes = [each for report in reports for each in report.written]
        names = list(dict.fromkeys(chain(*passes)))
        unequal = [name for name in names if len({each.get(name) for each in passes}) > 1]
        self._violations.add("parameter-writes", _WRITTEN, unequal)
        sums: dict[str, set[int]] = {}
        for name, value in chain.from_iterable(report.at_start.items() for report in reports):
            sums.setdefault(name, set()).add(value)
        self._violations.add(
            "different-weights", _DIFFERENT, [n for n, found in sums.items() if len(found) > 1]
        )
        return {name: self._parameters[name] for name in names if name in self._parameters}

    @contextmanager
    def _around_shards(self) -> Iterator[None]:
        if self._sharded is None:
            yield
            return
        # Once, since a later pass may find a block that was gathered ahead of its use.
        self._shards = self._shards or {f"model.{name}": p for name, p in self._model.named_parameters()}
        before = _checksums(self._shards)
        with self._sharded.watch.edits() as lost:
            yield
        changed = [name for name, value in _checksums(self._shards).items() if value != before[name]]
        self._violations.add("parameter-writes", _WRITTEN, changed)
        self._violations.add("parameter-writes", _LOST, [f"model.{name}" for name in lost])


def written_alike(context: Context, parameters: Mapping[str, Tensor]) -> None:
    """A process that a short batch leaves without a pass has not made the passes' write. A joint call."""
    everyone = context.group.gather("checking passes", _checksums(parameters))
    if names := [name for name in everyone[0] if len({sums.get(name) for sums in everyone}) > 1]:
        context.promise.refuse("parameter-writes", _WRITTEN.format(names[0]))


def _checksums(parameters: Mapping[str, Tensor]) -> dict[str, int]:
    return dict(zip(parameters, checksums(map(local, parameters.values())), strict=True))
