"""Modules that run in a pass and are not part of the model, such as a teacher or a criterion."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from samestep.runtime.checksum import checksums
from samestep.runtime.hidden.marks import is_plain_tensor
from samestep.step.passes.buffers import Buffers, modules_of_steps

PREFIX = "outside "
# Finding out whether larger buffers change is not worth a copy of them. They may be quantized weights.
_LARGEST_COPIED_BYTES = 64 * 2**20


class Outside:
    """Their buffers are treated as the model's are, once one of a Step's first passes has changed them.

    Attributes:
        modules: Those that the loss can reach, by `PREFIX` and their path.
        ran: Those that were seen to run, reachable or not.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self.modules: dict[str, nn.Module] = {}
        self.ran: WeakSet[nn.Module] = WeakSet()
        self._on_trial: list[str] = []

    def find(self, objects: Mapping[str, Any]) -> None:
        own = set(map(id, self._buffers.own.values()))
        self.modules = {
            PREFIX + path: value
            for path, value in objects.items()
            if issubclass(type(value), nn.Module) and id(value) not in own
        }

    def put_on_trial(self) -> None:
        """Have passes start from the same buffers, before it is known whether they change any."""
        small, total = {}, 0
        for name, module in sorted(self.modules.items(), key=lambda entry: _buffer_bytes(entry[1])):
            if (total := total + _buffer_bytes(module)) <= _LARGEST_COPIED_BYTES:
                small[name] = module
        self._on_trial += self._buffers.include(small)

    def changed(self, names: set[str]) -> None:
        self._buffers.shared |= names.intersection(self._on_trial)

    def end_trial(self) -> None:
        self._buffers.exclude([name for name in self._on_trial if name not in self._buffers.shared])
        self._on_trial = []

    def forget(self) -> None:
        """Between looks, only those that ran are held, so that the script can free the rest."""
        running = set(self._running())
        self.modules = {name: module for name, module in self.modules.items() if _root(name) in running}

    def marks(self, *, running_only: bool) -> dict[str, int]:
        """For each outermost module, a checksum of the parameters and persistent buffers that it holds."""
        wanted = set(self._running()) if running_only else set(map(_root, self.modules))
        tensors: dict[str, list[Tensor]] = {}
        for name, module in self.modules.items():
            if _root(name) in wanted:
                persistent = (
                    b for key, b in module._buffers.items() if key not in module._non_persistent_buffers_set
                )
                own = filter(is_plain_tensor, chain(module._parameters.values(), persistent))
                tensors.setdefault(_root(name), []).extend(tensor for tensor in own if tensor is not None)
        return {root: sum(checksums(own)) % 2**63 for root, own in tensors.items() if own}

    def trained_elsewhere(self) -> set[str]:
        """The outermost modules that another Step trains."""
        trained = modules_of_steps()
        return {_root(name) for name, module in self.modules.items() if id(module) in trained}

    def _running(self) -> Iterator[str]:
        return (_root(name) for name, module in self.modules.items() if module in self.ran)


def _root(name: str) -> str:
    return name.removeprefix(PREFIX).partition(".")[0]


def _buffer_bytes(module: nn.Module) -> int:
    buffers = module._buffers.values()
    return sum(
        b.nbytes if is_plain_tensor(b) else _LARGEST_COPIED_BYTES + 1 for b in buffers if b is not None
    )
