"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from samestep.arguments import number, stated_flag
from samestep.step.dtensors import divided_like, is_sharded, local
from samestep.step.pieces import sum_dtype
from samestep.step.sharding.model import sharded_of
from samestep.trainer.hook import Hook, Priority
from samestep.trainer.loop import TrainerLoop


class EMAHook(Hook):
    """Averages the parameters that train, in at least fp32, after each applied update.

    Args:
        decay: The share of the average that stays at each update.
        warmup: At update n, use a decay of at most (1 + n) / (10 + n), so that the first weights fade fast.
        evaluate: Evaluate, predict and choose the best checkpoint with the average.

    Attributes:
        average: By parameter name.
    """

    priority = Priority.ABOVE_NORMAL

    def __init__(self, decay: float = 0.999, warmup: bool = False, evaluate: bool = True) -> None:
        self.decay = number("decay", decay, 0, 1)
        self.warmup, self.evaluate = stated_flag("warmup", warmup), stated_flag("evaluate", evaluate)
        self.average: dict[str, Tensor] = {}
        self._updates = 0

    def after_init(self, trainer: TrainerLoop) -> None:
        self._model = trainer.model

    def before_train_iter(self, trainer: TrainerLoop) -> None:
        """A parameter's average starts when it starts to train."""
        self._weights = dict(self._model.named_parameters())
        for name, weight in self._weights.items():
            if weight.requires_grad and name not in self.average:
                self.average[name] = weight.detach().to(sum_dtype(weight.dtype), copy=True)

    @torch.no_grad()
    def after_train_iter(self, trainer: TrainerLoop) -> None:
        if trainer.result is None or trainer.result.skipped:
            return
        self._updates += 1
        decay = min(self.decay, (1 + self._updates) / (10 + self._updates)) if self.warmup else self.decay
        weights = [self._weights[name].to(average.dtype) for name, average in self.average.items()]
        if sharded_of(self._model) is None:
            torch._foreach_lerp_(list(self.average.values()), weights, 1 - decay)
            return
        for average, weight in zip(self.average.values(), weights, strict=True):
            # Each of these rounds alike wherever a shard ends, which `lerp` need not.
            local(average).add_(local(weight).sub(local(average)).mul_(1 - decay))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A block in which the model holds the average, to sample from it or save it."""
        # Swapping storage copies nothing, and leaves the step's master weights undisturbed.
        trained = {self._model.get_parameter(name): name for name in self.average}
        saved = {weight: local(weight).clone() if is_sharded(weight) else weight.data for weight in trained}
        try:
            for weight, name in trained.items():
                _set(weight, local(self.average[name]).to(weight.dtype))
            yield
        finally:
            for weight, data in saved.items():
                _set(weight, data)

    def state_dict(self) -> dict[str, Any]:
        return {"average": dict(self.average), "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # Laid out as the weights are, since a kernel's bits can follow the layout.
        self.average = {
            name: torch.empty_like(weight, dtype=sum_dtype(weight.dtype)).copy_(
                divided_like(weight, state["average"][name])
            )
            for name, weight in self._model.named_parameters()
            if name in state["average"] and state["average"][name].shape == weight.shape
        }
        self._updates = state["updates"]

    def _evaluated_weights(self) -> AbstractContextManager[object]:
        return self.applied() if self.evaluate else nullcontext()


def _set(weight: Tensor, values: Tensor) -> None:
    if is_sharded(weight):
        local(weight).copy_(values)  # FSDP2 keeps the memory that it gathers from.
    else:
        weight.data = values
