"""Whether a backward pass may run another inside it, as reentrant checkpoints do.

The inner pass reaches parameters that the graph does not show, and can yield one's gradient in several parts.
Those must be summed with each other before they meet another micro-batch's, so nothing may be folded early.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

# Stands for all that a graph does not show, such as hooks.
_ANYTHING = object


class Nesting:
    """Only Python code can nest, so each custom function is tried once with care before it is trusted."""

    def __init__(self) -> None:
        self._trusted: set[type] = set()
        self._nests = False
        self._on_trial: set[type] = set()

    def look(self, roots: Iterable[Tensor]) -> tuple[set[int], bool]:
        """The ids of the graph's leaves, and whether they can be trusted to be all that backward reaches."""
        leaves: set[int] = set()
        kinds: set[type] = {_ANYTHING}
        stack: list[Any] = [get_gradient_edge(root).node for root in roots]
        seen = {None, *stack}
        while stack:
            node = stack.pop()
            if (kind := type(node)).__name__ == "AccumulateGrad":
                leaves.add(id(node.variable))
            elif hasattr(kind, "apply"):
                kinds.add(kind)
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
        self._on_trial = kinds - self._trusted
        # A checkpoint around frozen layers shows nothing, until they thaw.
        is_checkpoint = any("Checkpoint" in kind.__name__ for kind in self._on_trial)
        self._on_trial = set() if is_checkpoint else self._on_trial
        return leaves, not (self._nests or is_checkpoint or self._on_trial)

    def learn(self, *, nested: bool) -> None:
        """After a careful pass."""
        self._nests |= nested and bool(self._on_trial)
        self._trusted |= self._on_trial
