"""Finds, in watched steps, where a block does not run as it would unsharded."""

import logging
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from samestep.nested import tensors_in
from samestep.runtime.devices.checksum import checksums
from samestep.step.dtensors import local
from samestep.step.sharding.lockstep import Unit
from samestep.text import printable

_log = logging.getLogger("samestep")


class BlockWatch:
    def __init__(self, *, speaks: bool) -> None:
        self._speaks = speaks
        self._edited: list[str] | None = None
        self._at_entry: dict[Unit, list[int]] = {}
        self._readers: dict[int, tuple[weakref.ref[Tensor], Unit]] = {}

    @contextmanager
    def around_sharding(self, block: Unit) -> Iterator[None]:
        """So that weights are seen inside FSDP2's hooks, where they are whole, and inputs outside them."""
        module, eager = block.module, torch.compiler.disable
        module.register_forward_pre_hook(eager(partial(self._on_gathered, block)), prepend=True)
        module.register_forward_hook(eager(partial(self._on_return, block)))
        yield
        on_call = eager(partial(self._on_call, block))
        module.register_forward_pre_hook(on_call, prepend=True, with_kwargs=True)

    @contextmanager
    def edits(self) -> Iterator[list[str]]:
        """The gathered weights that change in the block. FSDP2 drops such a change when it frees them."""
        self._edited = []
        try:
            yield self._edited
        finally:
            self._edited, self._at_entry, self._readers = None, {}, {}

    def _on_gathered(self, block: Unit, *_: object) -> None:
        if self._edited is not None:
            block.note_gathered()
            self._at_entry[block] = marks(block.gathered)

    def _on_return(self, block: Unit, *_: object) -> None:
        if self._edited is not None and block in self._at_entry:
            self._edited += changed(block.gathered, self._at_entry.pop(block))

    def _on_call(self, block: Unit, _: object, *inputs: object) -> None:
        if self._edited is None or not self._speaks or not torch.is_grad_enabled():
            return
        for tensor in filter(lambda tensor: tensor.requires_grad, tensors_in(inputs)):
            seen, first = self._readers.get(id(tensor), (lambda: None, block))
            if seen() is tensor and first is not block:
                self._speaks = False
                _log.warning(
                    "samestep: one tensor feeds both %s and %s, so the last bits may differ from an "
                    "unsharded run's. Sharded, they are the same on any number of processes.",
                    *map(printable, (first.name, block.name)),
                )
                return
            self._readers[id(tensor)] = weakref.ref(tensor), block


def marks(weights: Mapping[str, Tensor]) -> list[int]:
    return checksums(map(local, weights.values()))


def changed(weights: Mapping[str, Tensor], before: list[int]) -> list[str]:
    sums = zip(weights, before, marks(weights), strict=True)
    return [name for name, then, now in sums if then != now]
