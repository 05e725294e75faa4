"""Keeps the processes' collectives in one order while sharded models run.

Before each, the processes tell each other what they need. So one that needs something else raises, where the
backend would hang, and one that has no micro-batch hands out its shards without running the model.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from samestep.runtime.comm.errors import JobError, who_has_what
from samestep.runtime.comm.group import Group
from samestep.runtime.run import Context
from samestep.step.dtensors import Request, fetch, is_sharded

Kind = Literal["weights", "gradients", "meeting", "parameter"]
_Need = tuple[Kind, int]
_MEETING: _Need = "meeting", -1
_OUTSIDE = "a sharded model's forward"
_of_runs: dict[Group, "Lockstep"] = {}


def has_sharded_a_model(context: Context) -> bool:
    return context.group in _of_runs


class Unit:
    """A module whose weights FSDP2 gathers together. It is also that module's `AllGather`.

    Attributes:
        places: The module that has each of its parameters, and under which key, by the parameter's name.
        gathered: The whole parameters, which FSDP2 puts there during a pass, and which get the gradients.
    """

    def __init__(self, lockstep: "Lockstep", name: str, module: Any) -> None:
        self.name, self.module, self._lockstep = name, module, lockstep
        self.number = lockstep.enrol(self)
        self.places: dict[str, tuple[torch.nn.Module, str]] = {}
        self.gathered: dict[str, Tensor] = {}

    def note_gathered(self) -> None:
        self.gathered = self.gathered or {name: getattr(*place) for name, place in self.places.items()}

    def is_gathered(self) -> bool:
        return not any(is_sharded(getattr(*place)) for place in self.places.values())

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.gathered.values())

    def drop_gradients(self) -> None:
        for parameter in self.gathered.values():
            parameter.grad = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        self._lockstep.all_gather(self, output_tensor, input_tensor)


class Lockstep:
    """One for a run, shared by its sharded models, since a pass of one may run another.

    Attributes:
        call: The step or evaluation under way, if any.
        on_gradients: Takes part in sending a unit's gradients that only other processes have.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.call: str | None = None
        self.units: WeakValueDictionary[int, Unit] = WeakValueDictionary()
        self._numbers, self._serving, self._gathers = count(), False, 0
        self.on_gradients: Callable[[Unit, list[Any]], None] | None = None
        self._parameters: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._parameter_numbers: dict[int, int] = {}
        self.before_lending: Callable[[Tensor], None] = lambda _: None
        self.bystander: Callable[[list[Any]], object] | None = None

    @staticmethod
    def of(context: Context) -> "Lockstep":
        if (group := context.group) not in _of_runs:
            _of_runs[group] = Lockstep(group)
            context.cleanup.callback(_of_runs.pop, group)
        return _of_runs[group]

    def enrol(self, unit: Unit) -> int:
        self.units[number := next(self._numbers)] = unit
        return number

    def enrol_parameter(self, sharded: Tensor) -> None:
        self._parameters[number := next(self._numbers)] = sharded
        self._parameter_numbers[id(sharded)] = number

    def has_parameter(self, tensor: Tensor) -> bool:
        return self._parameters.get(self._parameter_numbers.get(id(tensor), -1)) is tensor

    def parameter(self, sharded: Tensor) -> tuple[Tensor, bool]:
        """Its whole values, and whether all processes have asked for them."""
        values, is_joint = self._compare(("parameter", self._parameter_numbers[id(sharded)]), None)[1]
        return values.view(sharded.shape), is_joint

    def ask(self, kind: Kind, unit: Unit, detail: object = None) -> list[Any]:
        """Every process's `detail`, by rank. It is None for those that only serve."""
        return self._compare((kind, unit.number), detail)[1]

    def serve(self) -> None:
        """Take part in what the others ask for, until all have come here."""
        while (found := self._compare(None, None))[0] is not None:
            self._take_part(*found)

    def meet(self, value: Any) -> list[Any]:
        """As `Group.meet`. Until all have come to it, this process serves those that lag."""
        while (found := self._compare(_MEETING, value))[0] != _MEETING:
            self._take_part(*found)
        return found[1]

    def all_gather(self, unit: Unit, whole: Tensor, own: Tensor) -> None:
        if not self._serving:
            self.ask("weights", unit)
        self._gathers += 1
        self.group.all_gather(whole, own)

    def _take_part(self, need: _Need | None, details: list[Any]) -> None:
        assert need is not None
        if need[0] == "weights":
            self._lend(self.units[need[1]])
        else:
            assert self.on_gradients is not None
            self.on_gradients(self.units[need[1]], details)

    def _lend(self, unit: Unit) -> None:
        """A pass that waits in a meeting keeps what it has gathered."""
        self._serving, keeps, before = True, unit.is_gathered(), self._gathers
        try:
            unit.module.reshard()
            unit.module.unshard()
            if self._gathers == before:  # That only ended a prefetch.
                self._lend(unit)
            elif not keeps:
                unit.module.reshard()
        finally:
            self._serving = False

    def _compare(self, need: _Need | None, detail: object) -> tuple[_Need | None, list[Any]]:
        while True:
            everyone = self.group.gather(self.call or _OUTSIDE, (need, detail))
            needs, details = [each[0] for each in everyone], [each[1] for each in everyone]
            if wanted := next((each for each in needs if each and each[0] == "parameter"), None):
                self.before_lending(sharded := self._parameters[wanted[1]])
                askers = [rank for rank, each in enumerate(needs) if each == wanted]
                fetched = fetch(self.group, [Request(sharded, range(sharded.numel()), r) for r in askers])
                if need == wanted:
                    return need, [*fetched, len(askers) == len(needs)]
                continue
            if _MEETING not in needs or any(each not in (None, _MEETING) for each in needs):
                break
            values = [value if each == _MEETING else None for each, value in zip(needs, details, strict=True)]
            if need == _MEETING:
                return need, values
            assert self.bystander is not None
            self.bystander(values)
        if len(different := set(filter(None, needs)) - {_MEETING}) > 1:
            raise JobError(
                f"The processes run different blocks of a sharded model ({who_has_what(self._show(needs))}). "
                "Every micro-batch must run the same blocks in the same order. Turn off layer drop and early "
                "exits, or give shard(blocks=...) a class that holds the choice inside it."
            )
        details = [None if each == _MEETING else own for each, own in zip(needs, details, strict=True)]
        return next(iter(different), None), details

    def _show(self, needs: Sequence[_Need | None]) -> list[str]:
        return [
            f"the {need[0]} of {self.units[need[1]].name}" if need and need != _MEETING else "nothing"
            for need in needs
        ]
