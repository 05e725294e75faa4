"""Chooses what a snapshot of users' objects keeps, so that a rerun can start there and leave no trace."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from inspect import CO_OPTIMIZED
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor, nn

from samestep.runtime.devices.checksum import is_plain_tensor
from samestep.runtime.objects.members import MODULE_TABLES, names_in
from samestep.runtime.objects.snapshot import Snapshot, smallest_first
from samestep.runtime.objects.tables import (
    ContainerTable,
    GeneratorTable,
    GlobalsTable,
    LocalsTable,
    Table,
    tables_of,
)
from samestep.runtime.objects.walk import MAX_ITEMS, items_of
from samestep.runtime.rng.generators import is_generator
from samestep.step.dtensors import is_sharded

# A longer dict or set is taken for data. Of a longer list, only growth is seen.
_MOST_ITEMS = 2**16
# Of arrays and tensors together.
_MOST_BYTES = 32 * 2**20
# Of one container. More are a dataset.
_MOST_ARRAYS = 512
_LARGE = 2**18


def snapshot_of(
    objects: Mapping[str, Any],
    frame: FrameType | None = None,
    earlier: Snapshot | None = None,
    *,
    whole: bool = False,
) -> Snapshot:
    """`objects` come from `reachable`, and `frame` adds its variables. Parameters are left out.

    With `whole`, there is no limit on the arrays that are copied.
    """
    tables = [table for path, value in objects.items() for table in _tables(path, value)]
    if frame is not None:
        tables.append(_LoopsGlobals("", frame.f_globals, names_in(frame.f_code).globals))
        tables += [_LoopsLocals("", frame)] if frame.f_code.co_flags & CO_OPTIMIZED else []
    holders = [
        *tables,
        *(ContainerTable(path, value) for path, value in objects.items() if type(value) is tuple),
    ]
    arrays: dict[int, tuple[str, Any]] = {}
    for table in holders:
        is_whole = isinstance(table, ContainerTable)
        entries = items_of(table.holder) if is_whole else table.read().items()
        for key, value in islice(entries, None if whole else _MOST_ARRAYS):
            if _can_change(value):
                arrays.setdefault(id(value), (f"{table.path}[{key}]" if is_whole else table.name(key), value))
    return Snapshot([*tables, *smallest_first(arrays.values(), math.inf if whole else _MOST_BYTES)], earlier)


def but_activations(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Holding a loop's large outputs for longer than it does would add to the peak of memory."""
    return {name: value for name, value in variables.items() if not _is_activation(value)}


class _LoopsGlobals(GlobalsTable):
    def read(self) -> dict[Any, Any]:
        return but_activations(super().read())


class _LoopsLocals(LocalsTable):
    def read(self) -> dict[Any, Any]:
        return but_activations(super().read())


class _LengthTable(ContainerTable):
    def put(self, key: Any, value: Any) -> None:
        del self.holder[value:]

    def copy(self) -> int:
        return len(self.holder)

    def equals(self, copy: Any) -> bool:
        return bool(copy == len(self.holder))


def _tables(path: str, value: Any) -> Iterator[Table]:
    kind = type(value)
    if is_generator(value):
        yield GeneratorTable(path, value)
    elif not issubclass(kind, dict | list | deque | set) or len(value) <= _MOST_ITEMS:
        yield from tables_of(path, value)
    elif issubclass(kind, list):
        yield _LengthTable(path, value)
    if issubclass(kind, nn.Module):
        yield from (
            Table(path, each) for each in map(vars(value).get, MODULE_TABLES) if isinstance(each, dict)
        )
        # A quantized weight has state of its own, which its layer may take over in its first call.
        for name, weight in dict.items(own) if type(own := vars(value).get("_parameters")) is dict else ():
            if weight is not None and type(weight) is not nn.Parameter and not is_sharded(weight):
                yield Table(f"{path}.{name}", vars(weight))


def _is_activation(value: Any) -> bool:
    if issubclass(type(value), dict | tuple):
        items = (item for _, item in items_of(value) if type(item) is Tensor)
        return len(value) <= MAX_ITEMS and any(map(_is_activation, items))
    return type(value) is Tensor and value.grad_fn is not None and value.numel() > _LARGE


def _can_change(value: Any) -> bool:
    """An array or a tensor whose values can be written."""
    if type(value) is np.ndarray:
        return bool(value.flags.writeable) and not value.dtype.hasobject
    return type(value) is Tensor and is_plain_tensor(value) and not value.is_inference()
