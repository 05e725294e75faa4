"""A prepared optimizer and a prepared scheduler, which act once in a step."""

import math
from functools import partial
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from samestep.accelerate.loop import Loop
from samestep.step.optim.schedulers import times_stepped

_CLOSURE = (
    "optimizer.step(closure) computes the loss again, which a process with several micro-batches cannot do. "
    "Start as many processes as micro_batches, or call backward before optimizer.step()."
)


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    _loop: Loop

    def step(self, closure: Any = None) -> None:
        loop = self._loop
        if closure is None:
            loop.update(self.optimizer, partial(self._step, None))
        elif loop.layout.micro_batches == loop.context.group.size:
            self._step(closure)
        else:
            raise RuntimeError(_CLOSURE)

    def _step(self, closure: Any) -> None:
        if self.scaler is not None:
            super().step(closure)
        elif self.gradient_state.sync_gradients:  # The stock method searches for a package at every call.
            self.optimizer.step(closure)
            self._is_overflow = self._loop.training is not None and self._loop.training.was_skipped

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_loop"}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy belongs to no loop."""
        return AcceleratedOptimizer.__new__, (AcceleratedOptimizer,), self.__getstate__()


class PreparedScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """The stock one steps once for each process. This one goes by the layout's processes.

    Attributes:
        updates: The calls that have moved it.
        times: Its steps for each of those, if a checkpoint has told.
    """

    _loop: Loop
    updates = 0
    times: int | None = None

    @property
    def steps_per_update(self) -> int:
        return (
            1 if self.split_batches or not self.step_with_optimizer else self.times or self._loop.layout.ranks
        )

    def step(self, *args: Any, **kwargs: Any) -> None:
        is_due = self.gradient_state.sync_gradients and not any(o.step_was_skipped for o in self.optimizers)
        if is_due or not self.step_with_optimizer:
            self.advance(*args, **kwargs)

    def advance(self, *args: Any, **kwargs: Any) -> None:
        self.updates += 1
        for _ in range(self.steps_per_update):
            # OneCycleLR raises past its end, which a short last step can lead to.
            if times_stepped(self.scheduler) < getattr(self.scheduler, "total_steps", math.inf):
                self.scheduler.step(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_loop"}
        return AcceleratedScheduler.__new__, (AcceleratedScheduler,), state
