"""Copies rank 0's tensors to the other processes, many in one message."""

from collections.abc import Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from samestep.runtime.comm.group import Group

_MESSAGE_BYTES = 32 * 2**20
_ALIGNMENT = 16


def broadcast_model(group: Group, call: str, model: nn.Module) -> None:
    broadcast(group, call, filter(is_writable, chain(model.parameters(), model.buffers())))


@torch.no_grad()
def broadcast(group: Group, call: str, tensors: Iterable[Tensor]) -> None:
    for run in _messages(tensors) if group.size > 1 else ():
        if len(run) == 1 and _is_its_own_message(run[0]):
            group.broadcast(call, run[0].detach().view(-1).view(torch.uint8))
            continue
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in run]
        data = torch.zeros(sum(sizes), dtype=torch.uint8, device=run[0].device)
        views = [
            part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for part, tensor in zip(data.split(sizes), run, strict=True)
        ]
        if group.rank == 0:
            copy_all(views, run)
        group.broadcast(call, data)
        if group.rank != 0:
            copy_all(run, views)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One fused copy for each type."""
    by_type: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        pair = by_type.setdefault(target.dtype, ([], []))
        pair[0].append(target)
        pair[1].append(source)
    for pair in by_type.values():
        torch._foreach_copy_(*pair)


def is_writable(tensor: Tensor) -> bool:
    """False for sparse and expanded tensors, which training does not change in place."""
    if tensor.layout != torch.strided:
        return False
    strides = tensor.stride()
    return 0 not in strides or all(
        stride or size <= 1 for stride, size in zip(strides, tensor.shape, strict=True)
    )


def _is_its_own_message(tensor: Tensor) -> bool:
    """A large one, such as an embedding, needs no copy if it has the bytes that a copy would."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not (tensor.is_conj() or tensor.is_neg())
    fills = tensor.nbytes > _MESSAGE_BYTES and tensor.nbytes % _ALIGNMENT == 0
    return is_plain and fills and tensor.is_contiguous()


def _messages(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    run: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if run and (size + tensor.nbytes > _MESSAGE_BYTES or tensor.device != run[0].device):
            yield run
            run, size = [], 0
        run.append(tensor)
        size += tensor.nbytes
    if run:
        yield run
