"""Agrees on the data and lays out the sums: at a Step's first step, and when either changes."""

from collections.abc import Mapping

from torch import Tensor

from samestep.loading.batch import LocalBatch
from samestep.runtime.hardware import require_alike
from samestep.step import validation
from samestep.step.parts import StepParts
from samestep.step.reduce.exact import ExactReduction
from samestep.step.reduce.reduction import Reduction
from samestep.step.reduce.sharded import ShardedReduction

SAME_SCRIPT = "Build the same {} on every process, whatever its rank."


class Preparation:
    """As of the latest `prepare`, which is a joint call.

    Attributes:
        reduction: What sums the gradients.
        trained: The parameters that train, with their names.
    """

    reduction: Reduction

    def __init__(self, parts: StepParts) -> None:
        self._parts, self._sharded, self._group = parts, parts.sharded, parts.context.group
        self.trained: dict[Tensor, str] = {}
        self.trained_bytes = 0
        self._prepared_for: tuple[object, ...] = ()
        self._agreed_loader: Mapping[str, object] | None = None

    def prepare(self, local_batch: LocalBatch) -> None:
        group, optimizers = self._group, self._parts.optimizers
        if local_batch.identity != self._agreed_loader:
            group.agree(
                "a loader's first step", local_batch.identity, SAME_SCRIPT.format("dataset and Loader")
            )
            self._agreed_loader = local_batch.identity
        local_batch.agree()
        if not self._prepared_for:  # A script may have changed a setting since init.
            require_alike(self._parts.context, self._parts.precision.dtype)
        optimizers.refresh()
        if self._prepared_for != (
            wanted := (optimizers.pieces, local_batch.micro_batches, local_batch.bounds)
        ):
            facts = validation.trained_parameters(optimizers)
            group.agree("choosing what trains", facts, "Freeze the same parameters on every process.")
            vars(self).pop("reduction", None)  # Its buffers go before the new ones come.
            self._prepared_for = (None,)
            self.reduction = self._parts.ddp or self._exact_reduction(local_batch)
            self.trained = {piece.parameter: optimizers.names[piece.parameter] for piece in optimizers.pieces}
            self.trained_bytes = sum(parameter.nbytes for parameter in self.trained)
            self._prepared_for = wanted

    def _exact_reduction(self, local_batch: LocalBatch) -> Reduction:
        model, optimizers, device = self._parts.model, self._parts.optimizers, self._parts.context.device
        if self._sharded is not None:
            return ShardedReduction(self._sharded, optimizers, device, local_batch.micro_batches)
        return ExactReduction(
            model, optimizers, self._group, device, local_batch.micro_batches, local_batch.bounds
        )
