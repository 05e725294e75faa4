"""What passes write to the module's plain lists, dicts and helper objects, such as a meter.

A list that the step only appends to gets all micro-batches' items. All else keeps micro-batch 0's value, as
on DDP's rank 0.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

from samestep.frameworks.gather import detached
from samestep.lightning.appends import attributes_read
from samestep.lightning.library import pl
from samestep.runtime.objects.members import attributes
from samestep.runtime.objects.origin import is_open, package_of, users_classes
from samestep.runtime.objects.snapshot import Change, Snapshot, undo
from samestep.runtime.objects.tables import (
    ABSENT,
    ITEMS,
    ArrayTable,
    ContainerTable,
    Table,
    is_array,
    tables_of,
)
from samestep.runtime.objects.walk import MAX_ITEMS, Children, is_service, items_of, walk
from samestep.step.passes.attributes import can_travel

LIGHTNINGS_ATTRIBUTES = frozenset(vars(pl.LightningModule())) | {"_hparams", "_hparams_initial"}
_MACHINERY = frozenset({"torch", "lightning", "pytorch_lightning"})
_SEQUENCES = (list, deque)
_CONTAINERS = (*_SEQUENCES, dict, set)
# Anything larger is taken for data, but for a list's growth.
_MOST_ITEMS, _MOST_BYTES = 4096, 2**16


class Appended(NamedTuple):
    """To a sequence that the step does not read, or to those in a new dict."""

    items: Any
    starts_anew: bool


class Edited(NamedTuple):
    """A sequence. Its items that it had before go by their old positions."""

    sources: list[int | None]
    new: list[Any]


class Value(NamedTuple):
    value: Any
    is_deleted: bool


# By the path of a table, and a key in it.
Writes = dict[tuple[str, Any], Appended | Edited | Value]


class Start:
    """What the module holds before passes."""

    def __init__(self, module: Any) -> None:
        self._snapshot = Snapshot(_tables(module, objects := _objects(module)))
        followed = set(map(id, objects.values()))
        helpers = {path: each for path, each in objects.items() if is_open(each) and not is_array(each)}
        self._kinds = tuple(dict.fromkeys(map(type, (module, *helpers.values()))))
        self._versions = [
            (f"{path}.{name}", tensor, tensor._version)
            for path, helper in helpers.items()
            for name, value in attributes(helper).items()
            for _, tensor in islice(items_of(value), MAX_ITEMS)
            if type(tensor) is Tensor and not tensor.is_inference() and id(tensor) not in followed
        ]

    def take(self, step: str) -> Writes:
        """And undo them. An object that has got something other than plain data is left as it is."""
        if not (changes := self._changes()):
            return {}
        left = {change.table for change in changes if change.key != ITEMS and not _is_data(change.now)}
        undo(changes := [change for change in changes if change.table not in left])
        rebound = {id(change.then) for change in changes if change.key != ITEMS}
        read = attributes_read(step, self._kinds)
        return {
            (change.table.path, change.key): _write(change, is_read=_attribute_of(change) in read)
            for change in changes
            if id(change.table.holder) not in rebound
        }

    def beyond_undoing(self) -> str | None:
        """A helper's list or dict of tensors that has been written in place, as an EMA's is."""
        return next((name for name, tensor, version in self._versions if tensor._version != version), None)

    def set_aside(self) -> Callable[[], None]:
        """Undoes what has changed. Returns what does it again."""
        undo(changes := self._changes())
        return lambda: undo(change._replace(then=change.now) for change in changes)

    def _changes(self) -> list[Change]:
        """The module's own numbers and tensors follow the rule for buffers."""
        changes = self._snapshot.changes()
        return [each for each in changes if each.table.path or isinstance(each.now, _CONTAINERS)]


def add_writes(module: Any, passes: Sequence[Writes]) -> None:
    """Those of a batch's micro-batches, in order."""
    tables = {table.path: table for table in _tables(module, _objects(module))} if any(passes) else {}
    for place in dict.fromkeys(place for place in chain(*passes) if place[0] in tables):
        table, key = tables[place[0]], place[1]
        now: Any = table.read().get(key)
        match passes[0].get(place):
            case Value(value, is_deleted):
                table.put(key, ABSENT if is_deleted else value)
            case Edited(sources, new):
                old, items = list(now), iter(new)
                table.put(key, [next(items) if at is None else old[at] for at in sources])
            case first:
                now = table.holder if key == ITEMS else now
                if first is not None and first.starts_anew:
                    now.clear()
                for write in (each.get(place) for each in passes):
                    now = _joined(now, write.items) if isinstance(write, Appended) else now
                if key != ITEMS and now is not None:
                    table.put(key, now)


def _joined(held: Any, items: Any) -> Any:
    if held is None:
        return items
    if isinstance(held, dict):
        held.update({key: _joined(held.get(key), each) for key, each in items.items()})
    elif isinstance(held, _SEQUENCES):
        held.extend(items)
    return held


def _attribute_of(change: Change) -> str:
    """The last on the way to it."""
    return re.sub(r"\[.*?\]", "", change.name).rpartition(".")[2]


def _write(change: Change, *, is_read: bool) -> Appended | Edited | Value:
    then, now = change.then, change.now
    if change.key == ITEMS and isinstance(now, list):
        is_full = len(now) == getattr(change.table.holder, "maxlen", None)
        if not is_read and ((kept := _overlap(then, now)) == len(then) or is_full):
            return Appended(detached(now[kept:]), starts_anew=False)
        places = {id(item): at for at, item in enumerate(then)}
        return Edited(
            [*map(places.get, map(id, now))], detached([each for each in now if id(each) not in places])
        )
    if not is_read and change.key != ITEMS and isinstance(now, (*_SEQUENCES, dict)):
        return Appended(detached(now), starts_anew=isinstance(then, (*_SEQUENCES, dict)))
    return Value(None if now is ABSENT else detached(now), now is ABSENT)


def _overlap(then: list[Any], now: list[Any]) -> int:
    """How many of the last items of `then` come first in `now`."""
    starts = (at for at in range(max(0, len(then) - len(now)), len(then)) if then[at] is now[0])
    return len(then) - next((at for at in starts if all(map(is_, islice(then, at, None), now))), len(then))


def _is_data(value: Any, depth: int = 4) -> bool:
    """What can go to another process."""
    if value is ABSENT or isinstance(value, (*_SEQUENCES, set)) or can_travel(detached(value)):
        return True
    names = (
        getattr(each, "__qualname__", "") for each in (type(value), getattr(value, "default_factory", None))
    )
    if not depth or is_array(value) or _is_left_out(value) or any("<" in name for name in names):
        return False
    inside = value.values() if isinstance(value, dict) else attributes(value).values()
    return all(_is_data(each, depth - 1) for each in inside)


class _Tail(ContainerTable):
    """A long sequence's items after those that it has now."""

    def __init__(self, path: str, holder: Any) -> None:
        super().__init__(path, holder)
        self._length = len(holder)

    def copy(self) -> Any:
        return [*islice(reversed(self.holder), max(0, len(self.holder) - self._length))][::-1]

    def put(self, key: Any, value: Any) -> None:
        for _ in range(len(self.holder) - self._length):
            self.holder.pop()
        self.holder.extend(value)

    def equals(self, copy: Any) -> bool:
        return len(self.holder) <= self._length


def _objects(module: Any) -> dict[str, Any]:
    roots = {name: value for name, value in _Own("", vars(module)).read().items() if not is_array(value)}
    return {path: value for path, value, _ in walk(roots, _inside, _is_left_out)}


def _tables(module: Any, objects: Mapping[str, Any]) -> Iterator[Table]:
    yield _Own("", vars(module))
    for path, value in objects.items():
        if is_array(value):
            yield ArrayTable(path, value)
        elif isinstance(value, _SEQUENCES) and len(value) > _MOST_ITEMS:
            yield _Tail(path, value)
        else:
            yield from tables_of(path, value)


class _Own(Table):
    def read(self) -> dict[Any, Any]:
        return {name: value for name, value in self.holder.items() if name not in LIGHTNINGS_ATTRIBUTES}


def _inside(path: str, value: Any) -> Children:
    """A sequence's tensors and dicts are items that were added to it."""
    if isinstance(value, (*_SEQUENCES, tuple)):
        items = enumerate(value if len(value) <= MAX_ITEMS else ())
        return [
            (f"{path}[{at}]", item) for at, item in items if not is_array(item) and type(item) is not dict
        ]
    if isinstance(value, dict):
        pairs = enumerate(dict.items(value) if len(value) <= 4 * MAX_ITEMS else ())
        return [(f"{path}[{key if type(key) in (str, int) else at!r}]", item) for at, (key, item) in pairs]
    return () if is_array(value) else [(f"{path}.{name}", item) for name, item in attributes(value).items()]


def _is_left_out(value: Any) -> bool:
    if is_array(value):
        return not can_travel(value) or value.nbytes > _MOST_BYTES
    if isinstance(value, (*_CONTAINERS, tuple)):
        return isinstance(value, dict | set) and len(value) > _MOST_ITEMS
    is_machinery = any(package_of(kind.__module__) in _MACHINERY for kind in type(value).__mro__)
    return (
        is_machinery
        or not is_open(value)
        or is_service(value)
        or (callable(value) and not users_classes(type(value)))
    )
