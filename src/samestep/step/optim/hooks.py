"""What runs around `optimizer.step()`: the script's hooks, and our refusal of its own calls."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any

from torch.optim import Optimizer

_TORCH = importlib.import_module("torch.optim.optimizer")  # torch.optim deletes its name for it.


def has_step_hooks(optimizer: Optimizer) -> bool:
    """For one of torch's own: its hooks, those for every optimizer, or a function in place of its `step`.

    torch has no public way to ask.
    """
    step = vars(optimizer).get("step")
    if isinstance(step, _GuardedStep):
        step = step.shadowed
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _TORCH._global_optimizer_pre_hooks
        or _TORCH._global_optimizer_post_hooks
        # A scheduler puts a wrapper of the class's own function there.
        or (step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step)
    )


@contextmanager
def refusing_steps(optimizer: Optimizer, unless: Callable[[], bool]) -> Iterator[None]:
    """Not by a hook, which an optimizer that never calls `Optimizer.__init__` would not run."""
    vars(optimizer)["step"] = guard = _GuardedStep(optimizer, unless)
    try:
        yield
    finally:
        if guard.shadowed is None:
            del vars(optimizer)["step"]
        else:
            vars(optimizer)["step"] = guard.shadowed


class _GuardedStep:
    def __init__(self, optimizer: Optimizer, unless: Callable[[], bool]) -> None:
        update_wrapper(self, optimizer.step)  # Schedulers look for their mark on it.
        self.shadowed = vars(optimizer).get("step")
        self._step, self._unless = optimizer.step, unless

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._unless():
            raise RuntimeError(
                "optimizer.step() was called in the middle of a step, when the gradients are not yet summed. "
                "Call step.update() in its place, after the loop over step.micro_batches(batch)."
            )
        return self._step(*args, **kwargs)
