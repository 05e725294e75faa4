"""What users' objects hold at one moment, so that a rerun can start from there and leave no trace."""

import ctypes
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from inspect import CO_OPTIMIZED
from itertools import islice
from operator import is_, itemgetter
from types import CellType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.runtime import reach
from samestep.runtime.devices.checksum import is_plain_tensor
from samestep.runtime.rng import generators

# A longer dict or set is taken for data. Of a longer list, only growth is seen.
MOST_ITEMS = 2**16
# Of arrays and tensors together, the smallest first.
MOST_BYTES = 32 * 2**20
# Of one container. More are a dataset.
_MOST_ARRAYS = 512
_LARGE = 2**18
ABSENT: Any = object()


class Change(NamedTuple):
    """Of one variable, attribute, item, container, array or generator."""

    name: str
    # The id of what holds it, and its key there. The same in every snapshot, while this change is kept.
    place: tuple[int, Any]
    then: Any
    now: Any
    put: Callable[[Any], None]


Changes = Callable[[], Iterator[Change]]


class Snapshot:
    def __init__(
        self,
        objects: Mapping[str, Any],
        frame: FrameType | None = None,
        *,
        most_bytes: int | None = MOST_BYTES,
    ) -> None:
        """`objects` come from `reachable`, and `frame` adds its variables. Parameters are left out."""
        self._parts: list[Changes] = []
        self._most_arrays = None if most_bytes is None else _MOST_ARRAYS
        self._arrays: dict[int, tuple[int, str, Any]] = {}
        for path, value in objects.items():
            self._take(path, value)
        if frame is not None:
            self._take_frame(frame)
        total = 0
        for size, path, array in sorted(self._arrays.values(), key=itemgetter(0)):
            if most_bytes is None or (total := total + size) <= most_bytes:
                self._parts.append(_whole(path, array, _copy_array, _same_array, _put_array))

    def changes(self) -> list[Change]:
        return list({change.place: change for part in self._parts for change in part()}.values())

    def restore(self) -> None:
        for change in self.changes():
            change.put(change.then)

    def _take(self, path: str, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._take_variables(value)
        elif generators.is_generator(value):
            self._parts.append(_whole(path, value, generators.get_state, _equal, generators.set_state))
        elif issubclass(kind, dict) and len(value) <= MOST_ITEMS:
            self._take_items(partial(_item_name, path), value)
        elif issubclass(kind, list | deque | set) and len(value) <= MOST_ITEMS:
            self._parts.append(_whole(path, value, list, _same_items, _put_items))
            self._note_arrays(partial(_item_name, path), enumerate(value))
        elif issubclass(kind, list):
            self._parts.append(_whole(path, value, len, _equal, _truncate))
        elif kind is tuple:
            self._note_arrays(partial(_item_name, path), enumerate(value))
        elif issubclass(kind, type):
            for base in reach.users_classes(value):
                self._take_table(f"{base.__name__}.".__add__, base, partial(_vars, base), _put_attribute)
        elif reach.is_open(value):
            own = object.__getattribute__(value, "__dict__")
            self._take_items(f"{path}.".__add__, own)
            for table in reach.MODULE_TABLES if issubclass(kind, nn.Module) else ():
                if isinstance(own.get(table), dict):
                    self._take_items(lambda key: f"{path}.{key}", own[table])
        elif reach.slots(value):
            self._take_table(f"{path}.".__add__, value, partial(reach.slots, value), _put_slot)

    def _take_variables(self, function: FunctionType) -> None:
        for name, cell in reach.cells(function).items():
            self._take_table(str, cell, partial(_contents, cell, name), _put_contents)
        for table, names in reach.globals_of(function):
            self._take_table(str, table, partial(_some_items, table, names), _put_item)

    def _take_frame(self, frame: FrameType) -> None:
        table, names = frame.f_globals, reach.names_in(frame.f_code)
        self._take_table(str, table, lambda: but_activations(_some_items(table, names)), _put_item)
        if frame.f_code.co_flags & CO_OPTIMIZED:
            self._take_table(str, frame, lambda: but_activations(reach.locals_of(frame) or {}), _put_local)

    def _take_items(self, name: Callable[[Any], str], table: dict[Any, Any]) -> None:
        self._take_table(name, table, partial(_items, table), _put_item)

    def _take_table(
        self, name: Callable[[Any], str], holder: Any, read: Callable[[], dict[Any, Any]], put: Any
    ) -> None:
        earlier = read()
        self._note_arrays(name, earlier.items())

        def changes() -> Iterator[Change]:
            later = read()
            for key in earlier | later:
                if (then := earlier.get(key, ABSENT)) is not (now := later.get(key, ABSENT)):
                    yield Change(name(key), (id(holder), key), then, now, partial(put, holder, key))

        self._parts.append(changes)

    def _note_arrays(self, name: Callable[[Any], str], items: Iterable[tuple[Any, Any]]) -> None:
        for key, value in islice(items, self._most_arrays):
            if _is_array(value):
                self._arrays.setdefault(id(value), (value.nbytes, name(key), value))


@contextmanager
def undoing(objects: Mapping[str, Any], frame: FrameType | None = None) -> Iterator[Snapshot]:
    """Whatever the block changes in these objects goes back after it."""
    snapshot = Snapshot(objects, frame)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def but_activations(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Holding a loop's large outputs for longer than it does would add to the peak of memory."""
    return {name: value for name, value in variables.items() if not _is_activation(value)}


def _is_activation(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, dict | tuple):
        items = dict.values(value) if issubclass(kind, dict) else value
        return len(items) <= reach.MAX_ITEMS and any(
            type(item) is Tensor and _is_activation(item) for item in items
        )
    return kind is Tensor and value.grad_fn is not None and value.numel() > _LARGE


def _whole(path: str, value: Any, read: Any, same: Callable[[Any, Any], bool], put: Any) -> Changes:
    then = read(value)

    def changes() -> Iterator[Change]:
        if not same(then, now := read(value)):
            yield Change(path, (id(value), ABSENT), then, now, partial(put, value))

    return changes


def _item_name(path: str, key: Any) -> str:
    return f"{path}[{key!r}]" if type(key) in (str, int) else path


def _equal(one: Any, other: Any) -> bool:
    return bool(one == other)


def _items(table: dict[Any, Any]) -> dict[Any, Any]:
    return dict(dict.items(table))


def _some_items(table: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: table[name] for name in names if name in table}


def _put_item(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def _put_local(frame: FrameType, name: str, value: Any) -> None:
    """As a debugger does. A variable cannot be unset."""
    if value is ABSENT:
        return
    (variables := frame.f_locals)[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    if (reach.locals_of(frame) or variables).get(name) is not value:
        raise RuntimeError(f"samestep cannot put a loop's variables back under Python {sys.version}.")


def _vars(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if not name.startswith("__")}


def _put_attribute(kind: type, name: str, value: Any) -> None:
    if value is not ABSENT:
        setattr(kind, name, value)
    elif name in vars(kind):
        delattr(kind, name)


def _put_slot(holder: object, name: str, value: Any) -> None:
    if value is not ABSENT:
        object.__setattr__(holder, name, value)


def _contents(cell: CellType, name: str) -> dict[str, Any]:
    try:
        return {name: cell.cell_contents}
    except ValueError:  # Not assigned yet.
        return {}


def _put_contents(cell: CellType, _: str, value: Any) -> None:
    if value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _same_items(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _put_items(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _truncate(items: list[Any], length: int) -> None:
    del items[length:]


def _is_array(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.flags.writeable) and not value.dtype.hasobject
    return type(value) is Tensor and is_plain_tensor(value) and not value.is_inference()


def _copy_array(array: Any) -> Any:
    return array.detach().to("cpu", copy=True) if isinstance(array, Tensor) else array.copy()


def _same_array(one: Any, other: Any) -> bool:
    """By bits, since NaN equals nothing."""
    if one.shape != other.shape:
        return False
    if isinstance(one, Tensor):
        return torch.equal(*(t.resolve_conj().flatten().clone().view(torch.uint8) for t in (one, other)))
    return bool(one.tobytes() == other.tobytes())


def _put_array(array: Any, values: Any) -> None:
    if not isinstance(array, Tensor):
        array[...] = values
    elif array.shape == values.shape and 0 not in array.stride():
        array.data.copy_(values)
    else:
        array.data = values.to(array.device, copy=True)
