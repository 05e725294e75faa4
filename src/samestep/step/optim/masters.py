"""fp32 master weights for an optimizer that must see the model's own parameters."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, optim

from samestep.step.optim.objects import OptimizerObjects
from samestep.step.optim.updater import follow_edits, laid_out_like, state_of
from samestep.step.pieces import sum_dtype


class Masters:
    """
    Attributes:
        values: By half-precision parameter.
        stand_in: Put the masters in the optimizer's groups, not into the parameters. Giving a parameter
            another type, however briefly, would cut DistributedDataParallel's hooks off it.
        wholes: By sharded parameter, the tensor that has its whole weights during an update.
    """

    def __init__(self, objects: OptimizerObjects) -> None:
        self._objects = objects
        self.values: dict[Tensor, Tensor] = {}
        self.wholes: dict[Tensor, Tensor] = {}
        self.stand_in = False
        self._refused = False

    def cover(self, parameters: Iterable[Tensor]) -> None:
        """Make the missing ones, and widen the state that the optimizer built like their parameters."""
        new = {p for p in parameters if sum_dtype(p.dtype) != p.dtype and p not in self.values}
        if not new or self._refused:
            return
        everyone: set[Tensor] = set(self._objects.model.parameters())
        tensors = [(path, value) for path, value in self._objects.walk() if isinstance(value, Tensor)]
        if not (self.values or self.wholes) and self._is_bypassed(new, everyone, tensors):
            self._refused = True
            return
        for path, tensor in tensors:
            keys = [key for key in path if isinstance(key, Tensor)]
            if tensor not in everyone and (keys[-1] in new if keys else not self.values):
                tensor.data = tensor.data.to(sum_dtype(tensor.dtype))
        self.values |= {p: self.wholes.get(p, p).detach().to(sum_dtype(p.dtype)) for p in new}

    @contextmanager
    def lent(self, fetched: Collection[Tensor] = ()) -> Iterator[Mapping[Tensor, Tensor]]:
        """Inside, the optimizer works on the masters. Yields what stands in for a parameter, if anything.

        Of the sharded parameters, only the `fetched` have their weights here.
        """
        wholes = {parameter: whole for parameter, whole in self.wholes.items() if parameter in fetched}
        halves = {p: wholes.get(p, p).data for p in self.values if p in wholes or p not in self.wholes}
        for parameter, weights in halves.items():
            master = self.values[parameter] = laid_out_like(weights, self.values[parameter])
            follow_edits(master, weights)
            if not self.stand_in:
                parameter.data = master
        stand_ins = wholes | {parameter: self.values[parameter] for parameter in halves if self.stand_in}
        _substitute(self._objects.optimizers, stand_ins)
        try:
            yield stand_ins
        except Exception as error:
            if halves and "float" in str(error).lower():
                error.add_note(
                    "The optimizer was given fp32 master weights for the half-precision parameters. If it "
                    'fixed their type when it was built, keep the model in fp32 and pass precision="bf16".'
                )
            raise
        finally:
            _substitute(self._objects.optimizers, {other: p for p, other in stand_ins.items()})
            for parameter, weights in halves.items() if not self.stand_in else ():
                # The optimizer may have assigned to `.data`.
                self.values[parameter], parameter.data = parameter.data, weights
            if halves:
                torch._foreach_copy_(list(halves.values()), [self.values[parameter] for parameter in halves])

    def _is_bypassed(
        self, half: set[Tensor], everyone: set[Tensor], tensors: list[tuple[tuple[object, ...], Tensor]]
    ) -> bool:
        """Whether the optimizer reaches the weights in a way that masters cannot follow. It then has none."""
        memory = {parameter.untyped_storage().data_ptr() for parameter in half}
        return any(
            self.stand_in and tensor in half and not {"param_groups", "state"}.intersection(path)
            if tensor in everyone
            else tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in memory - {0}
            for path, tensor in tensors
        )


def _substitute(optimizers: Sequence[optim.Optimizer], others: Mapping[Tensor, Tensor]) -> None:
    for optimizer in optimizers if others else ():
        for group in optimizer.param_groups:
            group["params"][:] = [others.get(tensor, tensor) for tensor in group["params"]]
        state = state_of(optimizer)
        for tensor in [key for key in state if key in others]:
            state[others[tensor]] = state.pop(tensor)
