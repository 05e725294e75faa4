"""The flat buffers that hold partial sums: a process's own, and those that a host shares."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from samestep.runtime.comm.group import Group
from samestep.step.exchange.layout import Segment
from samestep.step.exchange.routes import Routes
from samestep.step.tree import Node

_CACHE_LINE = 64


def private_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(size, dtype=dtype, device=device)
    # NumPy asks the kernel for huge pages, on which a pass over the buffer takes a quarter less time.
    raw = torch.from_numpy(np.empty(size * dtype.itemsize + _CACHE_LINE, dtype=np.uint8))
    start = -raw.data_ptr() % _CACHE_LINE
    return raw[start : start + size * dtype.itemsize].view(dtype).zero_()


def shared_buffers(
    group: Group, routes: Routes, segments: Sequence[Segment]
) -> dict[Segment, dict[Node, Tensor]]:
    """One for each partial sum that goes to a relay of this host, or none without shared memory. Joint."""
    nodes = {rank: routes.nodes(rank) for rank in group.neighbours}
    places = [
        (segment, node)
        for segment in segments
        for rank in group.neighbours
        if rank != routes.relay(rank, segment.owner)
        for node in nodes[rank]
    ]
    sizes = [segment.bytes for segment, _ in places]
    buffers: dict[Segment, dict[Node, Tensor]] = {}
    if (region := group.share(sum(sizes))) is not None:
        parts = torch.frombuffer(region, dtype=torch.uint8).split(sizes)
        for (segment, node), part in zip(places, parts, strict=True):
            buffers.setdefault(segment, {})[node] = part.view(segment.dtype)
    return buffers
