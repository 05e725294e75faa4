"""Lets a part of a sharded model run by itself outside a pass, as `generate` runs an encoder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from samestep.step.dtensors import is_sharded
from samestep.step.sharding.lockstep import Unit


class PartCalls:
    """FSDP2 gathers the parameters outside the blocks only when the whole model is called."""

    def __init__(
        self,
        root: Unit,
        blocks: list[Unit],
        declare_root: Callable[[], None],
        on_gathered: Callable[[Unit], None],
    ) -> None:
        self._root, self._declare_root, self._on_gathered = root, declare_root, on_gathered
        in_blocks = {module for block in blocks for module in block.module.modules()}
        outside = {
            p for module in root.module.modules() if module not in in_blocks for p in module.parameters(False)
        }
        # Whether each needs the root's parameters.
        self._parts = {block.module: False for block in blocks} | {
            module: True
            for module in root.module.modules()
            if module not in in_blocks and any(is_sharded(p) and p in outside for p in module.parameters())
        }
        self._parts[root.module] = False
        self._gatherer: nn.Module | None = None
        self._hooks: list[RemovableHandle] = []
        self._listen()

    @contextmanager
    def not_needed(self) -> Iterator[None]:
        """In a step the root stays gathered, and these hooks would break a compiled graph."""
        while self._hooks:
            self._hooks.pop().remove()
        try:
            yield
        finally:
            self._listen()

    def _listen(self) -> None:
        before, after = map(torch.compiler.disable, (self._before, self._after))
        for module in self._parts if not self._hooks else ():
            self._hooks.append(module.register_forward_pre_hook(before, prepend=True))
            self._hooks.append(module.register_forward_hook(after, always_call=True))

    def _before(self, module: nn.Module, _: object) -> None:
        self._declare_root()
        if self._parts[module] and not self._root.is_gathered():
            self._gatherer = module
            self._root.module.unshard()
            self._on_gathered(self._root)

    def _after(self, module: nn.Module, *_: object) -> None:
        if module is self._gatherer:
            self._gatherer = None
            self._root.module.reshard()
