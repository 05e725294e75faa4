"""What data code holds: the attributes, items and variables that it can read, each under a lasting name."""

import builtins
import dis
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, compress
from operator import is_
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from samestep.loading.sources.packed import Packed
from samestep.runtime import reach
from samestep.runtime.devices.checksum import is_plain_tensor
from samestep.runtime.rng.generators import is_generator

ABSENT: Any = object()
# The key of all of a list's items.
ITEMS = "[:]"
SCALARS = (type(None), bool, int, float, str)
_MOST_TABLES = 512


class Items(tuple[Any, ...]):
    """A list's, at one moment."""


class Table(NamedTuple):
    """An object's attributes, a dict's or a list's items, or a function's variables."""

    path: str
    # Its present values, each time that it is iterated.
    values: Any
    read: Callable[[], dict[Any, Any]]
    put: Callable[[Any, Any], None]
    grows: bool = False


class Edit(NamedTuple):
    table: Table
    key: Any
    then: Any
    now: Any

    @property
    def name(self) -> str:
        if self.key == ITEMS:
            return self.table.path
        return f"{self.table.path}[{self.key!r}]" if self.table.grows else f"{self.table.path}.{self.key}"


class Holdings:
    """Built without running any of the user's code. Models are left out.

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
        self._records: list[tuple[str, dict[str, Any]]] = []
        pending, seen = deque((path, root, 0, True) for path, root in roots.items()), {id(without)}
        while pending and len(self.objects) < reach.MAX_OBJECTS:
            path, value, depth, is_watched = pending.popleft()
            if type(value) in SCALARS or id(value) in seen or _is_model(value):
                continue
            seen.add(id(value))
            while path in self.objects:
                path += "'"
            self.objects[path] = value
            if reach.is_open(value):
                is_watched = not depth or _is_data_code(value) or (is_watched and _is_record(value))
            for name, child in self._open(path, value, is_watched) if depth < reach.MAX_DEPTH else ():
                pending.append((name, child, depth + 1, is_watched))
        # A configuration also holds what the loop counts, so only what the code names is of interest.
        for path, own in self._records:
            self._watch(path, own, self._named & own.keys(), partial(_put, own))
        del self.tables[_MOST_TABLES:]
        self.generators = {path: value for path, value in self.objects.items() if is_generator(value)}
        self._seen = self.read()
        self._flatten()

    def read(self) -> list[dict[Any, Any]]:
        return [table.read() for table in self.tables]

    def edits(self) -> list[Edit]:
        """Of the tables, since the last call. It takes microseconds if there are none."""
        values = chain(chain.from_iterable(self._views), (ABSENT,))
        if all(map(is_, values, self._flat)):
            return []
        earlier, self._seen = self._seen, self.read()
        edits = self.edits_since(earlier, self._seen)
        self._flatten()
        return edits

    def edits_since(
        self, earlier: list[dict[Any, Any]], later: list[dict[Any, Any]] | None = None
    ) -> list[Edit]:
        return [
            Edit(table, key, old, new)
            for table, then, now in zip(self.tables, earlier, later or self.read(), strict=True)
            if len(then) != len(now)
            or not all(map(is_, then.values(), now.values()))
            or then.keys() != now.keys()
            for key in then | now
            if not _is_same(old := then.get(key, ABSENT), new := now.get(key, ABSENT))
        ]

    def _flatten(self) -> None:
        # A cache or a log may have outgrown its table.
        kept = [not (table.grows and _is_long(table.values)) for table in self.tables]
        self.tables, self._seen = list(compress(self.tables, kept)), list(compress(self._seen, kept))
        self._views = [table.values for table in self.tables]
        self._flat = [*chain.from_iterable(self._views), ABSENT]

    def _watch(self, path: str, own: Mapping[str, Any], names: Collection[str], put: Any) -> None:
        if keys := sorted(name for name in names if not _is_definition(name, own.get(name))):
            values = _Values(partial(map, own.get, keys))
            self.tables.append(
                Table(path, values, lambda: {key: own[key] for key in keys if key in own}, put)
            )

    def _open(self, path: str, value: Any, is_watched: bool) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        tables = self.tables if is_watched else []
        if kind is np.ndarray or is_plain_tensor(value):
            if is_watched:
                self.bulk[path] = value
        elif kind is FunctionType:
            yield from self._variables(path, value)
        elif kind in (MethodType, BuiltinMethodType):
            yield from ((f"{path}.__self__", value.__self__), (path, getattr(value, "__func__", None)))
        elif kind in (staticmethod, classmethod, property):
            yield path, value.fget if kind is property else value.__func__
        elif issubclass(kind, partial):
            yield from ((path, value.func), (f"{path}.args", value.args), *value.keywords.items())
        elif issubclass(kind, type):
            for base in reach.users_classes(value):
                if base is not value:
                    yield base.__name__, base
                    continue
                names = [name for name in vars(base) if not name.startswith(("__", "_abc_"))]
                self.methods.update(names)
                self._watch(path, vars(base), names, partial(_assign, base))
                yield from ((f"{path}.{name}", item) for name, item in vars(base).items())
        elif issubclass(kind, dict | list | deque | set) or kind in (tuple, Items):
            yield from self._items(path, value, is_watched)
        elif kind is Packed:
            yield f"{path}.dataset", value.dataset
        elif reach.is_open(value):
            own = object.__getattribute__(value, "__dict__")
            if is_watched and _is_record(value):
                self._records.append((path, own))
            else:
                read = partial(reach.attributes, value)
                tables.append(Table(path, own.values(), read, partial(_put, own)))
            children = reach.attributes(value) | (own["_modules"] if issubclass(kind, nn.Module) else {})
            yield from ((f"{path}.{name}", item) for name, item in children.items())
            yield kind.__name__, kind if any(reach.users_classes(kind)) else None

    def _items(self, path: str, value: Any, is_watched: bool) -> Iterator[tuple[str, Any]]:
        is_dict = issubclass(type(value), dict)
        if is_watched and not isinstance(value, tuple):
            if _is_long(value) or issubclass(type(value), set):
                self.bulk[path] = value
            elif is_dict:
                self.tables.append(
                    Table(path, dict.values(value), partial(_read_dict, value), partial(_put, value), True)
                )
            else:
                self.tables.append(
                    Table(path, value, partial(_read_list, value), partial(_put_items, value), True)
                )
        if issubclass(type(value), set):
            return
        first = next(iter(dict.values(value) if is_dict else value), None)
        if not _is_long(value) or (reach.is_open(first) and _is_data_code(first) and _is_indexed(first)):
            for at, (key, item) in enumerate(dict.items(value) if is_dict else enumerate(value)):
                yield f"{path}[{key if type(key) in (str, int) else at!r}]", item

    def _variables(self, path: str, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code, home = function.__code__, f"{function.__module__}."
        is_users = reach.is_users(code.co_filename) and not home.startswith("samestep.")
        if cells := reach.cells(function):
            read = partial(_read_cells, cells)
            if is_users:
                values = _Values(lambda: iter(read().values()))
                self.tables.append(Table(f"{path}()", values, read, partial(_put_cell, cells)))
            yield from ((f"{path}().{name}", item) for name, item in read().items())
        yield f"{path}.__defaults__", function.__defaults__
        yield f"{path}.__kwdefaults__", function.__kwdefaults__
        if not is_users:
            return
        loaded, named = _names_in(code)
        self._named |= named
        known = function.__globals__
        if loaded := [name for name in loaded if type(known.get(name)) is not ModuleType]:
            self._watch(
                f"the globals of {path}", known, set(loaded) - vars(builtins).keys(), partial(_put, known)
            )
            yield from ((name, known.get(name)) for name in loaded)
        for name in _names_in(code)[0]:
            module = known.get(name)
            if type(module) is ModuleType and _is_users_module(module):
                self._watch(
                    f"{name} in {path}",
                    vars(module),
                    named & vars(module).keys(),
                    partial(_put, vars(module)),
                )
                yield from ((f"{name}.{each}", vars(module).get(each)) for each in sorted(named))


class _Values:
    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it is data alone, with no file, function or other object in it."""
    kind = type(value)
    if kind in SCALARS or (kind is Tensor and is_plain_tensor(value)):
        return True
    if kind is np.ndarray or issubclass(kind, np.generic):
        return bool(value.dtype.kind in "biuf")
    if depth == reach.MAX_DEPTH or kind not in (list, tuple, dict, Items):
        return False
    return all(is_plain(item, depth + 1) for item in (value.items() if kind is dict else value))


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is type(other) is Items:
        return len(one) == len(other) and all(map(is_, one, other))
    return one is other or (type(one) is type(other) and type(one) in SCALARS and bool(one == other))


def _is_long(container: Any) -> bool:
    return len(container) > reach.MAX_ITEMS


def _is_model(value: Any) -> bool:
    return issubclass(type(value), nn.Module) and any(True for _ in nn.Module.parameters(value))


def _is_indexed(value: Any) -> bool:
    return hasattr(type(value), "__getitem__")


def _is_data_code(value: Any) -> bool:
    """Not a logger or a progress bar, nor our own shards, which all change by themselves."""
    kind = type(value)
    is_ours = str(kind.__module__).startswith("samestep.")
    return not is_ours and (callable(value) or _is_indexed(value) or any(reach.users_classes(kind)))


def _is_record(value: Any) -> bool:
    """Such as the script's arguments."""
    kind = type(value)
    if callable(value) or _is_indexed(value) or hasattr(kind, "__iter__"):
        return False
    return any(reach.users_classes(kind)) or kind.__name__.endswith(("Namespace", "Arguments", "Config"))


def _is_users_module(module: ModuleType) -> bool:
    return reach.is_users(vars(module).get("__file__")) and module.__name__.partition(".")[0] != "samestep"


@lru_cache(4096)
def _names_in(code: CodeType) -> tuple[list[str], frozenset[str]]:
    """The globals that it loads, and every name in it."""
    loaded = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    named = {*code.co_names, *(each for each in code.co_consts if type(each) is str and each.isidentifier())}
    for inner in (_names_in(each) for each in code.co_consts if type(each) is CodeType):
        loaded.update(inner[0])
        named.update(inner[1])
    return sorted(loaded), frozenset(named)


def _is_definition(name: str, value: Any) -> bool:
    kind = type(value)
    if kind in (FunctionType, BuiltinMethodType) or issubclass(kind, type):
        return bool(value.__name__ == name)
    return kind in (ModuleType, staticmethod, classmethod, property)


def _read_dict(table: dict[Any, Any]) -> dict[Any, Any]:
    return dict(dict.items(table))


def _read_list(items: Any) -> dict[Any, Any]:
    return {ITEMS: Items(items)}


def _read_cells(cells: dict[str, CellType]) -> dict[str, Any]:
    found = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found


def _put(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def _put_items(container: Any, _: Any, items: Any) -> None:
    container.clear()
    container.extend(items)


def _put_cell(cells: dict[str, CellType], name: str, value: Any) -> None:
    if value is not ABSENT and name in cells:
        cells[name].cell_contents = value


def _assign(kind: type, name: str, value: Any) -> None:
    if value is not ABSENT:
        setattr(kind, name, value)
    elif name in vars(kind):
        delattr(kind, name)
