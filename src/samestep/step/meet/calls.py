"""One rank's part in a collective, and what all of them together give."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import samestep

_PLUMBING = tuple(os.path.join(package.__path__[0], "") for package in (torch, samestep))
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Call(NamedTuple):
    name: str
    # What must be alike on all ranks, beside the name.
    options: tuple[Any, ...] = ()
    tensors: Sequence[Tensor] = ()
    # Anything else that the others need. It is pickled.
    value: Any = None
    # Whether its ranks must have tensors of one size, though they may be rows of their samples.
    moves_rows: bool = False
    # The script's line, and its micro-batch's samples.
    site: str = ""
    samples: int = 0

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.options))}) {self.site}"


class Meeting:
    """Every rank's call, in order. A process's micro-batches share it, and so do each computation once."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self._results: dict[object, Any] = {}

    def once(self, key: object, compute: Callable[[], Any]) -> Any:
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def tensors(self, index: int = 0) -> list[Tensor]:
        return [call.tensors[index] for call in self.calls]

    def reduced(self, operator: str, index: int = 0) -> Tensor:
        result: Tensor = self.once((operator, index), lambda: combined(self.tensors(index), operator))
        return result


# Hands in this rank's call, and returns when all ranks have.
Meet = Callable[[Call], Meeting]


def combined(tensors: Sequence[Tensor], operator: str) -> Tensor:
    """From the first rank to the last. Half precision adds up in fp32."""
    first = tensors[0]
    wide = first.to(torch.promote_types(first.dtype, torch.float32)) if first.is_floating_point() else first
    total = reduce(_COMBINE[operator], tensors[1:], wide)
    if operator == "AVG":
        total = torch.div(total, len(tensors), rounding_mode=None if first.is_floating_point() else "trunc")
    return total.to(first.dtype)


def is_operator(name: str) -> bool:
    return name in _COMBINE


def form(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def site() -> str:
    """The line that has called torch or samestep."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PLUMBING):
        if frame.f_code.co_name == "_engine_run_backward":
            return "in backward"
        frame = frame.f_back
    return (
        "" if frame is None else f"at {frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}"
    )
