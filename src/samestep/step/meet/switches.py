"""What a pass may switch for the length of a block, which a meeting can fall into."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import nn
from torch.backends import cuda, cudnn, mkldnn

from samestep.step.dtensors import is_sharded


def _attribute(holder: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return partial(getattr, holder, name), partial(setattr, holder, name)


def _unless_mixed(read: Callable[[], Any]) -> Any:
    """torch's older TF32 switches raise once the newer have been used."""
    with suppress(RuntimeError):
        return read()
    return None


# Each is read and written. The older switches for TF32 set the newer, and so come first.
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (torch._C._get_overrideable_sdp_enabled, torch._C._set_sdp_use_overrideable),
    (torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order),
    *(_attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    _attribute(mkldnn, "enabled"),
    (partial(_unless_mixed, torch.get_float32_matmul_precision), torch.set_float32_matmul_precision),
    (partial(_unless_mixed, partial(getattr, cudnn, "allow_tf32")), partial(setattr, cudnn, "allow_tf32")),
    _attribute(cuda.matmul, "fp32_precision"),
    _attribute(cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
]


class Switches:
    """torch's choices of kernels, and which parameters the modules hold and train, as the step finds them."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._switches = _read()
        tables = (m._parameters for m in modules if isinstance(m._parameters, dict) and m._parameters)
        # FSDP2 puts other tensors in the places of shards, for all passes at once.
        self._tables = [table for table in tables if not any(map(is_sharded, table.values()))]
        self._held = list(map(dict, self._tables))
        self._flat = list(chain.from_iterable(map(dict.values, self._tables)))
        self._parameters = [parameter for parameter in self._flat if parameter is not None]
        self._trained = [parameter.requires_grad for parameter in self._parameters]

    def set_aside(self) -> Callable[[], None]:
        """Leaves all as the step found it, and returns what puts the running pass's back."""
        swaps: list[Callable[[bool], None]] = []
        if (switches := _read()) != self._switches:
            swaps.append(lambda own: _write(switches if own else self._switches))
        if (trained := [parameter.requires_grad for parameter in self._parameters]) != self._trained:
            swaps.append(lambda own: self._train(trained if own else self._trained))
        if not all(map(is_, chain.from_iterable(map(dict.values, self._tables)), self._flat)):
            held = list(map(dict, self._tables))
            swaps.append(lambda own: self._hold(held if own else self._held))

        def swap(own: bool) -> None:
            for each in swaps:
                each(own)

        swap(False)
        return partial(swap, True)

    def _train(self, trained: list[bool]) -> None:
        for parameter, trains in zip(self._parameters, trained, strict=True):
            parameter.requires_grad_(trains)

    def _hold(self, held: list[dict[str, Any]]) -> None:
        for table, content in zip(self._tables, held, strict=True):
            table.update(content)


def _read() -> list[Any]:
    return [read() for read, _ in _SWITCHES]


def _write(values: list[Any]) -> None:
    for (read, write), value in zip(_SWITCHES, values, strict=True):
        if value is not None and read() != value:
            write(value)
