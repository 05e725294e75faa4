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
from samestep.overrides import overriding
from samestep.runtime.devices.checksum import checksums
from samestep.step.dtensors import divided_like, is_sharded, local, own_rows
from samestep.step.sharding.lockstep import Lockstep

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
    # Every process has asked for it, so all are at one place in the code.
    is_joint: bool
    checksum: list[int]
    # Of the memory that the script was given, which dies with the last view of it.
    lent: list[StorageWeakRef] = field(default_factory=list)


class Wholes(TorchFunctionMode):
    """What the script writes to one goes back to the shards. One that it has let go of is freed.

    Attributes:
        is_open: Only then does it act.
    """

    def __init__(self, lockstep: Lockstep) -> None:
        super().__init__()
        self._lockstep, self.is_open = lockstep, False
        self._held: dict[Tensor, _Whole] = {}

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, getattr(function, "__name__", "")
        is_attribute = name in ("__get__", "__set__", "__delete__")
        needs_values = (
            getattr(function.__self__, "__name__", "") in _VIEWS if is_attribute else name not in _ABOUT
        )
        if not (self.is_open and needs_values):
            return function(*arguments, **options)
        tensors = list(tensors_in((arguments, options)))
        if not any(map(is_sharded, tensors)):
            return function(*arguments, **options)
        if name == "__set__" and self._lockstep.has_parameter(arguments[0]):
            function = _assign
        change: Callable[[Tensor], Tensor] = self._whole
        if others := [t for t in tensors if is_sharded(t) and not self._lockstep.has_parameter(t)]:
            self.write_back()  # The script's own DTensor decides the form.
            change = partial(_divided, others[0])
        arguments, options = map_leaves((arguments, options), change, torch.is_tensor)
        return function(*arguments, **options)

    def refresh(self) -> None:
        """Those of which the script has kept a view since the last block."""
        for parameter, whole in self._held.items():
            values, whole.is_joint = self._lockstep.parameter(parameter)
            whole.checksum = checksums([whole.values.copy_(values)])

    def write_back(self, only: Tensor | None = None) -> None:
        """With `only`, for a process that asks for it while this one may be ahead of it."""
        with overriding(self, is_open=False):
            for parameter, whole in list(self._held.items()):
                if only is None or (parameter is only and whole.is_joint):
                    self._settle(parameter, whole, writes=True)

    def _whole(self, tensor: Tensor) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        if tensor not in self._held:
            for parameter, whole in list(self._held.items()):
                if all(each.expired() for each in whole.lent):
                    self._settle(parameter, whole, writes=whole.is_joint)
            values, is_joint = self._lockstep.parameter(tensor)
            self._held[tensor] = _Whole(values, is_joint, checksums([values]))
        whole = self._held[tensor]
        lent = torch.from_dlpack(whole.values)
        whole.lent = [each for each in whole.lent if not each.expired()]
        whole.lent.append(StorageWeakRef(lent.untyped_storage()))
        return lent

    def _settle(self, parameter: Tensor, whole: _Whole, *, writes: bool) -> None:
        if (now := checksums([whole.values])) != whole.checksum:
            if not writes:
                return
            local(parameter).copy_(whole.values[own_rows(parameter)])
            whole.checksum = now
        if all(each.expired() for each in whole.lent):
            del self._held[parameter]


def wholes_of(lockstep: Lockstep) -> Wholes:
    """One for all of a run's sharded models."""
    if not isinstance(wholes := getattr(lockstep.before_lending, "__self__", None), Wholes):
        lockstep.before_lending = (wholes := Wholes(lockstep)).write_back
    return wholes


def _divided(like: Tensor, tensor: Tensor) -> Tensor:
    return divided_like(like, tensor) if tensor.shape == like.shape else tensor


def _assign(whole: Tensor, values: Tensor) -> None:
    if (whole.shape, whole.dtype) != (values.shape, values.dtype):
        raise ValueError("A sharded parameter keeps its shape and type. Change those before you shard it.")
    whole.copy_(values.detach())
