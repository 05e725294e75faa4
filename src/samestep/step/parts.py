"""The parts of a `Step`, which checkpoints, the trainer and the checks reach through `parts_of`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from samestep.observers import Observer
from samestep.runtime.run import Context
from samestep.step import validation
from samestep.step.optim.optimizers import Optimizers
from samestep.step.passes.passes import PassSetup
from samestep.step.passes.precision import Precision
from samestep.step.passes.saved_state import SavedPassState
from samestep.step.reduce.ddp import DdpReduction
from samestep.step.seed import StepSeed
from samestep.step.sharding.model import Sharded
from samestep.step.skips import Skips
from samestep.step.state import StepState


@dataclass(eq=False)
class StepParts:
    context: Context
    # Counts the Steps that this process has built, from 0.
    number: int
    model: nn.Module
    loss_fn: Any
    optimizers: Optimizers
    scaler: Any
    sharded: Sharded | None
    setup: PassSetup
    pass_state: SavedPassState
    seed: StepSeed
    skips: Skips
    state: StepState
    observers: list[Observer]
    recheck_every: int | None
    ddp: DdpReduction | None = None

    @property
    def precision(self) -> Precision:
        return self.setup.precision

    def identity(self) -> dict[str, object]:
        """What a saved state must have in common with this step."""
        kinds = [type(optimizer).__name__ for optimizer in self.optimizers.optimizers]
        return {"optimizers": ", ".join(kinds), **validation.model_shape(self.model)}

    def use_ddp(self, options: Mapping[str, Any]) -> DdpReduction:
        """Wrap the model, once. It must come before the first step and before any state is loaded."""
        if self.sharded is not None:
            raise ValueError("DDPHook does not work with a sharded model. Drop it, or drop shard.")
        if self.ddp is None:
            self.optimizers.replicate()
            group, device = self.context.group, self.context.device
            self.ddp = DdpReduction(self.model, self.optimizers, group, device, options)
        return self.ddp
