"""Sums of a few small tensors from each micro-batch, in the tree's order, that end on rank 0."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.runtime.comm.group import Group
from samestep.step.tree import Node, halves, merges

Tensors = dict[Any, Tensor]
_Forms = dict[Any, tuple[torch.dtype, tuple[int, ...]]]
# What one process has, by node.
Holdings = dict[Node, _Forms]


class SmallSums:
    """For one step. A micro-batch may give any of the keys, or none."""

    def __init__(self, group: Group, device: torch.device, micro_batches: int) -> None:
        self._group, self._device, self._root = group, device, (0, micro_batches)
        self._own: dict[Node, Tensors] = {}

    def add(self, number: int, sums: Tensors) -> None:
        self._own[number, number + 1] = sums
        for left, right in merges(self._root, self._own):
            self._own[left[0], right[1]] = _added(self._own.pop(left), self._own.pop(right))

    def holdings(self) -> Holdings:
        return {
            node: {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in sums.items()}
            for node, sums in self._own.items()
        }

    def total(self, everyone: Sequence[Holdings]) -> Tensors:
        """A joint call. Empty on other ranks, and if micro-batch 0 is the only one."""
        holders = {node: (rank, forms) for rank, held in enumerate(everyone) for node, forms in held.items()}
        own, self._own = self._own, {}
        if holders.keys() <= {(0, 1)}:
            return {}

        def finish(node: Node) -> tuple[int, _Forms, Tensors] | None:
            """The rank that has the node's sums, their forms and, on that rank, the sums."""
            if node in holders:
                return *holders[node], own.get(node, {})
            left, right = map(finish, halves(node)) if node[1] - node[0] > 1 else (None, None)
            if left is None or right is None:
                return left or right
            return left[0], left[1] | right[1], _added(left[2], self._moved(*right, left[0]))

        whole = finish(self._root)
        assert whole is not None
        return self._moved(*whole, 0)

    def _moved(self, source: int, forms: _Forms, sums: Tensors, target: int) -> Tensors:
        group, keys = self._group, sorted(forms)
        if source == target or group.rank not in (source, target):
            return sums
        if group.rank == source:
            group.transfer([(sums[key], target) for key in keys], [])()
            return {}
        sums = {key: torch.empty(forms[key][1], dtype=forms[key][0], device=self._device) for key in keys}
        group.transfer([], [(sums[key], source) for key in keys])()
        return sums


def _added(left: Tensors, right: Tensors) -> Tensors:
    return left | right | {key: left[key] + right[key] for key in left.keys() & right.keys()}
