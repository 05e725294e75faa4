"""Looks for whatever a pass changes or uses outside the rules: in a Step's first steps, and rarely later."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_module_registration_hook

from samestep.loading.batch import MicroBatch
from samestep.loading.transfer import map_tensors
from samestep.runtime.checksum import checksums
from samestep.runtime.hidden.holders import Holder, holders_among, loop_body
from samestep.runtime.hidden.marks import is_plain_tensor
from samestep.runtime.hidden.watch import StateWatch
from samestep.runtime.reach import reachable, variables_of_frame
from samestep.runtime.run import Context
from samestep.runtime.streams import generator_states
from samestep.step.passes import breaches, lost_writes
from samestep.step.passes.buffers import Buffers, Place
from samestep.step.passes.collectives import noticing_collectives
from samestep.step.passes.graph import is_compiled
from samestep.step.passes.loss import Term
from samestep.step.passes.outside import PREFIX, Outside
from samestep.step.passes.packed_rows import attends_across, takes_packed_rows
from samestep.step.passes.token_means import are_uneven, token_weights

FIRST_STEPS = 4
# Later looks start at these steps, and then at each multiple of the last. State shows over a few in a row.
LATER_LOOKS, STEPS_A_LOOK = (16, 64, 256, 1024), 3
# No one types a seed this large.
_ENTROPY_FROM = 2**40

Wording = Callable[[Sequence[str]], str]


class _Report(NamedTuple):
    """One process's part in a step's findings."""

    found: dict[Wording, list[str]]
    writes: list[lost_writes.Writes]
    weights: list[tuple[int, list[float]]]
    # Values that must be equal wherever they have one shape.
    marks: dict[str, tuple[object, object]]
    weights_at_start: dict[str, tuple[object, object]]


class PassWatch:
    """Lives as long as its Step.

    Attributes:
        expected: After a load, the marks that the checkpoint has for what it could not restore.
    """

    def __init__(self, context: Context, model: nn.Module, buffers: Buffers, loss_fn: object) -> None:
        self._context, self._model, self._buffers, self._loss_fn = context, model, buffers, loss_fn
        self.outside = Outside(buffers)
        self.expected: dict[str, Any] = {}
        self._compiled = context.settings.mode == "graph" or is_compiled(loss_fn)
        self._frame: FrameType | None = None
        self._objects: dict[str, Any] = {}
        self._told: set[tuple[Wording, str]] = set()
        self._steps = 0
        self.look_around()
        self._passes, self._loss = (StateWatch(traces=not self._compiled) for _ in range(2))
        self._put_away()

    def start_again(self) -> None:
        self._steps = 0

    def begin(self, step: int, frame: FrameType | None, *, ddp: bool) -> bool:
        """Whether this step is watched. All processes say the same. `frame` runs the user's own loop."""
        self._steps += 1
        if self._steps == FIRST_STEPS + 1:
            self.outside.end_trial()
        if self._steps > FIRST_STEPS and not _is_look(step):
            return False
        self._frame, self._ddp = frame, ddp
        self._report = _Report({}, [], [], {}, {})
        self.look_around()
        if self._steps <= FIRST_STEPS:
            self.outside.put_on_trial()
        return True

    def look_around(self) -> None:
        roots = {"loss_fn": self._loss_fn} if self._frame is None else variables_of_frame(self._frame)
        objects = reachable({"model": self._model, **{k: v for k, v in roots.items() if k != "model"}})
        self._compiled |= any(map(is_compiled, objects.values()))
        self.outside.find(objects)
        known = set(map(id, objects.values()))
        strays = [module for module in self.outside.ran if id(module) not in known]
        inner = {id(child) for module in strays for child in module.children()}
        outermost = {f"a {type(module).__name__}": module for module in strays if id(module) not in inner}
        self._objects = objects | reachable(outermost)

    def note_start(self) -> None:
        """The weights and buffers that the passes from here on start from."""
        modules = {path: m for path, m in self._objects.items() if issubclass(type(m), nn.Module)}
        self._parameters = {
            f"{path}.{name}": parameter
            for path, module in modules.items()
            for name, parameter in module._parameters.items()
            if parameter is not None and is_plain_tensor(parameter)
        }
        self._parameters |= {
            name: value
            for holder in holders_among(
                {path: f for path, f in self._objects.items() if type(f) is FunctionType}
            )
            for name, value in holder.values().items()
            if type(value) is nn.Parameter and is_plain_tensor(value)
        }
        self._weights, self._start = checksums(self._parameters.values()), lost_writes.contents(self._buffers)

    def check_parameters(self) -> None:
        pairs = zip(self._parameters, self._weights, checksums(self._parameters.values()), strict=True)
        self.find(breaches.parameters, [name for name, then, now in pairs if then != now])

    @contextmanager
    def over(self, part: MicroBatch | None) -> Iterator[None]:
        """Enclose a micro-batch's pass, with the undoing of its buffers, or else the loss of a BatchLoss."""
        self.look_around()
        self._built: tuple[str, bytes] | None = None
        self._sizes = () if part is None else _sizes(part.data)
        managed = set(map(id, self._buffers.modules.values()))
        more = [
            Holder(f"{path}.", lambda module=module: dict(module._buffers.items()), None, None)  # type: ignore[misc]
            for path, module in self._objects.items()
            if issubclass(type(module), nn.Module) and id(module) not in managed
        ]
        if self._frame is not None and (body := loop_body(self._frame)) is not None:
            more.append(body)
        with ExitStack() as watching:
            watching.enter_context(
                (self._loss if part is None else self._passes).call(self._objects, self._sizes, more)
            )
            if self._compiled:
                self.outside.ran.update(self.outside.modules.values())
            else:
                watching.enter_context(register_module_forward_pre_hook(self._on_module))
                watching.enter_context(register_module_module_registration_hook(self._on_new_module))
                for module in filter(takes_packed_rows, self._buffers.own.values()):
                    watching.enter_context(module.register_forward_pre_hook(self._on_rows, with_kwargs=True))
            if not self._ddp:
                watching.enter_context(noticing_collectives(self._on_collective, compiled=self._compiled))
            yield

    def after_forward(self, part: MicroBatch, loss: Term | None) -> None:
        if loss is not None and loss.is_mean and isinstance(loss.value, Tensor):
            self._report.weights.append((loss.count, token_weights(loss.value, part.data)))
        if (seed := torch.initial_seed()) >= _ENTROPY_FROM and not torch.equal(
            torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state()
        ):
            self.find(breaches.entropy, [""])
        if self._built is not None and self._built[1] != generator_states(self._context.device):
            self.find(breaches.built_late, [self._built[0]])

    def see_buffers(self, part: MicroBatch | None) -> None:
        """Call it while they are as the pass left them."""
        now = lost_writes.contents(self._buffers)
        self.outside.changed(
            {place[0] for place, content in now.items() if content != self._start.get(place)}
        )
        if part is not None:
            self._report.writes.append(
                lost_writes.writes(self._buffers, self._start, now, self._sizes, part.count)
            )

    def find(self, wording: Wording, names: Sequence[str]) -> None:
        self._report.found.setdefault(wording, []).extend(names)

    def marks(self) -> dict[str, tuple[object, object]]:
        """Of what passes use, and neither the model nor a checkpoint holds."""
        settled = {path: (mark.size, mark.content) for path, mark in self._passes.settled().items()}
        return {path: mark for path, mark in settled.items() if path not in self._passes.carried}

    def conclude(self) -> None:
        """Tell what any process found. A joint call."""
        self.check_parameters()
        self.find(breaches.carried, self._passes.carried)
        self.find(breaches.unsaved, self._loss.carried)
        self.find(breaches.generators, self._passes.generators + self._loss.generators)
        marks = self.marks()
        restored = {path: (*self.expected.pop(path),) for path in marks.keys() & self.expected.keys()}
        self.find(breaches.not_restored, _differing([marks, restored]))
        marks |= {name: ((), mark) for name, mark in self.outside.marks(running_only=True).items()}
        reports = self._context.group.gather(
            "watching passes", self._report._replace(marks=marks, weights_at_start=self._weights_in_use())
        )
        self._put_away()
        found: dict[Wording, list[str]] = {}
        for wording, names in chain.from_iterable(report.found.items() for report in reports):
            found.setdefault(wording, []).extend(names)
        found[breaches.differing] = _differing([report.marks for report in reports])
        found[breaches.differing_weights] = _differing([report.weights_at_start for report in reports])
        writes = [each for report in reports for each in report.writes]
        found[breaches.lost_writes] = list(map(_shown, lost_writes.lost(self._buffers, writes)))
        found[breaches.token_means] = [""] * are_uneven(each for report in reports for each in report.weights)
        for wording, names in found.items():
            self._tell(wording, names)

    def _weights_in_use(self) -> dict[str, tuple[object, object]]:
        """The model's, and single parameters that a gradient has reached. Other modules have marks."""
        return {
            name: ((), checksum)
            for (name, parameter), checksum in zip(self._parameters.items(), self._weights, strict=True)
            if name.startswith("model.") or ("." not in name and parameter.grad is not None)
        }

    def _tell(self, wording: Wording, names: Sequence[str]) -> None:
        cause = breaches.carried if wording is breaches.differing else wording  # One follows from the other.
        if new := [name for name in dict.fromkeys(names) if (cause, name) not in self._told]:
            self._context.promise.breach("pass-state", wording(new))
            self._told.update((cause, name) for name in new)

    def _put_away(self) -> None:
        self._frame, self._objects, self._parameters = None, {}, {}
        self.outside.forget()

    def _on_module(self, module: nn.Module, _: object) -> None:
        if not torch.compiler.is_compiling() and type(module).__hash__ is not None:
            self.outside.ran.add(module)

    def _on_new_module(self, parent: nn.Module, name: str, module: nn.Module | None) -> None:
        """Its initialisation has drawn from the pass's stream, which matters if more is drawn after it."""
        paths = {id(value): path for path, value in self._objects.items()}
        if (
            id(parent) in paths
            and id(module) not in paths
            and module is not None
            and list(module.parameters())
        ):
            self._built = f"{paths[id(parent)]}.{name}", generator_states(self._context.device)

    def _on_rows(self, module: nn.Module, _: object, arguments: Mapping[str, Any]) -> None:
        if attends_across(module, arguments):
            self.find(breaches.packed_rows, [""])

    def _on_collective(self, place: str) -> None:
        self.find(breaches.collectives, [place])
        self._tell(breaches.collectives, [place])


def _is_look(step: int) -> bool:
    return step % LATER_LOOKS[-1] < STEPS_A_LOOK or any(0 <= step - at < STEPS_A_LOOK for at in LATER_LOOKS)


def _sizes(data: Any) -> tuple[int, ...]:
    sizes: list[int] = []

    def note(leaf: Any) -> Any:
        sizes.extend(leaf.shape if is_plain_tensor(leaf) else ())
        return leaf

    map_tensors(data, note)
    return tuple(sizes)


def _differing(marks: Sequence[Mapping[str, tuple[object, object]]]) -> list[str]:
    seen: dict[tuple[str, object], set[object]] = {}
    for path, (shape, content) in chain.from_iterable(each.items() for each in marks):
        seen.setdefault((path, shape), set()).add(content)
    return [path for (path, _), contents in seen.items() if len(contents) > 1]


def _shown(place: Place) -> str:
    module, key = place
    return (
        f"{module.removeprefix(PREFIX)}.{key}"
        if module.startswith(PREFIX)
        else f"model.{module}.{key}".replace("..", ".")
    )
