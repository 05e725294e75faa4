"""Adds the way out to errors that PyTorch raises in a pass."""

import torch

from samestep.runtime.determinism import explain_nondeterminism

_OUT_OF_MEMORY = (
    "samestep: a pass holds one micro-batch, so Loader(micro_batches=...) with a larger number needs less "
    "memory for the same batch. It gives other bits, so choose it before a long run."
)


def explain(error: BaseException) -> None:
    if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        if _OUT_OF_MEMORY not in getattr(error, "__notes__", ()):
            error.add_note(_OUT_OF_MEMORY)
    elif isinstance(error, RuntimeError):
        explain_nondeterminism(error)
