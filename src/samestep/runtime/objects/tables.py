"""The places in which an object keeps values, each behind one interface that reads and writes them."""

import ctypes
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from operator import is_
from types import FrameType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from samestep.runtime.devices.checksum import checksum
from samestep.runtime.objects.members import closure, locals_of, namespaces, slots
from samestep.runtime.objects.origin import is_machinery, is_open, users_classes
from samestep.runtime.rng.generators import get_state, set_state

ABSENT: Any = object()
# The one key of a table that is read and written whole.
ITEMS = "[:]"
SCALARS = (type(None), bool, int, float, str)
_COMPARED_AT_ONCE = 2**16


class Table:
    """The attributes in a `__dict__`, or those with one of `keys`. Other tables are its subclasses.

    Iterating over a table gives its present values.
    """

    def __init__(self, path: str, holder: Any, keys: Collection[Any] | None = None) -> None:
        self.path, self.holder, self.keys = path, holder, keys

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read().values())

    def view(self) -> Iterable[Any]:
        """The same as the table itself, and quicker to iterate where Python has such a view."""
        return dict.values(self.holder) if self.keys is None and isinstance(self.holder, dict) else self

    def read(self) -> dict[Any, Any]:
        if self.keys is None:
            return dict(dict.items(self.holder))
        return {key: self.holder[key] for key in self.keys if key in self.holder}

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            self.holder.pop(key, None)
        else:
            self.holder[key] = value

    def changes(self, then: dict[Any, Any]) -> Iterable[tuple[Any, Any, Any]]:
        """The key, and the values then and now, of each entry that differs from an earlier `read`."""
        now = self.read()
        if then.keys() == now.keys() and all(map(is_, then.values(), map(now.get, then))):
            return ()
        pairs = ((key, then.get(key, ABSENT), now.get(key, ABSENT)) for key in then | now)
        return [pair for pair in pairs if not is_same(*pair[1:])]

    def name(self, key: Any) -> str:
        return f"{self.path}.{key}"

    def place(self, key: Any) -> tuple[int, Any]:
        """The same in every table that has this entry."""
        return id(self.holder), key


class DictTable(Table):
    """A dict's."""

    def name(self, key: Any) -> str:
        return f"{self.path}[{key!r}]" if type(key) in (str, int) else self.path


class GlobalsTable(Table):
    """Those of a module's globals that have one of `keys`."""

    def __iter__(self) -> Iterator[Any]:
        return map(self.holder.get, self.keys or ())

    def name(self, key: Any) -> str:
        return str(key)


class ClosureTable(Table):
    """What a function closes over."""

    name = GlobalsTable.name

    def read(self) -> dict[Any, Any]:
        return closure(self.holder)

    def put(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            self._cell(key).cell_contents = value
        elif key in self.read():
            del self._cell(key).cell_contents

    def place(self, key: Any) -> tuple[int, Any]:
        return id(self._cell(key)), key

    def _cell(self, name: str) -> Any:
        return self.holder.__closure__[self.holder.__code__.co_freevars.index(name)]


class LocalsTable(Table):
    """Of a function's frame. They are written as a debugger does it, and none can be unset."""

    holder: FrameType
    name = GlobalsTable.name

    def read(self) -> dict[Any, Any]:
        return locals_of(self.holder) or {}

    def put(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            return
        (variables := self.holder.f_locals)[key] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.holder), ctypes.c_int(0))
        if (locals_of(self.holder) or variables).get(key) is not value:
            raise RuntimeError(f"samestep cannot put a loop's variables back under Python {sys.version}.")


class ClassTable(Table):
    def read(self) -> dict[Any, Any]:
        own = vars(self.holder)
        names = own if self.keys is None else filter(own.__contains__, self.keys)
        return {name: own[name] for name in names if not name.startswith(("__", "_abc_"))}

    def put(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            setattr(self.holder, key, value)
        elif key in vars(self.holder):
            delattr(self.holder, key)


class SlotsTable(Table):
    def read(self) -> dict[Any, Any]:
        return slots(self.holder)

    def put(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            object.__setattr__(self.holder, key, value)


class ContainerTable(Table):
    """All of a container's, under the key `ITEMS`."""

    def view(self) -> Iterable[Any]:
        return self.holder  # type: ignore[no-any-return]

    def read(self) -> dict[Any, Any]:
        return {ITEMS: self.copy()}

    def put(self, key: Any, value: Any) -> None:
        refill(self.holder, value)

    def changes(self, then: dict[Any, Any]) -> Iterable[tuple[Any, Any, Any]]:
        return () if self.equals(then[ITEMS]) else [(ITEMS, then[ITEMS], self.copy())]

    def name(self, key: Any) -> str:
        return self.path

    def copy(self) -> Any:
        return next((kind for kind in (dict, set) if isinstance(self.holder, kind)), list)(self.holder)

    def equals(self, copy: Any) -> bool:
        if isinstance(copy, set) or len(copy) != len(self.holder):
            return isinstance(copy, set) and copy == self.holder
        pairs = [
            (copy, self.holder),
            *([(copy.values(), self.holder.values())] if type(copy) is dict else ()),
        ]
        return all(all(map(is_, *pair)) or all(map(is_same, *pair)) for pair in pairs)


class ArrayTable(ContainerTable):
    """A tensor's copy is on the host."""

    def copy(self) -> Any:
        array = self.holder
        return array.detach().to("cpu", copy=True) if isinstance(array, Tensor) else array.copy()

    def equals(self, copy: Any) -> bool:
        """By bits, since NaN equals nothing."""
        if copy.shape != self.holder.shape:
            return False
        if isinstance(copy, Tensor):
            return int(checksum(copy)) == int(checksum(self.holder))
        parts = (slice(at, at + _COMPARED_AT_ONCE) for at in range(0, copy.size, _COMPARED_AT_ONCE))
        return all(copy.flat[part].tobytes() == self.holder.flat[part].tobytes() for part in parts)


class GeneratorTable(ContainerTable):
    def put(self, key: Any, value: Any) -> None:
        set_state(self.holder, value)

    def copy(self) -> Any:
        return get_state(self.holder)

    def equals(self, copy: Any) -> bool:
        return bool(copy == self.copy())


def tables_of(path: str, value: Any) -> Iterator[Table]:
    """Those that refer to other objects, and so not an array's or a generator's."""
    kind = type(value)
    if kind is FunctionType:
        if value.__closure__ and not is_machinery(value.__module__):
            yield ClosureTable(f"{path}()", value)
        yield from (GlobalsTable(f"{name} of {path}", *rest) for name, *rest in namespaces(value))
    elif issubclass(kind, type):
        if value in users_classes(value):
            yield ClassTable(path, value)
    elif issubclass(kind, dict):
        yield DictTable(path, value)
    elif issubclass(kind, list | deque | set):
        yield ContainerTable(path, value)
    elif is_open(value):
        yield Table(path, object.__getattribute__(value, "__dict__"))
    elif slots(value):
        yield SlotsTable(path, value)


def is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in SCALARS and bool(one == other))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor)


def refill(value: Any, contents: Any) -> None:
    """An array or a container, in place, since the script may know it by another name."""
    if isinstance(value, np.ndarray):
        value[...] = contents
    elif not isinstance(value, Tensor):
        value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(contents)
    elif value.shape == contents.shape and 0 not in value.stride():
        value.data.copy_(contents)
    else:
        value.data = contents.to(value.device, copy=True)
