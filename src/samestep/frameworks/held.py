"""Sums gradients that the script's own backward has already made, and that each micro-batch holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn, optim

from samestep.frameworks.sums import Sums
from samestep.loading.batch import Batch, LocalBatch, local_batch_of
from samestep.runtime.run import Context
from samestep.step.losses.loss import Loss
from samestep.step.losses.result import StepResult


@dataclass
class Held:
    """A micro-batch's loss, and the gradients that it gave under the scaler's `scale`."""

    loss: Tensor
    gradients: Mapping[Tensor, Tensor]
    scale: float

    def as_loss(self, stand_ins: Mapping[Tensor, Tensor] | None = None) -> Loss:
        """Whose backward gives those gradients again, to the parameters or their `stand_ins`."""
        targets = {p if stand_ins is None else stand_ins.get(p): g for p, g in self.gradients.items()}
        targets.pop(None, None)
        value = self.loss.detach().float().requires_grad_()
        return Loss(_Given.apply(value, list(targets.values()), self.scale, *targets), 1)


class HeldSums:
    """Its Step has parameters of its own on the model's memory, so it may run in the middle of a pass."""

    def __init__(
        self, context: Context, model: nn.Module, optimizers: Sequence[optim.Optimizer], scaler: Any
    ) -> None:
        """A joint call."""
        self._optimizers = optimizers
        stand_ins: dict[Tensor, Tensor] = {}
        self._stand_ins, self._model, self._holder = stand_ins, model, nn.Module()
        self._add_stand_ins()
        self.sums = Sums(context, self._holder, scaler, lambda _, held: held.as_loss(stand_ins))
        self._step, self._uses = -1, 0

    def follow(self) -> None:
        """Before a batch. Frozen parameters count if an optimizer has them, since a GAN's take turns."""
        self._add_stand_ins()
        self.sums.follow(self._optimizers)

    def __call__(
        self, batch: Batch, held: Mapping[int, Held], factor: float = 1.0
    ) -> tuple[StepResult, dict[Tensor, Tensor]]:
        """From this process's micro-batches, by number, to their mean times `factor`. A joint call."""
        local_batch = local_batch_of(batch)
        parts = [replace(part, data=held[part.number]) for part in local_batch.parts]
        self._step, self._uses = batch.step, self._uses + 1 if batch.step == self._step else 0
        own = LocalBatch(
            parts,
            local_batch.micro_batches,
            local_batch.identity,
            self._uses,
            local_batch.after,
            local_batch.batch_size,
            bounds=local_batch.bounds,
        )
        result = self.sums.step(replace(batch, _local_batch=own))
        summed = self.sums.take(result, self.sums.scale * factor)
        return result, {p: summed[stand_in] for p, stand_in in self._stand_ins.items() if stand_in in summed}

    def _add_stand_ins(self) -> None:
        trained = {
            p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]
        }
        for name, parameter in self._model.named_parameters():
            may_train = parameter.requires_grad or (parameter in trained and parameter.is_floating_point())
            if may_train and parameter not in self._stand_ins:
                self._stand_ins[parameter] = self._holder._parameters[name] = nn.Parameter(parameter.data)


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], scale: float, *_: Tensor) -> Tensor:
        ctx.gradients, ctx.scale = gradients, scale
        return value.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        factor = float(weight) / ctx.scale
        return None, None, None, *(each if factor == 1 else each * factor for each in ctx.gradients)
