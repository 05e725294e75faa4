"""Whether a backward pass may run another inside it, as reentrant checkpoints do.

The inner pass reaches parameters that the graph does not show, and can yield one's gradient in several parts.
Those must be summed with each other before they meet another micro-batch's, so nothing may be folded early.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

# Stands for all that a graph does not show, such as hooks.
_ANYTHING = object


class Graph(NamedTuple):
    # By id.
    leaves: set[int]
    # It has custom autograd functions, which may yet reach more than they did when they were tried.
    may_hide: bool
    # Its leaves' gradients may be folded as they come.
    is_trusted: bool


class Nesting:
    """Only Python code can nest, so each custom function is tried once with care before it is trusted."""

    def __init__(self) -> None:
        self._leaf_kind = type(get_gradient_edge(torch.zeros((), device="cpu", requires_grad=True)).node)
        self._trusted: set[type] = set()
        self._on_trial: set[type] = set()
        self._nests = False

    def look(self, roots: Iterable[Tensor]) -> Graph:
        leaves: set[int] = set()
        kinds: set[type] = {_ANYTHING}
        reruns_code = False
        stack: list[Any] = [get_gradient_edge(root).node for root in roots]
        seen = {None, *stack}
        while stack:
            node = stack.pop()
            if (kind := type(node)) is self._leaf_kind:
                leaves.add(id(node.variable))
            elif issubclass(kind, BackwardCFunction):
                kinds.add(kind)
                # A checkpoint keeps the code that it will run again, which may reach anything in any pass.
                reruns_code |= any(map(callable, vars(node).values()))
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
        self._on_trial = kinds - self._trusted
        return Graph(leaves, len(kinds) > 1, not (self._nests or reruns_code or self._on_trial))

    def learn(self, *, nested: bool) -> None:
        """After a pass that showed whether it nests."""
        self._nests |= nested
        self._trusted |= self._on_trial
