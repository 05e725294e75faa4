"""Runs a micro-batch again, with whatever passes have changed put back, and compares the bits.

If they are equal, those changes affect nothing: they are caches, tallies or values that are kept for a look.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from io import IOBase
from typing import Any

from torch import Tensor

from samestep.diagnose.checks.checksums import Checksums
from samestep.diagnose.checks.first_difference import Trace
from samestep.diagnose.checks.parameters import ParameterWrites
from samestep.diagnose.checks.undo import but_activations, snapshot_of
from samestep.diagnose.checks.violations import Violations
from samestep.loading.batch import MicroBatch
from samestep.nested import tensors_in
from samestep.observers import GradientListener, Rerun, Results
from samestep.runtime.objects.members import locals_of
from samestep.runtime.objects.snapshot import Change, Snapshot, undo
from samestep.runtime.objects.walk import reachable
from samestep.step.attempt import Attempt
from samestep.step.losses.loss import Term

# Of the changes that are tried one by one, to name those at fault.
_MOST_TRIED = 24
_CARRIED = (
    "Passes change {}, and a micro-batch gives other bits after that change than before it, so the weights "
    "follow the number of processes and change across a resume. Keep such a value in a buffer or a plain "
    "number of a module, or compute it from batch.step between steps. Build a lazy module before Step."
)
_FAR_AHEAD = 1_000_003
_LATER = (
    "Passes count in {}, and a micro-batch gives other bits once that count is high. Its module changes a "
    "list or another object too, so the count cannot go back after each pass. Register it as a buffer."
)
_UNREPEATABLE = (
    "A micro-batch that ran twice gave other bits, first in {}, so no two runs are alike. Look there for a "
    "generator that is seeded from the system or the clock, as by torch.seed() or default_rng(), for an "
    "iterator that a pass advances, or for a kernel from outside PyTorch that adds with atomics, as Liger's "
    "MoE does. Use PyTorch's own form of such a kernel."
)
# A kernel whose threads race may repeat its bits now and then.
_MOST_TRACES = 4
_SECOND_PASS = (
    "When it ran again on the same micro-batch, a BatchLoss gave other bits for {}, so the gradient is not "
    "the loss's. Do not change in the loss what encode uses, draw from the global generators, and use "
    "no kernel that is not deterministic."
)


class History:
    """What the values that passes change were before they did."""

    def __init__(self) -> None:
        self._earliest: dict[Any, Change] = {}
        # As the last step's passes left them.
        self.left: Snapshot | None = None
        # A count may matter only from a threshold on, so its first value stays from check to check.
        self._counts: dict[str, int] = {}

    def begin_step(self) -> None:
        """Whatever the loop has set since the last step is the loop's own."""
        for change in self.left.changes() if self.left else ():
            self._earliest.pop(change.place, None)
            self._counts.pop(change.name, None)

    def with_step(self, changes: Iterable[Change], left: Snapshot, *, only_carried: bool) -> list[Change]:
        """With `only_carried`, those that the step before left too. A loop may set the others anew."""
        carried = list(self._earliest.values())
        for change in changes:
            if type(change.then) is int:
                change = change._replace(then=self._counts.setdefault(change.name, change.then))
            self._earliest.setdefault(change.place, change)
        self.left = left
        return carried if only_carried else list(self._earliest.values())

    def end_check(self) -> None:
        self._earliest, self.left = {}, None


class Reruns:
    """Of this process's last micro-batch in one step."""

    def __init__(
        self, attempt: Attempt, history: History, violations: Violations, parameters: ParameterWrites
    ) -> None:
        self._attempt, self._setup, self._history = attempt, attempt.passes.setup, history
        self._violations, self._parameters = violations, parameters
        parts = attempt.passes.local_batch.parts
        # Of passes that take turns, it is the first that would find the others' values in place of its own.
        self.part = next(iter(parts) if self._setup.ranks.has_met else reversed(parts), None)
        self._objects: dict[str, Any] = {}
        self._start: Snapshot | None = None
        self._before: Snapshot | None = None
        self._data = Snapshot(())
        self._data_objects: dict[str, Any] = {}
        self._real = Checksums()
        self._first_passes: dict[int, dict[str, int]] = {}
        history.begin_step()

    def before_pass(self, part: MicroBatch | None) -> None:
        if self._start is None:
            self._find_new_objects()
            self._start = self._snapshot()
        if self._before is None and part is self.part and part is not None:
            is_only = len(self._attempt.passes.batch) == 1
            if not is_only:
                self._find_new_objects()
            self._before = self._start if is_only else self._snapshot()
            self._attempt.passes.local_batch.lend(part, stays=True)
            # The pass may change its data in place. A copy would lie otherwise in memory, which changes bits.
            self._data_objects = reachable({"data": [part.data]}, services=True, most_items=None)
            self._data = snapshot_of(self._data_objects, whole=True)

    def see(self, part: MicroBatch, results: Results) -> GradientListener | None:
        if "the loss's count" not in results:  # A BatchLoss's, of which there may be two.
            (outputs := Checksums()).see(results)
            now = outputs.read()
            first = self._first_passes.setdefault(part.number, now)
            self._violations.add(
                "pass-state", _SECOND_PASS, [name for name in first if first[name] != now[name]]
            )
        return self._real.see(results) if part is self.part else None

    def after_passes(self) -> None:
        self._changed: list[Change] = []
        if self._start is not None:
            self._find_new_objects()
            is_loop = self._attempt.frame is not None
            self._changed = self._history.with_step(
                self._start.changes(), self._snapshot(), only_carried=is_loop
            )

    def check(self) -> Generator[Rerun, None, bool]:
        """Returns whether the micro-batch gave the same bits."""
        if self._before is None or not self._real.read() or not self._can_be_undone():
            return False
        as_it_was = self._before.changes()
        differing = yield from self.differences(partial(undo, [*as_it_was, *self._changed]))
        if self._parameters.changed_again or differing is None:
            return False
        if not differing:
            counts = self._counts_far_ahead()
            if counts and (yield from self.differences(partial(undo, [*as_it_was, *counts]))):
                self._violations.add("pass-state", _LATER, [count.name for count in counts])
            return True
        if not self._changed or (yield from self.differences(partial(undo, as_it_was))) != []:
            if self._setup.context.settings.deterministic:
                place = yield from self._first_difference(partial(undo, as_it_was))
                self._violations.add("not-repeatable", _UNREPEATABLE, [place or differing[0]])
            return False
        names = []
        # With one change undone, the code may raise, which a sharded model's pass does not survive.
        for change in self._changed[:_MOST_TRIED] if self._attempt.reduction.can_break_off else ():
            if (yield from self.differences(partial(undo, [*as_it_was, change]))):
                names.append(change.name.rstrip("'"))
        self._violations.add("pass-state", _CARRIED, names or [change.name for change in self._changed])
        return False

    def differences(
        self,
        prepare: Callable[[], None] | None = None,
        after_forward: Callable[[Results], None] | None = None,
    ) -> Generator[Rerun, None, list[str] | None]:
        """What differs from the real pass, or None if the rerun did not get to its loss."""
        assert self.part is not None
        checksums = Checksums()

        def see(results: Results, _: Term | None) -> GradientListener:
            if after_forward is not None:
                after_forward(results)
            return checksums.see(results)

        with self.leaving_no_trace():
            self._data.restore()
            if prepare is not None:
                prepare()
            yield Rerun(self.part, see)
        again, real = checksums.read(), self._real.read()
        return [name for name in again if again[name] != real.get(name)] if again else None

    def as_it_was(self) -> None:
        """Put back what has changed since just before the real pass."""
        assert self._before is not None
        self._before.restore()

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        leaves = [*self._parameters.untrained(), *_leaves_in(self.part and self.part.data)]
        with ExitStack() as stack:
            for leaf in leaves:
                stack.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
            stack.enter_context(self._snapshot())
            stack.enter_context(snapshot_of(self._data_objects, earlier=self._data, whole=True))
            stack.enter_context(self._parameters.kept_as_they_are())
            yield

    def _first_difference(self, prepare: Callable[[], None]) -> Generator[Rerun, None, str | None]:
        first = None
        for _ in range(_MOST_TRACES):
            with (trace := Trace(self._setup.buffers.own)).recording():
                yield from self.differences(prepare, trace.end_forward)
            if first is not None and (place := first.first_difference(trace)):
                return place
            first = first or trace
        return None

    def _can_be_undone(self) -> bool:
        """An error in a loop's body cannot be caught, and an iterator there could run out."""
        frame = self._attempt.frame
        iterators = (
            v
            for v in self._objects.values()
            if issubclass(type(v), Iterator) and not issubclass(type(v), IOBase)
        )
        return frame is None or (locals_of(frame) is not None and next(iterators, None) is None)

    def _counts_far_ahead(self) -> list[Change]:
        """Those of modules that follow no rule, since they change more than numbers."""
        tables = {id(vars(module)) for module in self._setup.buffers.modules.values()}
        return [
            change._replace(then=change.now + _FAR_AHEAD)
            for change in (
                self._changed if self._attempt.frame is None and self._setup.outside.is_first else ()
            )
            if change.place[0] in tables and type(change.then) is type(change.now) is int
            if change.now - change.then == len(self._attempt.passes.batch)
        ]

    def _find_new_objects(self) -> None:
        """Keyed generators follow a rule of their own."""
        own = self._setup.streams.own
        known = set(map(id, (*self._objects.values(), *(own.generators.values() if own else ()))))
        for path, value in reachable(but_activations(self._setup.outside.roots(self._attempt.frame))).items():
            if id(value) not in known:
                while path in self._objects:
                    path += "'"
                self._objects[path] = value

    def _snapshot(self) -> Snapshot:
        return snapshot_of(self._objects, self._attempt.frame, self._start or self._history.left)


def _leaves_in(data: Any) -> list[Tensor]:
    return [leaf for leaf in tensors_in(data) if leaf.is_leaf and leaf.requires_grad]
