"""Gathers nested values whose tensors may differ in number and shape from process to process."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from samestep.nested import map_leaves
from samestep.runtime.run import Context

T = TypeVar("T")


class _Sent(NamedTuple):
    """A tensor on its way. An array pickles many times faster."""

    data: Any
    dtype: torch.dtype
    shape: tuple[int, ...]
    was_on_device: bool


def gather_nested(context: Context, call: str, own: T) -> list[T]:
    """Every process's value, by rank. What was on a process's device is on this one's."""
    if (group := context.group).size == 1:
        return [own]

    def unpack(sent: _Sent) -> Tensor:
        tensor = torch.empty(sent.shape, dtype=sent.dtype, device="cpu")
        tensor.reshape(-1).view(torch.uint8).numpy()[:] = sent.data
        return tensor.to(context.device) if sent.was_on_device else tensor

    everyone = group.gather(call, map_leaves(own, _pack, _is_dense))
    return [
        own if rank == group.rank else map_leaves(theirs, unpack, lambda leaf: isinstance(leaf, _Sent))
        for rank, theirs in enumerate(everyone)
    ]


def detached(data: T) -> T:
    return map_leaves(data, Tensor.detach, lambda leaf: isinstance(leaf, Tensor))  # type: ignore[no-any-return]


def _pack(tensor: Tensor) -> _Sent:
    flat = tensor.detach().resolve_conj().to("cpu").reshape(-1).clone(memory_format=torch.contiguous_format)
    return _Sent(flat.view(torch.uint8).numpy(), tensor.dtype, tuple(tensor.shape), not tensor.is_cpu)


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
