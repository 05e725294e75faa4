"""Whole tensors in the place of a sharded model's parameters, fetched when they are first used."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from samestep.nested import map_leaves, tensors_in
from samestep.runtime.devices.checksum import checksums
from samestep.step.dtensors import divided_like, is_sharded, local, own_rows, whole

# Of the attributes, those that have the values.
_VIEWS = {"data", "T", "mT", "H", "mH", "real"}
# Of the methods, those that do not need them.
_ABOUT = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "storage_offset"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "get_device", "requires_grad_"),
    *("register_hook", "register_post_accumulate_grad_hook", "__len__", "__hash__", "__dir__"),
}


@dataclass
class _Whole:
    values: Tensor
    checksum: list[int]
    # Of the memory that the script was given, which dies with the last view of it.
    lent: list[StorageWeakRef] = field(default_factory=list)

    def is_in_use(self) -> bool:
        self.lent = [each for each in self.lent if not each.expired()]
        return bool(self.lent)


class Wholes(TorchFunctionMode):
    """One that the script has only read is freed when it lets go of it.

    What it writes reaches the shards only in `write_back`, when no process reads them any more. Until then,
    each process sees its own writes and no other's, as with an unsharded model.

    Attributes:
        is_open: Only then does it act.
    """

    def __init__(self, fetch: Callable[[Tensor], Tensor], is_parameter: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._fetch, self._is_parameter, self.is_open = fetch, is_parameter, False
        self._held: dict[Tensor, _Whole] = {}
        self._written: set[Tensor] = set()

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        tensors = list(tensors_in((arguments, options))) if self.is_open and _needs_values(function) else []
        if not any(map(is_sharded, tensors)):
            return function(*arguments, **options)
        if self._is_parameter(first := tensors[0]) and function.__name__ == "__set__":
            return self._assign(first, self._whole(arguments[1]))
        is_scripts = is_sharded(first) and not self._is_parameter(first)  # Its own DTensor decides the form.
        change = partial(self._divided, first) if is_scripts else self._whole
        arguments, options = map_leaves((arguments, options), change, torch.is_tensor)
        return function(*arguments, **options)

    def show(self, sharded: Tensor, gathered: Tensor) -> None:
        """Give a forward what the script has written."""
        if (held := self._held.get(sharded)) is not None:
            gathered.data.copy_(held.values)

    def refresh(self) -> None:
        """Those of which the script has kept a view since the last block."""
        for parameter, held in self._held.items():
            held.checksum = checksums([held.values.copy_(self._fetch(parameter))])

    def write_back(self) -> None:
        for parameter, held in list(self._held.items()):
            if checksums([held.values]) != held.checksum:
                local(parameter).copy_(held.values[own_rows(parameter)])
            if not held.is_in_use():
                del self._held[parameter]
        self._written.clear()

    def _whole(self, tensor: Tensor) -> Tensor:
        if not self._is_parameter(tensor):
            return whole(tensor, "using a DTensor with a whole parameter") if is_sharded(tensor) else tensor
        if tensor not in self._held:
            self._free()
            self._held[tensor] = _Whole(values := self._fetch(tensor), checksums([values]))
        lent = torch.from_dlpack((held := self._held[tensor]).values)
        held.is_in_use()
        held.lent.append(StorageWeakRef(lent.untyped_storage()))
        return lent

    def _assign(self, parameter: Tensor, values: Tensor) -> None:
        """To its `data`. Views of what it had keep those values, as a backup must."""
        if (parameter.shape, parameter.dtype) != (values.shape, values.dtype):
            raise ValueError(
                "A sharded parameter keeps its shape and type. Change those before you shard it."
            )
        copy = values.detach().to(parameter.device, copy=True, memory_format=torch.contiguous_format)
        self._held[parameter] = _Whole(copy, [])

    def _divided(self, like: Tensor, tensor: Tensor) -> Tensor:
        tensor = self._whole(tensor) if self._is_parameter(tensor) and tensor in self._held else tensor
        return divided_like(like, tensor) if tensor.shape == like.shape else tensor

    def _free(self) -> None:
        for parameter in [
            p for p, held in self._held.items() if p not in self._written and not held.is_in_use()
        ]:
            if checksums([self._held[parameter].values]) == self._held[parameter].checksum:
                del self._held[parameter]
            else:
                self._written.add(parameter)


def _needs_values(function: Any) -> bool:
    if (name := getattr(function, "__name__", "")) in ("__get__", "__set__", "__delete__"):
        return getattr(function.__self__, "__name__", "") in _VIEWS
    return name not in _ABOUT
