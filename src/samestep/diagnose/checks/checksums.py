"""The bits of one computation of a micro-batch, to compare with another's."""

import torch
from torch import Tensor

from samestep.observers import GradientListener, Results
from samestep.runtime.devices.checksum import checksum, read_checksums


class Checksums:
    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def see(self, results: Results, *_: object) -> GradientListener:
        self._sums.update({name: checksum(torch.as_tensor(value)) for name, value in results.items()})
        return self._on_gradient

    def read(self) -> dict[str, int]:
        """Checksums, by what they are of."""
        return dict(zip(self._sums, read_checksums(list(self._sums.values())), strict=True))

    def _on_gradient(self, name: str, gradient: Tensor) -> None:
        self._sums[f"the gradient of {name!r}"] = checksum(gradient)
