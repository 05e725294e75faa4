"""Adds the way out to errors that PyTorch raises in a pass."""

import torch

from samestep.runtime.devices.determinism import explain_nondeterminism

_OUT_OF_MEMORY = (
    "samestep: a pass holds one micro-batch, so Loader(micro_batches=...) with a larger number needs less "
    "memory for the same batch. It gives other bits, so choose it before a long run."
)
_FREED = (
    "samestep: a sharded block's weights return only when backward reaches the block's output. Return an "
    "auxiliary loss from the block's forward, or compute it before the output."
)


def explain(error: BaseException) -> None:
    if not explain_memory(error) and isinstance(error, RuntimeError):
        explain_nondeterminism(error)
        if "storage of size 0" in str(error) and _FREED not in getattr(error, "__notes__", ()):
            error.add_note(_FREED)


def explain_memory(error: BaseException) -> str | None:
    """The note that it has added, if any."""
    is_memory = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    if not is_memory or _OUT_OF_MEMORY in getattr(error, "__notes__", ()):
        return None
    error.add_note(_OUT_OF_MEMORY)
    return _OUT_OF_MEMORY
