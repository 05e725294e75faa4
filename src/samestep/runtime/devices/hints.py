"""Adds the way out to errors that PyTorch raises in a pass."""

import torch

from samestep.runtime.devices.determinism import explain_nondeterminism

_OUT_OF_MEMORY = (
    "samestep: a pass holds one micro-batch, so Loader(micro_batches=...) with a larger number needs less "
    "memory for the same batch. It gives other bits, so choose it before a long run."
)


def explain(error: BaseException) -> None:
    if not explain_memory(error) and isinstance(error, RuntimeError):
        explain_nondeterminism(error)


def explain_memory(error: BaseException) -> str | None:
    """The note that it has added, if any."""
    is_memory = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    if not is_memory or _OUT_OF_MEMORY in getattr(error, "__notes__", ()):
        return None
    error.add_note(_OUT_OF_MEMORY)
    return _OUT_OF_MEMORY
