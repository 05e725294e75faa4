"""What data code holds: the attributes, items and variables that it can read, each under a lasting name."""

import builtins
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from operator import is_
from types import BuiltinMethodType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from samestep.loading.isolation import is_out_of_reach
from samestep.loading.sources.packed import Packed
from samestep.runtime.devices.checksum import is_plain_tensor
from samestep.runtime.objects.members import names_in
from samestep.runtime.objects.origin import is_open, is_users, package_of, users_classes
from samestep.runtime.objects.snapshot import Change, Snapshot, smallest_first
from samestep.runtime.objects.tables import (
    ABSENT,
    SCALARS,
    ClassTable,
    ContainerTable,
    DictTable,
    GeneratorTable,
    Table,
    is_array,
    tables_of,
)
from samestep.runtime.objects.walk import (
    MAX_DEPTH,
    MAX_ITEMS,
    MAX_OBJECTS,
    Children,
    children,
    items_of,
    walk,
)
from samestep.runtime.rng.generators import is_generator

_MOST_TABLES = 512


class DataObjects:
    """Models are left out.

    Attributes:
        objects: All that were reached, by path.
        generators: The random generators among them.
        bulk: The arrays and the long containers, which are not looked into.
        methods: The names that the user's classes define.
        tables: All else that a script could set. Of a library, only datasets and what is called have one.
    """

    def __init__(self, roots: Mapping[str, object], *, without: object = None) -> None:
        self.objects: dict[str, Any] = {}
        self.bulk: dict[str, Any] = {}
        self.tables: list[Table] = []
        self.methods: set[str] = set()
        self._named: set[str] = set()
        self._records: list[Table] = []
        followed: dict[str | None, bool] = {None: True}
        for path, value, holder in walk(
            roots, _inside, lambda value: value is without or _is_left_out(value)
        ):
            self.objects[path], followed[path] = value, followed[holder]
            if is_open(value) and holder is not None:
                followed[path] = _is_data_code(value) or (followed[holder] and _is_record(value))
            if type(value) is FunctionType or issubclass(type(value), type):
                self._follow_code(path, value)
            elif followed[path]:
                self._follow(path, value)
        # A configuration also holds what the loop counts, so only what the code names is of interest.
        for table in self._records:
            self._follow_only(table, self._named.intersection(table.read()))
        del self.tables[_MOST_TABLES:]
        self.generators = {path: value for path, value in self.objects.items() if is_generator(value)}
        self._remember()

    @property
    def has_iterator(self) -> bool:
        """No snapshot can read an iterator's position."""
        return any(issubclass(type(value), Iterator) for value in self.objects.values())

    def changes(self) -> list[Change]:
        """Of the tables, since the last call. It takes microseconds if there are none."""
        if all(map(is_, chain(chain.from_iterable(self._views), (ABSENT,)), self._flat)):
            return []
        changes = self._seen.changes()
        self._remember()
        return changes

    def snapshot(self, most_bytes: float = math.inf) -> Snapshot:
        """With the generators, and with up to `most_bytes` of the bulk."""
        bulk = [
            (p, each) for p, each in self.bulk.items() if type(each) is not np.ndarray or each.flags.writeable
        ]
        if most_bytes == math.inf:
            bulk += [(path, bucket) for path, each in bulk for bucket in _buckets(each)]
        generators = (GeneratorTable(path, each) for path, each in self.generators.items())
        return Snapshot([*self.tables, *generators, *smallest_first(bulk, most_bytes)])

    def _remember(self) -> None:
        # A cache or a log may have outgrown its table.
        self.tables = [
            t for t in self.tables if not (isinstance(t, DictTable | ContainerTable) and _is_long(t.holder))
        ]
        self._seen, self._views = Snapshot(self.tables), [table.view() for table in self.tables]
        self._flat = [*chain.from_iterable(self._views), ABSENT]

    def _follow(self, path: str, value: Any) -> None:
        kind = type(value)
        is_long = issubclass(kind, dict | list | deque) and _is_long(value)
        if is_long or kind is np.ndarray or is_plain_tensor(value) or issubclass(kind, set):
            self.bulk[path] = value
        elif kind is not Packed:
            is_record = is_open(value) and _is_record(value)
            (self._records if is_record else self.tables).extend(tables_of(path, value))

    def _follow_code(self, path: str, code: Any) -> None:
        if type(code) is FunctionType:
            if not is_users(code.__code__.co_filename):
                return
            self._named.update(names_in(code.__code__).all)
        for table in tables_of(path, code):
            if isinstance(table, ClassTable):
                self.methods.update(names := table.read())
                self._follow_only(table, names)
            elif table.keys is None:
                self.tables.append(table)
            elif table.holder is code.__globals__:  # The script may yet assign one.
                self._follow_only(table, set(table.keys).difference(vars(builtins)))
            else:
                self._follow_only(table, table.read())

    def _follow_only(self, table: Table, names: Iterable[str]) -> None:
        values = table.read()
        table.keys = sorted(name for name in names if not _is_definition(name, values.get(name)))
        self.tables += [table] if table.keys else []


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it is data alone, with no file, function or other object in it."""
    kind = type(value)
    if kind in SCALARS or (kind is Tensor and is_plain_tensor(value)):
        return True
    if kind is np.ndarray or issubclass(kind, np.generic):
        return bool(value.dtype.kind in "biuf")
    if depth == MAX_DEPTH or kind not in (list, tuple, dict):
        return False
    return all(is_plain(item, depth + 1) for item in (value.items() if kind is dict else value))


def _inside(path: str, value: Any) -> Children:
    """A long container is data, unless it holds datasets."""
    if type(value) is Packed:
        return [(f"{path}.dataset", value.dataset)]
    items = [item for _, item in islice(items_of(value), MAX_ITEMS + 1)]
    is_data = _is_long(items) and not (
        is_open(items[0]) and _is_data_code(items[0]) and _is_indexed(items[0])
    )
    return children(path, value, 0 if is_data else None, exact=True)


def _buckets(value: Any) -> list[Any]:
    """The lists and arrays in a long container, such as a sampler's groups."""
    items = () if is_array(value) else islice(items_of(value), MAX_OBJECTS)
    return [item for _, item in items if type(item) in (list, np.ndarray)]


def _is_long(container: Any) -> bool:
    return len(container) > MAX_ITEMS


def _is_left_out(value: Any) -> bool:
    is_model = issubclass(type(value), nn.Module) and any(True for _ in nn.Module.parameters(value))
    return is_model or is_out_of_reach(value)


def _is_indexed(value: Any) -> bool:
    return hasattr(type(value), "__getitem__")


def _is_data_code(value: Any) -> bool:
    """Not a logger or a progress bar, nor our own shards, which all change by themselves."""
    is_ours = package_of(type(value).__module__) == "samestep"
    return not is_ours and (callable(value) or _is_indexed(value) or bool(users_classes(type(value))))


def _is_record(value: Any) -> bool:
    """Such as the script's arguments."""
    kind = type(value)
    if callable(value) or _is_indexed(value) or hasattr(kind, "__iter__"):
        return False
    return bool(users_classes(kind)) or kind.__name__.endswith(("Namespace", "Arguments", "Config"))


def _is_definition(name: str, value: Any) -> bool:
    kind = type(value)
    if kind in (FunctionType, BuiltinMethodType) or issubclass(kind, type):
        return bool(value.__name__ == name)
    return kind in (ModuleType, staticmethod, classmethod, property)
