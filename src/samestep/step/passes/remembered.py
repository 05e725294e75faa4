"""What passes keep beyond the model's own tensors, for a checkpoint."""

from collections.abc import Mapping
from typing import Any

from samestep.step.passes import breaches
from samestep.step.passes.buffers import Buffers, Changes
from samestep.step.passes.outside import PREFIX
from samestep.step.passes.watch import PassWatch


class Remembered:
    """Entangled attributes and outside modules' buffers are restored. The rest can only be compared."""

    def __init__(self, buffers: Buffers, watch: PassWatch) -> None:
        self._buffers, self._watch = buffers, watch
        # A loaded state, until a step shows which modules the user's own loop reaches.
        self._waiting: Mapping[str, Any] = {}
        self._marks_as_built: dict[str, int] = {}
        self._placed: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        if self._waiting:
            return dict(self._waiting)
        buffers = self._buffers
        state: dict[str, dict[Any, Any]] = {
            "attributes": {
                name: {key: own[key] for key in sorted(keys) if key in own}
                for name, keys in sorted(buffers.noted.items())
                for own in [vars(buffers.modules[name])]
            },
            "buffers": {
                place: tensor
                for place, tensor in buffers.present()
                if place[0] in buffers.noted or (place[0] in buffers.shared and place[0] not in buffers.own)
            },
            "values": self._watch.expected | self._watch.marks(),
            "modules": self._watch.outside.marks(running_only=True),
        }
        return {key: part for key, part in state.items() if part}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        watch = self._watch
        self._waiting, self._placed = state, set()
        watch.expected = dict(state.get("values", {}))
        watch.start_again()
        watch.look_around()
        self._place()
        self._marks_as_built = watch.outside.marks(running_only=False) if state.get("modules") else {}

    def settle(self) -> None:
        """At the start of a watched step."""
        if not self._waiting:
            return
        self._place()
        saved, now = self._waiting.get("modules", {}), self._watch.outside.marks(running_only=False)
        # One that has changed since the load may have been restored, and then moved on by the script.
        moving = self._watch.outside.trained_elsewhere()
        untouched = (n for n in now if self._marks_as_built.get(n, None if n in moving else now[n]) == now[n])
        stale = [name for name in untouched if now[name] != saved.get(name, now[name])]
        lost = {name for name, _ in self._waiting.get("buffers", {})}.difference(self._placed)
        self._watch.find(
            breaches.not_restored,
            stale + sorted(n.removeprefix(PREFIX) for n in lost if n.startswith(PREFIX)),
        )
        self._waiting = {}

    def _place(self) -> None:
        buffers, reached = self._buffers, self._watch.outside.modules
        values, attributes = self._waiting.get("buffers", {}), self._waiting.get("attributes", {})
        names = {name for name, _ in values}.difference(self._placed)
        buffers.include({name: reached[name] for name in names if name in reached})
        names.intersection_update(buffers.modules)
        self._placed |= names
        # As the model's own tensors, these were read to the device that they had.
        own = {place: tensor for place, tensor in values.items() if place[0] in names}
        buffers.apply(
            Changes(own, frozenset(), {name: dict(attributes[name]) for name in names & attributes.keys()})
        )
