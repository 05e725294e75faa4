"""Kernels over many tensors, whose result for each does not depend on the rest of the list.

CUDA picks one kernel for a whole list, and another if types are mixed or a tensor is empty. Which tensors
share a list follows ownership, and so the number of processes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_ZERO = torch.zeros((), device="cpu")


class TensorList:
    """Of dense real tensors on one device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        places: dict[torch.dtype, list[int]] = {}
        for place, tensor in enumerate(tensors):
            if tensor.numel():
                places.setdefault(tensor.dtype, []).append(place)
        self._kinds = [(alike, [tensors[place] for place in alike]) for alike in places.values()]

    def norms(self) -> list[Tensor]:
        found = [_ZERO] * len(self._tensors)
        for places, tensors in self._kinds:
            for place, norm in zip(places, torch._foreach_norm(tensors), strict=True):
                found[place] = norm
        return found

    def scale(self, factor: float) -> None:
        for _, tensors in self._kinds:
            torch._foreach_mul_(tensors, factor)
