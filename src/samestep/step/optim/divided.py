"""`optimizer.state` as the script sees it, when the state is cut into chunks or divided among processes.

A script may look a parameter up and edit its state on every process, as in a plain loop. Each process
keeps the edits to its own share.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from samestep.runtime.promise import Promise
from samestep.step.optim.share import refuse_share
from samestep.step.optim.updater import note
from samestep.step.pieces import Piece, sum_dtype

_READS = {
    *("item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__", "__float__", "__int__"),
    *("__repr__", "__format__", "__reduce_ex__"),
}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}


class PartialTensor(Tensor):
    """In a parameter's shape, with NaN for what other processes hold. It may be edited, but not read."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if name in _READS or (writes and args and type(args[0]) in (Tensor, torch.nn.Parameter)):
            note_read()
        return super().__torch_function__(func, types, args, kwargs)


def note_read() -> None:
    note(
        "The script read values from optimizer.state[parameter] that another process holds, and got NaN. "
        "Read them from step.state_dict() on every process, or pass Step(shard_optimizer=False).",
    )


class _Elsewhere(dict[str, Any]):
    """The state of a parameter of which this process holds nothing. It is empty, but has any key."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter

    def __missing__(self, name: str) -> Tensor:
        return _unknown(torch.zeros(()) if name == "step" else self._parameter).as_subclass(PartialTensor)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(name, *(default or [self[name]]))


class StateOwner(Protocol):
    """Who knows how the state is divided."""

    promise: Promise

    @property
    def is_divided(self) -> bool: ...

    def assemble(self, parameter: object) -> None:
        """Put the state of the parameter's chunks together, under the parameter itself."""

    def assemble_all(self) -> None:
        """The same for every parameter, if this process has all of the state."""

    def is_elsewhere(self, parameter: object) -> bool: ...

    def whole_states(self) -> dict[Any, Any]:
        """Those that are all here, by parameter."""


def _by_key(method: Callable[..., Any]) -> Any:
    def assembled(self: "DividedState", key: object, *rest: Any) -> Any:
        self._owner.assemble(key)
        return method(self, key, *rest)

    return assembled


def _over_all(method: Callable[..., Any]) -> Any:
    def assembled(self: "DividedState") -> Any:
        self._owner.assemble_all()
        return method(self)

    return assembled


class DividedState(defaultdict[Any, Any]):
    """Keyed by parameters and by chunks. Looking up a key that is there, as a step does, runs none of this.

    Attributes:
        touched: Whether it may hold state that must be divided before the next step.
    """

    def __init__(self, owner: StateOwner, entries: Mapping[Any, Any]) -> None:
        super().__init__(dict, entries)
        self._owner, self.touched = owner, True

    def __missing__(self, key: Any) -> Any:
        if key not in self:  # Which assembles it.
            elsewhere = self._owner.is_elsewhere(key)
            self.touched |= elsewhere
            dict.__setitem__(self, key, _Elsewhere(key) if elsewhere else {})
        return self[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._owner.assemble(key)
        self.touched = True
        super().__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self and not default and self._owner.is_elsewhere(key):
            return _Elsewhere(key)
        return super().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, entries: Any) -> None:  # type: ignore[override]
        for key, value in dict(entries).items():
            self[key] = value

    __contains__, get = _by_key(dict.__contains__), _by_key(dict.get)
    __iter__, __len__ = _over_all(dict.__iter__), _over_all(dict.__len__)
    keys, values, items = _over_all(dict.keys), _over_all(dict.values), _over_all(dict.items)

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        if self._owner.is_divided:
            refuse_share(self._owner.promise, "A copy of the optimizer")
        states: Iterator[Any] = iter(self._owner.whole_states().items())
        return defaultdict, (dict,), None, None, states


def part_of(piece: Piece, whole: Mapping[str, Any]) -> dict[str, Any]:
    """A chunk's part of its parameter's state. Its large tensors are views."""
    return {
        name: piece.of(value)
        if isinstance(value, Tensor) and value.shape == piece.parameter.shape
        else copy.deepcopy(as_plain_tensor(value))
        for name, value in whole.items()
    }


def join(pieces: Sequence[Piece], states: Sequence[Mapping[str, Any] | None]) -> dict[str, Any]:
    """A parameter's state from that of its pieces, with None for those that other processes hold."""
    whole = dict(next(filter(None, states), {}))
    for name, value in whole.items() if len(pieces) > 1 else ():
        if isinstance(value, Tensor) and value.dim():
            parts = [
                state[name] if state else _unknown(piece.weights())
                for piece, state in zip(pieces, states, strict=True)
            ]
            joined = torch.cat(parts).view(pieces[0].parameter.shape)
            whole[name] = joined if all(states) else joined.as_subclass(PartialTensor)
    return whole


def as_plain_tensor(value: Any) -> Any:
    return value.as_subclass(Tensor) if isinstance(value, PartialTensor) else value


def _unknown(like: Tensor) -> Tensor:
    return torch.full_like(like, torch.nan, dtype=sum_dtype(like.dtype))
