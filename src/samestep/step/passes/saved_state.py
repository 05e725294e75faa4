"""What passes keep beyond the model's own tensors, for a checkpoint."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from torch import nn

from samestep.runtime.objects.walk import reachable
from samestep.runtime.promise import Promise
from samestep.step.passes.attributes import can_travel
from samestep.step.passes.buffers import BufferChanges, Buffers
from samestep.step.passes.outside import PREFIX, OutsideModules


class SavedPassState:
    """Modules' attributes, and the buffers of modules outside the model."""

    def __init__(self, buffers: Buffers, outside: OutsideModules) -> None:
        self._buffers, self._outside = buffers, outside
        # What is left of a loaded state, until a step shows which modules the user's own loop reaches.
        self._attributes: dict[str, Any] = {}
        self._values: dict[tuple[str, str], Any] = {}

    def state_dict(self) -> dict[str, Any]:
        buffers = self._buffers
        attributes = {
            name: {key: own[key] for key in sorted(keys) if key in own and can_travel(own[key])}
            for name, keys in sorted(buffers.noted.items())
            for own in [vars(buffers.modules[name])]
        }
        values = {
            place: tensor
            for place, tensor in buffers.present()
            if place[0] in buffers.noted or (place[0] in buffers.shared and place[0] not in buffers.own)
        }
        state = {"attributes": attributes | self._attributes, "buffers": values | self._values}
        return {key: part for key, part in state.items() if part}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        outside = self._outside
        self._attributes, self._values = dict(state.get("attributes", {})), dict(state.get("buffers", {}))
        outside.start_again()
        if self._waiting():
            self._place(outside.modules(reachable(outside.roots(None), services=True)))

    def settle(self, reached: Mapping[str, nn.Module], promise: Promise) -> None:
        """At the start of a step."""
        if not (self._attributes or self._values):
            return
        self._place(reached)
        if lost := sorted(name.removeprefix(PREFIX) for name in self._waiting() if name.startswith(PREFIX)):
            promise.note(
                "lost-state",
                f"The checkpoint has state that passes wrote to {lost[0]}, and they now reach no module of "
                "that name. Give it the name that it had.",
            )
        self._attributes, self._values = {}, {}

    def _waiting(self) -> set[str]:
        return {*self._attributes, *(name for name, _ in self._values)}

    def _place(self, reached: Mapping[str, nn.Module]) -> None:
        buffers, names = self._buffers, self._waiting()
        buffers.include({name: reached[name] for name in names if name in reached})
        names.intersection_update(buffers.modules)
        # As the model's own tensors, these were read to the device that they had.
        values = {place: self._values.pop(place) for place in list(self._values) if place[0] in names}
        attributes = {name: self._attributes.pop(name) for name in names & self._attributes.keys()}
        buffers.apply(BufferChanges(values, frozenset(), attributes))


class JoinedState:
    """The parts of a Step that each save some entries of one dict."""

    def __init__(self, *lists: Sequence[Any]) -> None:
        self._lists = lists

    def state_dict(self) -> dict[str, Any]:
        return {key: value for part in chain(*self._lists) for key, value in part.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for part in chain(*self._lists):
            part.load_state_dict(state)
