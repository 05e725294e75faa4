"""The modules' state that each of a process's micro-batches has to itself, while they take turns."""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from samestep.runtime.comm.broadcast import copy_all
from samestep.runtime.objects.origin import is_metric
from samestep.step.passes.buffers import Buffers, BufferSnapshot, is_torchs

Table = dict[str, Any]
_END = (object(),)


class OwnState:
    """Attributes and buffers. A tensor stays the same object, and has other memory in each pass.

    Build it inside the first pass, which keeps the memory that the step began with.
    """

    def __init__(
        self, modules: Iterable[nn.Module], tables: Iterable[Table], buffers: Buffers, start: BufferSnapshot
    ) -> None:
        """A pass has its own entries in the `tables` too."""
        unique = {id(m): m for m in chain(modules, buffers.modules.values()) if not is_metric(m)}.values()
        of_modules = chain(map(vars, unique), (m._buffers for m in unique if m._buffers or not is_torchs(m)))
        self._tables = list({id(t): t for t in chain(of_modules, tables) if isinstance(t, dict)}.values())
        self._tensors = tuple({id(t): t for t in _written(buffers, start)}.values())
        self._shared = [
            start.tables[n][k] for n, k in start.values if isinstance(buffers.modules[n], nn.SyncBatchNorm)
        ]
        self._held: list[Tensor] | None = None
        self._views = [table.values() for table in self._tables]
        first, self._go_home = list(map(dict, self._tables)), self._tensors_aside()
        self._give_copies([tensor.data for tensor in self._tensors])
        buffers.rewind(start)
        self._base, self._flat = list(map(dict, self._tables)), list(chain(*self._views, _END))
        self._start = [tensor.data for tensor in self._tensors]
        self._fill(dict(enumerate(first)))
        self._go_home()

    def begin_pass(self) -> None:
        """Any but the first."""
        self._give_copies(self._start)

    def hold_shared(self) -> None:
        """As the first pass ends. Its end puts back the statistics that it wrote for all."""
        if self._held is None:
            self._held = [tensor.clone() for tensor in self._shared]

    def end_first_pass(self) -> None:
        self._go_home = self._tensors_aside()

    def end_step(self) -> None:
        self._go_home()

    def set_aside(self) -> Callable[[], None]:
        """Leaves the tables as a pass finds them, and returns what puts this pass's state back."""
        put_tensors_back, own = self._tensors_aside(), self._tables_aside()

        def put_back() -> None:
            if self._held is not None:  # A pass that has ended has put nothing aside.
                self._tables_aside()
            self._fill(own)
            if self._held:
                copy_all([tensor.data for tensor in self._shared], self._held)
            put_tensors_back()

        return put_back

    def _tables_aside(self) -> dict[int, Table]:
        own = {}
        if not all(map(is_, chain(*self._views, _END), self._flat)):
            for at, (now, then) in enumerate(zip(self._tables, self._base, strict=True)):
                if len(now) != len(then) or not all(map(is_, now.values(), then.values())):
                    own[at] = dict(now)
            self._fill({at: self._base[at] for at in own})
        return own

    def _fill(self, contents: dict[int, Table]) -> None:
        for at, content in contents.items():
            self._tables[at].clear()
            self._tables[at].update(content)

    def _give_copies(self, memory: list[Tensor]) -> None:
        for tensor, values in zip(self._tensors, memory, strict=True):
            tensor.data = values.clone()

    def _tensors_aside(self) -> Callable[[], None]:
        memory = [tensor.data for tensor in self._tensors]
        # Or one pass's write would look to autograd like a change to what another has saved.
        versions = torch.autograd._unsafe_preserve_version_counter(self._tensors)

        def put_back() -> None:
            for tensor, values in zip(self._tensors, memory, strict=True):
                tensor.data = values
            versions.__exit__()

        return put_back


def _written(buffers: Buffers, start: BufferSnapshot) -> Iterable[Tensor]:
    """All passes find the same in a SyncBatchNorm, which only the first writes."""
    for name, key in start.values:
        module, tensor = buffers.modules[name], start.tables[name][key]
        if not (isinstance(module, nn.SyncBatchNorm) or tensor.is_inference()):
            yield tensor
    yield from (start.attributes.values[name][key] for name, key in start.attributes.tensors)
