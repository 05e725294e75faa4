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
from samestep.step.sharding.wholes import Wholes
from samestep.weights.layout import as_bytes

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
        self._is_checked = False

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
        if not self._is_checked and not torch.equal(as_bytes(input_tensor), self._shards()):
            raise RuntimeError(
                f"FSDP2 in PyTorch {torch.__version__} packs shards in a way that samestep does not know."
            )
        self._is_checked = True
        self._lockstep.ask("weights", self)
        self._lockstep.group.all_gather(as_bytes(output_tensor), as_bytes(input_tensor))

    def lend(self) -> None:
        """Take part in another process's gather, without FSDP2, which may be in the middle of its own."""
        own, group = self._shards(), self._lockstep.group
        group.all_gather(own.new_empty(group.size * len(own)), own)

    @torch.no_grad()
    def _shards(self) -> Tensor:
        parameters = self.module._get_fsdp_state()._fsdp_param_group.fsdp_params
        return torch.cat([as_bytes(parameter._sharded_param_data) for parameter in parameters])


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
        self._numbers = count()
        self.on_gradients: Callable[[Unit, list[Any]], None] | None = None
        self._parameters: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._parameter_numbers: dict[int, int] = {}
        self.wholes = Wholes(self.parameter, self.has_parameter)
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

    def parameter(self, sharded: Tensor) -> Tensor:
        """Its whole values."""
        values: Tensor = self._ask(("parameter", self._parameter_numbers[id(sharded)]), None)[0]
        return values.view(sharded.shape)

    def ask(self, kind: Kind, unit: Unit, detail: object = None) -> list[Any]:
        """Every process's `detail`, by rank. It is None for those that only serve."""
        return self._ask((kind, unit.number), detail)

    def serve(self) -> None:
        """Take part in what the others ask for, until all have come here."""
        self._ask(None, None)

    def meet(self, value: Any) -> list[Any]:
        """As `Group.meet`. Until all have come to it, this process serves those that lag."""
        return self._ask(_MEETING, value)

    def _ask(self, need: _Need | None, detail: object) -> list[Any]:
        """Serves the others until it is this need's turn."""
        while True:
            everyone = self.group.gather(self.call or _OUTSIDE, (need, detail))
            turn = self._choose([each[0] for each in everyone])
            details: list[Any] = [own if each == turn else None for each, own in everyone]
            if turn is not None and turn[0] == "parameter":
                sharded, askers = (
                    self._parameters[turn[1]],
                    [r for r, each in enumerate(everyone) if each[0] == turn],
                )
                details = fetch(
                    self.group, [Request(sharded, range(sharded.numel()), rank) for rank in askers]
                )
            if turn == need:
                return details
            assert turn is not None
            if turn[0] == "weights":
                self.units[turn[1]].lend()
            elif turn[0] == "gradients":
                assert self.on_gradients is not None
                self.on_gradients(self.units[turn[1]], details)
            elif turn == _MEETING:
                assert self.bystander is not None
                self.bystander(details)

    def _choose(self, needs: Sequence[_Need | None]) -> _Need | None:
        """A meeting comes last. Between steps, the processes may each run what they like, in turn."""
        wanted = list(dict.fromkeys(need for need in needs if need not in (None, _MEETING)))
        if len(wanted) > 1 and self.call is not None:
            raise JobError(
                f"The processes run different blocks of a sharded model ({who_has_what(self._show(needs))}). "
                "Every micro-batch must run the same blocks in the same order. Turn off layer drop and early "
                "exits, or give shard(blocks=...) a class that holds the choice inside it."
            )
        return next(iter(wanted), _MEETING if _MEETING in needs else None)

    def _show(self, needs: Sequence[_Need | None]) -> list[str]:
        return [
            f"the {need[0]} of {self.units[need[1]].name}" if need and need != _MEETING else "nothing"
            for need in needs
        ]
