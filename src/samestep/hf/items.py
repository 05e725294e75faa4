"""`num_items_in_batch`, in the form that makes every kind of loss come out as the batch's.

A step takes the mean of its passes' losses, as DDP does. Each pass is told the mean count of a micro-batch.
So a sum over that count, a plain mean, and the two added up, as with an auxiliary loss, are all right.
"""

from typing import Any

import torch
from torch import Tensor

from samestep.nested import map_leaves, tensors_in

_SCALING = {"mul", "multiply", "div", "divide", "true_divide", "truediv", "rmul", "imul", "itruediv", "idiv"}


def mean_count(total: float, ranks: int, device: torch.device) -> Tensor:
    """In a type in which dividing by it and by the ranks rounds as dividing by the total does."""
    is_exact = ranks.bit_count() == 1 or device.type == "mps"
    return torch.full((), total / ranks, dtype=torch.float32 if is_exact else torch.float64, device=device)


class Processes(int):
    """`num_processes`, for a loss that the script has written.

    Code for DDP divides the count by the processes, or multiplies what it has divided by the count. That is
    done already, so such a product is left as it is.
    """

    items: Tensor

    @staticmethod
    def beside(items: Tensor, ranks: int) -> "Processes":
        processes = Processes(ranks)
        processes.items = items.requires_grad_()  # So that the graph shows what depends on it.
        return processes

    def __floordiv__(self, other: int) -> int:
        """As by the size of tensor parallelism."""
        return self if other == 1 else int(self) // other

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        scales = getattr(function, "__name__", "").strip("_") in _SCALING

        def plain(processes: "Processes") -> int:
            is_done = scales and any(_depends(each, processes.items) for each in tensors_in(arguments))
            return 1 if is_done else int(processes)

        both = map_leaves((arguments, options or {}), plain, lambda value: isinstance(value, cls))
        return function(*both[0], **both[1])


def _depends(value: Tensor, leaf: Tensor) -> bool:
    pending: list[Any] = [value.grad_fn]
    seen = set()
    while pending and value is not leaf:
        if (node := pending.pop()) is not None and node not in seen:
            if getattr(node, "variable", None) is leaf:
                return True
            seen.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    return value is leaf
