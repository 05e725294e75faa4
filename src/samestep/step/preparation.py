"""Agrees on the data and lays out the sums: at a Step's first step, and when either changes."""

from collections.abc import Mapping

from torch import Tensor

from samestep.loading.batch import Batch, portion_of
from samestep.runtime.hardware import require_alike
from samestep.step import checks
from samestep.step.parts import StepParts
from samestep.step.reduce.exact import ExactReduction
from samestep.step.reduce.reduction import Reduction
from samestep.step.reduce.sharded import ShardedReduction
from samestep.step.sharding.model import Sharded

SAME_SCRIPT = "Build the same {} on every process, whatever its rank."


class Preparation:
    """As of the latest `prepare`, which is a joint call.

    Attributes:
        reduction: What sums the gradients.
        trained: The parameters that train, with their names.
    """

    reduction: Reduction

    def __init__(self, parts: StepParts, sharded: Sharded | None) -> None:
        self._parts, self._sharded, self._group = parts, sharded, parts.context.group
        self.trained: dict[Tensor, str] = {}
        self._prepared_for: tuple[object, ...] = ()
        self._agreed_loader: Mapping[str, object] | None = None

    def prepare(self, batch: Batch) -> None:
        if not isinstance(batch, Batch):
            raise TypeError(
                f"Step takes a whole batch from samestep.Loader, not {type(batch).__name__}. Write "
                "`for batch in loader: step(batch)`."
            )
        group, portion, optimizers = self._group, portion_of(batch), self._parts.optimizers
        group.activity.step = batch.step
        if portion.identity != self._agreed_loader:
            group.agree("a loader's first step", portion.identity, SAME_SCRIPT.format("dataset and Loader"))
            self._agreed_loader = portion.identity
        portion.agree()
        if not self._prepared_for:  # A script may have changed a setting since init.
            require_alike(self._parts.context, self._parts.precision.dtype)
        optimizers.refresh()
        if self._prepared_for != (wanted := (optimizers.pieces, portion.micro_batches)):
            facts = checks.trained_parameters(optimizers)
            group.agree("choosing what trains", facts, "Freeze the same parameters on every process.")
            self.reduction = self._parts.ddp or self._exact_reduction(portion.micro_batches)
            self.trained = {piece.parameter: optimizers.names[piece.parameter] for piece in optimizers.pieces}
            self._prepared_for = wanted

    def _exact_reduction(self, micro_batches: int) -> Reduction:
        model, optimizers, device = self._parts.model, self._parts.optimizers, self._parts.context.device
        if self._sharded is not None:
            return ShardedReduction(self._sharded, optimizers, device, micro_batches)
        return ExactReduction(model, optimizers, self._group, device, micro_batches)
