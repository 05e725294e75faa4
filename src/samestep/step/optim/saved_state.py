"""What a checkpoint keeps of an optimizer that samestep does not know.

Its own `state_dict` may leave attributes out, and torch's `load_state_dict` casts every tensor to its
parameter's type. So those run, for what only they can reach, and an exact copy of all else goes on top.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, optim

from samestep.runtime.objects.tables import ABSENT
from samestep.step.optim.encoding import StateDecoder, StateEncoder
from samestep.step.optim.objects import OptimizerObjects
from samestep.step.optim.updater import group_settings, note, state_of

_Coder = TypeVar("_Coder", StateEncoder, StateDecoder)


class SavedOptimizer:
    def __init__(self, objects: OptimizerObjects) -> None:
        self._objects, self._optimizer = objects, objects.optimizer

    def states(self, live: Mapping[Tensor, Any]) -> dict[Tensor, Any]:
        """By parameter, from the `live` entries of `optimizer.state`."""
        return self._encode_states(self._encoder(), live)

    def rest(self, live: Mapping[Tensor, Any], *, divided: bool) -> tuple[list[Any], dict[str, Any]]:
        """The parameter groups, and everything but them and the `states`."""
        optimizer, encoder = self._optimizer, self._encoder()
        self._encode_states(encoder, live)
        groups = [
            encoder.encode(group_settings(group), ("settings", number))
            for number, group in enumerate(optimizer.param_groups)
        ]
        rest: dict[str, Any] = {"attributes": encoder.attributes(optimizer, ("optimizer",))}
        others = {
            key: value for key, value in state_of(self._optimizer).items() if not isinstance(key, Tensor)
        }
        rest["state"] = encoder.encode(others, ("other state",))
        unsaved = encoder.unsaved
        if divided:
            unsaved += self._tensors_without_owner()
        elif (own := self._own_state(live)) is not None:
            rest |= {"own": own, "needs_own": bool(unsaved)}
            unsaved = []
        if unsaved:
            way_out = "Drop shard_optimizer=True" if divided else "Return it from state_dict, as plain values"
            note(
                f"{type(optimizer).__name__} holds {unsaved[0]}, which no checkpoint can hold, so a resumed "
                f"run may differ. {way_out}, or keep it in optimizer.state as tensors and numbers.",
                "lost-state",
            )
        return groups, rest

    def load(
        self, states: Mapping[Tensor, Any], groups: list[Any], rest: Mapping[str, Any], fresh: Collection[str]
    ) -> None:
        """`states` has None for a parameter that had none."""
        optimizer = self._optimizer
        if "own" in rest and not fresh:
            self._load_own(states, rest)
        decoder, live = (
            self._knowing(StateDecoder(self._objects, self._device(), fresh)),
            state_of(self._optimizer),
        )
        for parameter, name in self._named(states):
            if states[parameter] is None:
                live.pop(parameter, None)
            else:
                live[parameter] = decoder.decode(
                    states[parameter], live.get(parameter, ABSENT), ("state", name)
                )
        for number, (group, saved) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
            group.update(decoder.decode(saved, group_settings(group), ("settings", number)))
        decoder.attributes(rest["attributes"], optimizer, ("optimizer",))
        others = {key: live.pop(key) for key in list(live) if not isinstance(key, Tensor)}
        live.update(decoder.decode(rest["state"], others, ("other state",)))

    def _own_state(self, live: Mapping[Tensor, Any]) -> Any:
        """None unless it has methods of its own for that, which work and give what can be saved."""
        kind = type(self._optimizer)
        if all(
            getattr(kind, name) is getattr(optim.Optimizer, name)
            for name in ("state_dict", "load_state_dict")
        ):
            return None
        try:
            own = self._optimizer.state_dict()
        except Exception:  # A loop that never calls it trains all the same.
            return None
        encoder = StateEncoder(self._objects, self._device())
        # Other processes write the tensors of `states`, so this only refers to them.
        for parameter, name in self._named(live):
            for key, value in live[parameter].items() if isinstance(live[parameter], dict) else ():
                if isinstance(value, Tensor) and isinstance(key, str):
                    encoder.know(value, ("state", name, key))
        encoded = encoder.encode(own, ("own",))
        return None if encoder.unsaved else encoded

    def _load_own(self, states: Mapping[Tensor, Any], rest: Mapping[str, Any]) -> None:
        decoder = StateDecoder(self._objects, self._device(), ())
        # torch replaces these two, which a wrapper and its inner optimizer often share.
        shared = [
            (vars(optimizer), name, vars(optimizer)[name])
            for optimizer in self._objects.optimizers
            for name in ("state", "param_groups")
            if name in vars(optimizer)
        ]
        try:
            for parameter, name in self._named(states):
                decoder.decode(states[parameter], ABSENT, ("state", name))
            self._optimizer.load_state_dict(decoder.decode(rest["own"], ABSENT, ("own",)))
        except Exception:
            if rest["needs_own"]:
                raise
        finally:
            for holder, name, before in shared:
                if name == "state" and holder[name] is not before and isinstance(before, dict):
                    before.update(holder[name])
                holder[name] = before

    def _knowing(self, coder: _Coder) -> _Coder:
        """Tells it what is saved apart, and only referred to from elsewhere."""
        coder.know(self._optimizer, ("optimizer",))
        coder.know(state_of(self._optimizer), ("state",))
        coder.know(groups := self._optimizer.param_groups, ("groups",))
        for number, group in enumerate(groups):
            coder.know(group, ("groups", number))
            coder.know(group["params"], ("groups", number, "params"))
        return coder

    def _encoder(self) -> StateEncoder:
        return self._knowing(StateEncoder(self._objects, self._device()))

    def _encode_states(self, encoder: StateEncoder, live: Mapping[Tensor, Any]) -> dict[Tensor, Any]:
        return {p: encoder.encode(live[p], ("state", name)) for p, name in self._named(live)}

    def _tensors_without_owner(self) -> list[str]:
        """Under `shard_optimizer=True`, only a parameter's own entry is taken from its owner."""
        parameters = set(self._objects.model.parameters())
        return [
            f"a tensor in {path[0]}"
            for path, value in self._objects.walk()
            if isinstance(value, Tensor) and value.dim() and value not in parameters and path[0] != "state"
        ]

    def _named(self, parameters: Collection[Tensor]) -> list[tuple[Tensor, str]]:
        """In the model's order, which unlike the order of first updates is the same after a resume."""
        return [(p, name) for name, p in self._objects.model.named_parameters() if p in parameters]

    def _device(self) -> torch.device:
        return next(self._objects.model.parameters()).device
