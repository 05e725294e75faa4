"""`mode="graph"`: the loss function under `torch.compile`."""

from typing import Any

import torch

from samestep.step.passes.forward import LossFunction

MAX_GRAPHS = 256


def compile_loss(loss_fn: LossFunction) -> LossFunction:
    """A process meets shapes in an order that follows the process count, so no kernel may depend on it.

    Each shape therefore gets its own graph: one generalised from earlier shapes, or a fall-back to eager
    after too many, would round differently. Inductor must not choose kernels by timing them either.
    """
    from torch._dynamo import config, exc

    compiled = torch.compile(loss_fn, dynamic=False, options={"deterministic": True})
    limits = {
        "recompile_limit": MAX_GRAPHS,
        "accumulated_recompile_limit": MAX_GRAPHS,
        "fail_on_recompile_limit_hit": True,
    }

    def run(model: Any, micro_batch: Any) -> Any:
        try:
            with config.patch(limits):
                return compiled(model, micro_batch)
        except exc.FailOnRecompileLimitHit as error:
            raise RuntimeError(
                f"mode='graph' compiles each shape on its own, and has reached its limit of {MAX_GRAPHS}. "
                "Pad micro-batches to a few lengths, or use mode='eager'."
            ) from error

    return run
