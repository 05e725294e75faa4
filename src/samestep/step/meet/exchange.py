"""Brings every rank's call to every process, and checks that they are one collective."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from samestep.runtime.comm.errors import JobError, name_ranks
from samestep.runtime.comm.group import Group
from samestep.step.meet.calls import Call, Meeting
from samestep.weights.layout import as_bytes

# In place of a call: the pass has ended, or has raised.
ENDED, FAILED = "ended", "failed"
_ALIGNMENT = 16
_UNEQUAL = (
    "Their micro-batches have from {} to {} samples, and this collective needs equal sizes. Choose a "
    "batch_size that micro_batches divides, and drop_last=True."
)
_SAME_CALLS = "Each micro-batch is a rank, so all must make the same calls in the same order."
# What each process sends: by rank, its call with a description in place of each tensor.
Sent = dict[int, tuple[Any, ...]]


class Channel(Protocol):
    """A gather for which a process that is in another call, and has nothing to say, is called in."""

    bystander: Callable[[list[Any]], object] | None

    def meet(self, value: Any) -> list[Any]:
        """By process, with None for a bystander."""


def send(channel: Channel, group: Group, device: torch.device, size: int, own: Mapping[int, Call]) -> Meeting:
    """A joint call, in which processes without a rank take part through `receive`."""
    if group.size == 1:
        return _agreed(size, own)
    sent = {rank: (*call[:2], list(map(_describe, call.tensors)), *call[3:]) for rank, call in own.items()}
    return receive(group, device, size, channel.meet(sent), own)


def receive(
    group: Group, device: torch.device, size: int, everyone: Sequence[Sent | None], own: Mapping[int, Call]
) -> Meeting:
    by_process = [{rank: Call(*call) for rank, call in (sent or {}).items()} for sent in everyone]
    calls = {rank: call for each in by_process for rank, call in each.items()}
    _agreed(size, calls)
    room = max(sum(_room(t) for call in each.values() for t in call.tensors) for each in by_process)
    rows: Any = _gather_on_device(group, device, room, own) if room else [None] * group.size
    for process, each in enumerate(by_process):
        start = 0
        for rank, call in each.items() if process != group.rank else ():
            tensors = []
            for described in call.tensors:
                tensors.append(_rebuilt(described, rows[process], start, device))
                start += _room(described)
            calls[rank] = call._replace(tensors=tensors)
    calls.update(own)
    return Meeting([calls[rank] for rank in range(size)])


def _agreed(size: int, calls: Mapping[int, Call]) -> Meeting:
    ordered = [calls.get(rank, Call(ENDED)) for rank in range(size)]
    if len({call[:2] for call in ordered}) == 1 and ordered[0].name != FAILED:
        return Meeting(ordered)
    if (failed := next((rank for rank, call in enumerate(ordered) if call.name == FAILED), None)) is not None:
        raise JobError(f"The pass of micro-batch {failed} raised {ordered[failed].value}, so all have ended.")
    ranks: dict[str, list[int]] = {}
    for rank, call in enumerate(ordered):
        ranks.setdefault("did not come to it" if call.name == ENDED else str(call), []).append(rank)
    shown = "; ".join(f"{name_ranks(holders)}: {what}" for what, holders in list(ranks.items())[:4])
    samples = sorted({call.samples for call in ordered})
    is_size = len({call.name for call in ordered}) == 1 and len(samples) > 1
    raise JobError(
        f"The micro-batches of a step do not meet in one collective ({shown}). "
        f"{_UNEQUAL.format(samples[0], samples[-1]) if is_size else _SAME_CALLS}"
    )


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    """A CPU tensor's bytes travel with its description."""
    return (
        tensor.dtype,
        tuple(tensor.shape),
        as_bytes(tensor).numpy().tobytes() if tensor.is_cpu else tensor.nbytes,
    )


def _room(described: Any) -> int:
    return 0 if isinstance(described[2], bytes) else (described[2] // _ALIGNMENT + 1) * _ALIGNMENT


def _gather_on_device(group: Group, device: torch.device, room: int, own: Mapping[int, Call]) -> Tensor:
    rows, start = torch.empty(group.size, room, dtype=torch.uint8, device=device), 0
    for tensor in (tensor for call in own.values() for tensor in call.tensors if not tensor.is_cpu):
        rows[group.rank, start : start + tensor.nbytes] = as_bytes(tensor)
        start += _room(_describe(tensor))
    group.all_gather(rows.view(-1), rows[group.rank])
    return rows


def _rebuilt(described: Any, row: Any, start: int, device: torch.device) -> Tensor:
    dtype, shape, data = described
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu" if isinstance(data, bytes) else device)
    if isinstance(data, bytes):
        return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
    tensor: Tensor = row[start : start + data].view(dtype).view(shape)
    return tensor
