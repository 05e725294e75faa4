"""FSDP2 gives each rank a run of every tensor's rows. This moves values between those and whole tensors."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.runtime.comm.broadcast import broadcast, is_writable
from samestep.runtime.comm.group import Group, Message
from samestep.runtime.run import active_context


def is_sharded(value: object) -> bool:
    """By name, since importing the class takes a second."""
    return type(value).__name__ == "DTensor"


def rows_of(tensor: Tensor, rank: int, processes: int) -> slice:
    each = -(-len(tensor) // processes)
    return slice(min(rank * each, len(tensor)), min((rank + 1) * each, len(tensor)))


def own_rows(sharded: Any) -> slice:
    return rows_of(sharded, sharded.device_mesh.get_rank(), sharded.device_mesh.size())


@torch.no_grad()
def local(tensor: Any) -> Tensor:
    """What this process holds of it."""
    held: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return held.detach()


def from_rows(like: Any, rows: Tensor) -> Tensor:
    """A tensor that is divided as `like` is, of which this process holds `rows`."""
    sharded: Tensor = type(like).from_local(
        rows.to(like.device), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return sharded


def divided_like(like: Tensor, value: Tensor) -> Tensor:
    """A whole tensor, in the form that `like` can copy from."""
    if not is_sharded(like) or is_sharded(value):
        return value
    return from_rows(like, value.detach()[own_rows(like)])


def stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Has a tensor's form and takes no memory. No finite weight equals it, so none is mistaken for it."""
    value = torch.inf if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device=device).expand(*shape)


class Request(NamedTuple):
    """One rank's wish for a run of a tensor's flat values."""

    tensor: Tensor
    span: range
    rank: int


def fetch(group: Group, requests: Sequence[Request]) -> list[Tensor]:
    """The values of this rank's requests. All processes pass the same, having made sure that all do."""
    values = [local(c.tensor).new_empty(len(c.span)) for c in requests if c.rank == group.rank]
    held, claimed = _messages(group, requests, values, inward=True)
    group.transfer(held, claimed)()
    return values


def put_back(group: Group, requests: Sequence[Request], values: Sequence[Tensor]) -> None:
    """The reverse of `fetch`. Of a plain tensor, every process gets a copy."""
    held, claimed = _messages(group, requests, values, inward=False)
    group.transfer(claimed, held)()


def whole(tensor: Any, call: str, to: int | None = None) -> Tensor:
    """A tensor's values everywhere, or on rank `to` with a stand-in elsewhere. Joint if it is sharded."""
    if not is_sharded(tensor):
        return tensor.detach()  # type: ignore[no-any-return]
    if tensor.device_mesh.size() == 1:
        return local(tensor)
    if (context := active_context()) is None:
        raise RuntimeError(
            f"{call} needs the other processes' shards, and the run has ended. Call it on every process, "
            "inside the `with samestep.init()` block."
        )
    group = context.group
    group.gather(call)
    ranks = range(group.size) if to is None else [to]
    values = fetch(group, [Request(tensor, range(tensor.numel()), rank) for rank in ranks])
    return values[0].view(tensor.shape) if values else stand_in(tensor.shape, tensor.dtype, tensor.device)


def broadcast_unsharded(group: Group, call: str, model: nn.Module) -> None:
    """Give every process rank 0's buffers, and its parameters but for the shards."""
    tensors = chain(model.parameters(), model.buffers())
    broadcast(group, call, (tensor for tensor in tensors if not is_sharded(tensor) and is_writable(tensor)))


def _messages(
    group: Group, requests: Sequence[Request], values: Sequence[Tensor], *, inward: bool
) -> tuple[list[Message], list[Message]]:
    """Views of the shards, and of `values`, that must travel. What stays on this process is copied now."""
    held: list[Message] = []
    claimed: list[Message] = []
    own = iter(values)
    for request in requests:
        value = next(own) if request.rank == group.rank else None
        for rank, in_shard, in_claim in _overlaps(request, group.size):
            shard = local(request.tensor).view(-1)[in_shard] if rank == group.rank else None
            if shard is not None and value is not None:
                target, source = (value[in_claim], shard) if inward else (shard, value[in_claim])
                target.copy_(source)
            elif shard is not None:
                held.append((shard, request.rank))
            elif value is not None:
                claimed.append((value[in_claim], rank))
    return held, claimed


def _overlaps(request: Request, processes: int) -> Iterator[tuple[int, slice, slice]]:
    """Each rank that holds some of the request, with where that lies in its shard and in the request."""
    tensor, span, _ = request
    if not span:
        return
    if not is_sharded(tensor):
        yield from ((rank, slice(span.start, span.stop), slice(None)) for rank in range(processes))
        return
    each = rows_of(tensor, 0, processes).stop * (tensor.numel() // len(tensor))
    for rank in range(span.start // each, (span.stop - 1) // each + 1):
        first = rank * each
        start, stop = max(span.start, first), min(span.stop, first + each)
        yield rank, slice(start - first, stop - first), slice(start - span.start, stop - span.start)
