"""Sharded tensors in a checkpoint, which has each one whole, as an unsharded run writes it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.format.parts import Parts
from samestep.checkpoint.format.values import decode
from samestep.nested import map_tensors
from samestep.step.dtensors import from_rows, is_sharded, local, own_rows, stand_in, whole

_CPU = torch.device("cpu")


class StandIns:
    """Take the place of sharded tensors while a state is encoded."""

    def __init__(self) -> None:
        self._by_memory: dict[object, Tensor] = {}
        self._sharded: dict[int, Tensor] = {}

    def within(self, state: Any) -> Any:
        return map_tensors(state, lambda leaf: self._for(leaf) if is_sharded(leaf) else leaf)

    def all(self) -> list[Tensor]:
        return list(self._by_memory.values())

    def gather(self, tensors: dict[str, Tensor], writers: Mapping[str, int]) -> None:
        """Give each writer the values, one tensor at a time. A joint call."""
        for name, writer in writers.items():
            if (sharded := self._sharded.get(tensors[name].data_ptr())) is not None:
                tensors[name] = whole(sharded, "gathering weights to save", to=writer).to(_CPU)

    def _for(self, sharded: Tensor) -> Tensor:
        """Tied tensors get one."""
        memory = local(sharded).untyped_storage().data_ptr() or object(), sharded.shape
        if memory not in self._by_memory:
            blank = self._by_memory[memory] = stand_in(sharded.shape, sharded.dtype, _CPU)
            self._sharded[blank.data_ptr()] = sharded
        return self._by_memory[memory]


def decode_weights(encoded: Any, model: nn.Module, parts: Parts, reshaped: set[str]) -> Any:
    """A model's saved state. Of its sharded parameters, only this process's rows are read.

    The rest stays on the host until it is copied in, or the device would hold it twice.
    """
    sharded = {name: p for name, p in model.named_parameters(remove_duplicate=False) if is_sharded(p)}
    if not sharded:
        return decode(encoded, parts.read, _CPU)
    changed = {sharded[name] for name in reshaped.intersection(sharded)}
    items = dict(encoded["items"] if "$" in encoded else encoded)
    rest = [[name, None if name in sharded else value] for name, value in items.items()]
    weights = decode((encoded if "$" in encoded else {"$": "dict"}) | {"items": rest}, parts.read, _CPU)
    for name in filter(sharded.__contains__, items):
        parameter, stored = sharded[name], items[name]["name"]
        if parameter in changed:
            weights[name] = parts.read(stored)
        else:
            weights[name] = from_rows(parameter, parts.read_rows(stored, own_rows(parameter)))
    return weights
