"""Activations that a pass leaves in a dict, a list or an object to read later, as forward hooks do."""

from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from samestep.runtime.objects.origin import is_open, is_users, package_of
from samestep.runtime.objects.tables import SCALARS

# A longer container is data.
_MOST_ITEMS = 256


class Activations:
    """Each pass gets its own back after a meeting. All else there is shared, as a tally must be."""

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        holders = {
            id(h): h for h in map(_holder, objects) if h is not None and len(h) <= _MOST_ITEMS
        }.values()
        self._dicts = [holder for holder in holders if isinstance(holder, dict)]
        self._lists = [holder for holder in holders if isinstance(holder, list)]

    def set_aside(self, samples: int) -> Callable[[], None]:
        entries = [
            (table, key, value)
            for table in self._dicts
            for key, value in list(dict.items(table))
            if isinstance(value, Tensor | tuple) and _is_activation(value, samples)
        ]
        own = [(items, _take_graphs(items)) for items in self._lists if len(items) <= _MOST_ITEMS]

        def put_back() -> None:
            for table, key, value in entries:
                table[key] = value
            for items, taken in own:
                _take_graphs(items)  # Of a pass that has ended.
                items.extend(taken)

        return put_back


def _holder(value: Any) -> Any:
    kind = type(value)
    if kind is FunctionType:
        return value.__globals__ if is_users(value.__code__.co_filename) else None
    if issubclass(kind, dict | list):
        items = dict.values(value) if isinstance(value, dict) else value
        return None if 0 < len(value) <= _MOST_ITEMS and all(type(i) in SCALARS[1:] for i in items) else value
    is_object = is_open(value) and not issubclass(kind, nn.Module | Tensor)
    is_ours = package_of(kind.__module__) in ("samestep", "torch")
    return object.__getattribute__(value, "__dict__") if is_object and not is_ours else None


def _is_activation(value: Any, samples: int | None = None) -> bool:
    """It has a graph or, as a teacher's has, a row for each sample."""
    if isinstance(value, tuple):
        return any(isinstance(item, Tensor) and _is_activation(item, samples) for item in value[:8])
    return isinstance(value, Tensor) and (
        value.grad_fn is not None or (value.dim() > 1 and len(value) == samples)
    )


def _take_graphs(items: list[Any]) -> list[Any]:
    if taken := list(filter(_is_activation, items)):
        items[:] = [item for item in items if not _is_activation(item)]
    return taken
