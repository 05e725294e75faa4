"""What passes write to the module's plain lists, dicts and helper objects, such as a meter.

A list or a deque gets all micro-batches' items. All else keeps micro-batch 0's value, as on DDP's rank 0.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from operator import is_
from typing import Any, NamedTuple

from samestep.frameworks.gather import detached
from samestep.lightning.library import pl
from samestep.runtime.objects.members import attributes
from samestep.runtime.objects.origin import is_open, package_of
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
from samestep.runtime.objects.walk import MAX_ITEMS, Children, is_service, walk
from samestep.step.passes.attributes import can_travel

LIGHTNINGS_ATTRIBUTES = frozenset(vars(pl.LightningModule())) | {"_hparams", "_hparams_initial"}
_MACHINERY = frozenset({"torch", "lightning", "pytorch_lightning"})
_SEQUENCES = (list, deque)
_CONTAINERS = (*_SEQUENCES, dict, set)
# Anything larger is taken for data, but for a list's growth.
_MOST_ITEMS, _MOST_BYTES = 4096, 2**16


class Appended(NamedTuple):
    items: list[Any]
    # The length that the pass has cut the list to, from its front.
    window: int | None


class Value(NamedTuple):
    value: Any
    is_new: bool


# By the path of a table, and a key in it.
Writes = dict[tuple[str, Any], Appended | Value]


class Start:
    """What the module holds before passes."""

    def __init__(self, module: Any) -> None:
        self._snapshot = Snapshot(_tables(module))

    def take(self, *, only_items: bool) -> Writes:
        """And undo them. An object that has got something other than plain data is left as it is."""
        changes = self._changes()
        is_taken = _only_adds if only_items else _is_plain
        left = {change.table for change in changes if not is_taken(change)}
        undo(changes := [change for change in changes if change.table not in left])
        rebound = {id(change.then) for change in changes if change.key != ITEMS}
        return {
            (change.table.path, change.key): _write(change)
            for change in changes
            if id(change.table.holder) not in rebound
        }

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
    tables = {table.path: table for table in _tables(module)} if any(passes) else {}
    for place in dict.fromkeys(place for place in chain(*passes) if place[0] in tables):
        table, key = tables[place[0]], place[1]
        now = table.holder if key == ITEMS else table.read().get(key)
        writes = [each[place] for each in passes if place in each]
        if isinstance(first := writes[0], Appended):
            _extend(now, [each for each in writes if isinstance(each, Appended)])
        elif first.is_new and isinstance(table.holder, dict) and isinstance(first.value, list | dict):
            values = [now] * (now is not None) + [each.value for each in writes if isinstance(each, Value)]
            table.put(key, _joined(values, table.holder))
        elif place in passes[0]:
            table.put(key, first.value)


def _extend(sequence: Any, writes: Sequence[Appended]) -> None:
    sequence.extend(item for each in writes for item in each.items)
    window = next((each.window for each in writes if each.window is not None), len(sequence))
    for _ in range(len(sequence) - window):
        del sequence[0]


def _joined(values: Sequence[Any], holder: Any) -> Any:
    """Of a key that several passes have added. Equal lists of several items are a cache."""
    first = values[0]
    if isinstance(first, dict):
        for key in dict.fromkeys(chain(*values)):
            first[key] = _joined([each[key] for each in values if key in each], first)
    elif isinstance(first, list) and (
        isinstance(holder, defaultdict) or len(first) < 2 or len(set(map(repr, values))) > 1
    ):
        return list(chain(*values))
    return first


def _write(change: Change) -> Appended | Value:
    then, now = change.then, change.now
    if change.key == ITEMS and not isinstance(now, list):
        return Value(now, is_new=False)
    if isinstance(then, _SEQUENCES) and isinstance(now, _SEQUENCES):
        then, now = list(then), list(now)
        if (kept := _overlap(then, now)) or (change.key == ITEMS and not then):
            is_cut = kept < len(then) and getattr(change.table.holder, "maxlen", None) is None
            return Appended(detached(now[kept:]), len(now) if is_cut else None)
    return Value(detached(change.now), is_new=change.then is ABSENT and bool(change.table.path))


def _overlap(then: list[Any], now: list[Any]) -> int:
    """How many of the last items of `then` come first in `now`."""
    starts = (at for at in range(max(0, len(then) - len(now)), len(then)) if then[at] is now[0])
    return len(then) - next((at for at in starts if all(map(is_, islice(then, at, None), now))), len(then))


def _only_adds(change: Change) -> bool:
    """So that it does not matter what the batches before have added."""
    if change.key != ITEMS:
        return (
            isinstance(change.table.holder, defaultdict)
            and type(change.now) is list
            and change.then is ABSENT
        )
    return isinstance(write := _write(change), Appended) and write.window is None


def _is_plain(change: Change) -> bool:
    return change.key == ITEMS or _is_data(change.now)


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        is_named = isinstance(getattr(value, "default_factory", None), type | None)
        return is_named and all(map(_is_data, value.values()))
    return value is not ABSENT and (isinstance(value, (*_SEQUENCES, set)) or can_travel(detached(value)))


class _Tail(ContainerTable):
    """A long list's items after those that it has now."""

    def __init__(self, path: str, holder: list[Any]) -> None:
        super().__init__(path, holder)
        self._length = len(holder)

    def copy(self) -> Any:
        return self.holder[self._length :]

    def put(self, key: Any, value: Any) -> None:
        self.holder[self._length :] = value

    def equals(self, copy: Any) -> bool:
        return len(self.holder) <= self._length


def _tables(module: Any) -> Iterator[Table]:
    yield (own := _Own("", vars(module)))
    roots = {name: value for name, value in own.read().items() if not is_array(value)}
    for path, value, _ in walk(roots, _inside, _is_left_out):
        if is_array(value):
            yield ArrayTable(path, value)
        elif isinstance(value, list) and len(value) > _MOST_ITEMS:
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
    return is_machinery or callable(value) or not is_open(value) or is_service(value)
