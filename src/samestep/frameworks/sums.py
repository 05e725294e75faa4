"""A `Step` that ends where DDP's backward does: with the whole batch's gradient in every process's `.grad`.

The script's own clipping, scaler, optimizers and schedulers then run as they are, alike on all processes.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn, optim

from samestep.runtime.rng.seeding import current_seed
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import Context
from samestep.scaler.scaler import Scaler
from samestep.step.losses.result import StepResult
from samestep.step.optim.hooks import has_step_hooks
from samestep.step.optim.updater import SavedPieces, Updater, is_known_to_shard, touched_rows
from samestep.step.pieces import Piece
from samestep.step.reduce.accumulate import gradients_aside
from samestep.step.step import Step, parts_of


class Sums:
    """Building it is a joint call. Its losses must be `Loss` values.

    Attributes:
        parameters: Those that are summed, if they need a gradient.
    """

    def __init__(
        self,
        context: Context,
        model: nn.Module,
        scaler: Any = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        only: Sequence[Tensor] | None = None,
    ) -> None:
        """`scaler` is the library's GradScaler. With `only`, the model's other parameters are left alone."""
        self._context, self._scaler, self._follows_model = context, scaler, only is None
        self.parameters: list[Tensor] = list(model.parameters() if only is None else only)
        self._optimizer = _NoOptimizer(self.parameters)
        self._handed = _HandOver(self._optimizer, context.group.size)
        if scaler is not None:
            scaler.scale(torch.zeros((), device=context.device))  # It sets itself up at its first use.
        own_scaler = None if scaler is None else _Following(scaler)
        self.step = Step(model, self._optimizer, loss_fn, scaler=own_scaler, shard_optimizer=False)
        self._parts, self._seed = parts_of(self.step), current_seed(context.settings.seed)
        # A LightningModule leads back to its Step, so each fit would keep the one before alive.
        self._parts.setup.buffers.leave_other_steps()
        # A Loss brings its count, so no pass need wait to hear micro-batch 0's.
        self._parts.setup.weighting.load_state_dict({"has_unit": True})

    @property
    def scale(self) -> float:
        return 1.0 if self._scaler is None else float(self._scaler.get_scale())

    def follow(self, optimizers: Iterable[optim.Optimizer]) -> None:
        """Before a step. Pruning may have replaced parameters, and `verify` compares the rates."""
        if self._follows_model:
            self.parameters = list(self.step.model.parameters())
        rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
        self._optimizer.param_groups[0].update(params=self.parameters, lr=rates)

    @contextmanager
    def hiding_gradients(self) -> Iterator[None]:
        """Around each call of the Step, which would drop what the script has in `.grad`."""
        put_back = gradients_aside(self.parameters)
        try:
            yield
        finally:
            put_back()

    def take(self, result: StepResult, factor: float) -> dict[Tensor, Tensor]:
        """The mean gradient times `factor`. If the step was skipped there is none, or NaN for the scaler."""
        gradients, self._handed.gradients = self._handed.gradients, {}
        if self._scaler is not None and result.skipped:
            return {p: torch.full_like(p, math.nan) for p in self.parameters if p.requires_grad}
        if factor != 1 and gradients:
            torch._foreach_mul_(list(gradients.values()), factor)
        return gradients

    def updating(self, optimizer: optim.Optimizer, *place: int) -> AbstractContextManager[object]:
        """For the step of an optimizer that may draw, as one that rounds stochastically does."""
        if is_known_to_shard(optimizer) and not has_step_hooks(optimizer):
            return nullcontext()
        return self.keyed("optimizer", *place)

    def streams(self) -> Streams:
        return Streams(self._seed, self._context.device)

    @contextmanager
    def keyed(self, purpose: str, *place: int) -> Iterator[None]:
        with self.streams() as streams:
            streams.key(purpose, *place)
            yield

    def state_dict(self) -> dict[str, Any]:
        """What the next step depends on, beside what the library itself saves."""
        return self._parts.state.rest(self.step.model.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._parts.state.load(
            {**dict.fromkeys(("model", "param_groups", "schedulers", "scaler")), **state}, {}
        )


def accumulate(gradients: Mapping[Tensor, Tensor], optimizers: Iterable[optim.Optimizer]) -> None:
    """As backward does."""
    takers = (each for each in optimizers if isinstance(each, optim.SparseAdam))
    sparse = {parameter for each in takers for group in each.param_groups for parameter in group["params"]}
    for parameter, summed in gradients.items():
        gradient = summed.to(parameter.dtype)
        gradient = touched_rows(gradient) if parameter in sparse else gradient
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


def take_gradients(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    taken = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    for parameter in taken:
        parameter.grad = None
    return taken


def holding_all(models: Sequence[nn.Module], optimizers: Iterable[optim.Optimizer]) -> nn.Module:
    """One module with the models, and with any parameters that only an optimizer has."""
    known: set[Tensor] = {parameter for model in models for parameter in model.parameters()}
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    others = [p for p in dict.fromkeys(p for group in groups for p in group["params"]) if p not in known]
    if len(models) == 1 and not others:
        return models[0]
    holder = nn.ModuleList(models)
    # As they are, since an optimizer also takes tensors that are no Parameter.
    holder._parameters.update({f"parameter_{number}": each for number, each in enumerate(others)})
    return holder


class _Following(Scaler):
    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self._theirs = theirs

    def get_scale(self) -> float:
        return float(self._theirs.get_scale())


class _NoOptimizer(optim.Optimizer):
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__([{"params": parameters}], {})

    def step(self, closure: Any = None) -> Any:
        raise NotImplementedError  # Its updater keeps the gradients, and never calls this.


class _HandOver(Updater):
    """Keeps the summed gradients, and has no state."""

    def __init__(self, optimizer: optim.Optimizer, processes: int) -> None:
        super().__init__(optimizer, processes)
        self.gradients: dict[Tensor, Tensor] = {}

    def step(self, gradients: Mapping[Piece, Tensor]) -> None:
        self.gradients = {piece.parameter: gradient for piece, gradient in gradients.items()}

    def uncut(self, parameter: Tensor) -> None:
        del self.pieces[parameter]

    def adopt(self) -> None:
        pass

    def drop_state(self, parameter: Tensor) -> None:
        pass

    def states(self) -> dict[Piece, dict[str, Any]]:
        return {}

    def load(
        self,
        groups: list[dict[str, Any]],
        pieces: SavedPieces,
        rest: Mapping[str, Any] | None,
        fresh: Collection[str],
    ) -> None:
        pass


def checks_weights(step: int) -> bool:
    """Whether to look for a script's own writes to parameters in that step, which reads them all."""
    return step < 3 or not step % 128
