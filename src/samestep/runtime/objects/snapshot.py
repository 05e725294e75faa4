"""What some tables hold at one moment, which shows what a call changed and can take it back."""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from samestep.runtime.objects.tables import ArrayTable, ContainerTable, Table, is_array


class Change(NamedTuple):
    """Of one variable, attribute, entry, container, array or generator."""

    table: Table
    key: Any
    then: Any
    now: Any

    @property
    def name(self) -> str:
        return self.table.name(self.key)

    @property
    def place(self) -> tuple[int, Any]:
        return self.table.place(self.key)

    def put(self, value: Any) -> None:
        self.table.put(self.key, value)


class Snapshot:
    """As a context manager, it takes back whatever the block changes."""

    def __init__(self, tables: Iterable[Table], earlier: "Snapshot | None" = None) -> None:
        """It shares the copies that `earlier` has of arrays that are still the same, to spare memory."""
        copies = {
            id(t.holder): then for t, then in (earlier._read if earlier else ()) if type(t) is ArrayTable
        }
        self._read: list[tuple[Table, dict[Any, Any]]] = []
        for table in tables:
            then = copies.get(id(table.holder)) if type(table) is ArrayTable else None
            self._read.append((table, then if then and not table.changes(then) else table.read()))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()

    def changes(self) -> list[Change]:
        """Each once, though two functions may share a variable."""
        found = (Change(table, *entry) for table, then in self._read for entry in table.changes(then))
        return list({change.place: change for change in found}.values())

    def restore(self) -> None:
        undo(self.changes())


def undo(changes: Iterable[Change]) -> None:
    for change in changes:
        change.put(change.then)


def smallest_first(values: Iterable[tuple[str, Any]], most_bytes: float) -> Iterator[ContainerTable]:
    """Tables for these arrays and containers, by path, as far as their copies fit in `most_bytes`."""
    for size, path, value in sorted(((size_of(v), path, v) for path, v in values), key=itemgetter(0)):
        if (most_bytes := most_bytes - size) >= 0:
            yield (ArrayTable if is_array(value) else ContainerTable)(path, value)


def size_of(value: Any) -> int:
    return int(value.nbytes if is_array(value) else 8 * len(value))
