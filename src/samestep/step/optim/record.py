"""What a checkpoint keeps of an optimizer that samestep does not know.

Its own `state_dict` may leave attributes out, and torch's `load_state_dict` casts every tensor to its
parameter's type. So those run, for what only they can reach, and an exact copy of all else goes on top.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from samestep.step.optim.internals import Belongings
from samestep.step.optim.snapshot import MISSING, Describer, Restorer
from samestep.step.optim.updater import group_settings, note


class Record:
    def __init__(self, belongings: Belongings) -> None:
        self._belongings, self._optimizer = belongings, belongings.optimizer

    def states(self, live: Mapping[Tensor, Any]) -> dict[Tensor, Any]:
        """By parameter, from the `live` entries of `optimizer.state`."""
        return self._describe_states(self._describer(), live)

    def rest(self, live: Mapping[Tensor, Any], *, divided: bool) -> tuple[list[Any], dict[str, Any]]:
        """The parameter groups, and everything but them and the `states`."""
        optimizer, describer = self._optimizer, self._describer()
        self._describe_states(describer, live)
        groups = [
            describer.describe(group_settings(group), ("settings", number))
            for number, group in enumerate(optimizer.param_groups)
        ]
        rest: dict[str, Any] = {"attributes": describer.attributes(optimizer, ("optimizer",))}
        others = {key: value for key, value in self._state().items() if not self._is_parameter(key)}
        rest["state"] = describer.describe(others, ("other state",))
        unsaved = describer.unsaved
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
        restorer, live = self._restorer(fresh), self._state()
        for parameter, name in self._named(states):
            if states[parameter] is None:
                live.pop(parameter, None)
            else:
                live[parameter] = restorer.restore(
                    states[parameter], live.get(parameter, MISSING), ("state", name)
                )
        for number, (group, saved) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
            group.update(restorer.restore(saved, group_settings(group), ("settings", number)))
        restorer.attributes(rest["attributes"], optimizer, ("optimizer",))
        others = {key: live.pop(key) for key in list(live) if not self._is_parameter(key)}
        live.update(restorer.restore(rest["state"], others, ("other state",)))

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
        describer = Describer(self._belongings, self._device())
        # Other processes write the tensors of `states`, so this only refers to them.
        for parameter, name in self._named(live):
            for key, value in live[parameter].items() if isinstance(live[parameter], dict) else ():
                if isinstance(value, Tensor) and isinstance(key, str):
                    describer.know(value, ("state", name, key))
        described = describer.describe(own, ("own",))
        return None if describer.unsaved else described

    def _load_own(self, states: Mapping[Tensor, Any], rest: Mapping[str, Any]) -> None:
        restorer = Restorer(self._belongings, self._device(), ())
        # torch replaces these two, which a wrapper and its inner optimizer often share.
        shared = [
            (vars(optimizer), name, vars(optimizer)[name])
            for optimizer in self._belongings.optimizers
            for name in ("state", "param_groups")
            if name in vars(optimizer)
        ]
        try:
            for parameter, name in self._named(states):
                restorer.restore(states[parameter], MISSING, ("state", name))
            self._optimizer.load_state_dict(restorer.restore(rest["own"], MISSING, ("own",)))
        except Exception:
            if rest["needs_own"]:
                raise
        finally:
            for holder, name, before in shared:
                if name == "state" and holder[name] is not before and isinstance(before, dict):
                    before.update(holder[name])
                holder[name] = before

    def _describer(self) -> Describer:
        describer = Describer(self._belongings, self._device())
        for value, path in self._fixtures():
            describer.know(value, path)
        return describer

    def _restorer(self, fresh: Collection[str]) -> Restorer:
        restorer = Restorer(self._belongings, self._device(), fresh)
        for value, path in self._fixtures():
            restorer.know(value, path)
        return restorer

    def _fixtures(self) -> list[tuple[object, tuple[Any, ...]]]:
        """What is saved apart, and only referred to from elsewhere."""
        groups = self._optimizer.param_groups
        return [
            (self._optimizer, ("optimizer",)),
            (self._state(), ("state",)),
            (groups, ("groups",)),
            *((group, ("groups", number)) for number, group in enumerate(groups)),
            *((group["params"], ("groups", number, "params")) for number, group in enumerate(groups)),
        ]

    def _describe_states(self, describer: Describer, live: Mapping[Tensor, Any]) -> dict[Tensor, Any]:
        return {p: describer.describe(live[p], ("state", name)) for p, name in self._named(live)}

    def _tensors_without_owner(self) -> list[str]:
        """Under `shard_optimizer=True`, only a parameter's own entry is taken from its owner."""
        parameters = set(self._belongings.model.parameters())
        return [
            f"a tensor in {path[0]}"
            for path, value in self._belongings.walk()
            if isinstance(value, Tensor) and value.dim() and value not in parameters and path[0] != "state"
        ]

    def _named(self, parameters: Collection[Tensor]) -> list[tuple[Tensor, str]]:
        """In the model's order, which unlike the order of first updates is the same after a resume."""
        return [(p, name) for name, p in self._belongings.model.named_parameters() if p in parameters]

    def _is_parameter(self, key: object) -> bool:
        return isinstance(key, Tensor)

    def _state(self) -> dict[Any, Any]:
        return getattr(self._optimizer, "state", {})

    def _device(self) -> torch.device:
        return next(self._belongings.model.parameters()).device
