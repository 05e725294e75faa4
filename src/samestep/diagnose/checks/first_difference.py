"""Follows a pass module by module, to name the first whose bits differ from one run to the next."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from samestep.nested import tensors_in
from samestep.runtime.devices.checksum import checksum, is_plain_tensor, read_checksums

_OUTSIDE = "the loss function"


class Trace:
    """Of one pass: the checksums of what modules take and give, and of what each node of backward gives.

    They are in the order of computing, so up to the first that differs, all code had the same inputs.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._names = {id(module): name for name, module in modules.items()}
        self._places: list[str] = []
        self._sums: list[Tensor] = []
        self._running, self._nodes = [_OUTSIDE], set[Any]()

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with (
                torch.compiler.set_stance("force_eager"),  # Hooks do not run inside compiled code.
                register_module_forward_pre_hook(self._enter),
                register_module_forward_hook(self._leave, always_call=True),
            ):
                yield
        finally:
            self._nodes = set()

    def end_forward(self, results: Mapping[str, Any]) -> None:
        self._see(_OUTSIDE, results)

    def first_difference(self, other: "Trace") -> str | None:
        events = (zip(trace._places, read_checksums(trace._sums), strict=True) for trace in (self, other))
        return next((one[0] for one, two in zip(*events, strict=False) if one != two), None)

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        caller, kind = self._running[-1], type(module).__name__
        name = self._names.get(id(module))
        self._running.append(f"{name} ({kind})" if name else kind)
        self._see(caller, inputs)

    def _leave(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        self._see(self._running.pop(), outputs)

    def _see(self, owner: str, values: Any) -> None:
        """The nodes that lead to these values, and that no module has claimed, are the owner's."""
        self._record(f"the forward of {owner}", values)
        pending = [tensor.grad_fn for tensor in tensors_in(values)]
        while pending:
            # A parameter's own node outlives the pass, and so would a hook on it.
            if (node := pending.pop()) is not None and node not in self._nodes and node.next_functions:
                self._nodes.add(node)
                node.register_hook(partial(self._record, f"the backward of {owner}, at {node.name()}"))
                pending += [child for child, _ in node.next_functions]

    def _record(self, place: str, values: Any, *_: object) -> None:
        for tensor in filter(is_plain_tensor, tensors_in(values)):
            self._places.append(place)
            self._sums.append(checksum(tensor))
