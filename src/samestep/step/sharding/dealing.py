"""Deals micro-batches round-robin, so that their gradients reach an owner in the order of the sum."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from samestep.loading.batch import LocalBatch, MicroBatch
from samestep.nested import map_tensors
from samestep.runtime.run import Context


@contextmanager
def dealt_in_rounds(context: Context, call: str, local_batch: LocalBatch) -> Iterator[None]:
    """In this block, the process at position p has the micro-batches p, p + W and so on. A joint call."""
    loaded = local_batch.parts
    if 1 < context.group.size < local_batch.micro_batches:
        local_batch.parts = _exchange(context, call, loaded)
    try:
        yield
    finally:
        local_batch.parts = loaded


def _exchange(context: Context, call: str, parts: list[MicroBatch]) -> list[MicroBatch]:
    group = context.group
    ranks = [rank for host in group.hosts for rank in host]
    hands: dict[int, list[MicroBatch]] = {}
    for part in parts:
        hands.setdefault(ranks[part.number % group.size], []).append(part)
    own = hands.pop(group.rank, [])
    sends = [(_pack(hand), rank) for rank, hand in hands.items()]
    sizes = group.gather(call, {rank: len(data) for data, rank in sends})
    receives = [
        (torch.empty(sent[group.rank], dtype=torch.uint8, device="cpu"), rank)
        for rank, sent in enumerate(sizes)
        if group.rank in sent
    ]
    group.transfer(sends, receives)()
    for data, _ in receives:
        own += pickle.loads(data.numpy().data)
    return sorted(own, key=lambda part: part.number)


def _pack(parts: list[MicroBatch]) -> torch.Tensor:
    try:
        data = pickle.dumps(list(map(_on_host, parts)), pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"A sharded model's micro-batches travel between processes, and this one cannot: {error}. Have "
            "collate_fn return only what pickle takes, as loader workers need too."
        ) from error
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _on_host(part: MicroBatch) -> MicroBatch:
    return replace(part, data=map_tensors(part.data, lambda leaf: leaf.to("cpu")))
