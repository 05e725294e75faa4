"""Makes kernels repeatable."""

import os
from collections.abc import Callable
from typing import Any

import torch


def make_deterministic(device: torch.device, threads: int) -> Callable[[], None]:
    """Returns a function that puts the earlier settings back."""
    if device.type == "cpu" and threads == 1:
        return lambda: None  # One thread has no races to order.
    memory: Any = torch.utils.deterministic
    benchmark, fill = torch.backends.cudnn.benchmark, memory.fill_uninitialized_memory
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG")

    def undo() -> None:
        if workspace is None:
            os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
        torch.backends.cudnn.benchmark, memory.fill_uninitialized_memory = benchmark, fill
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)
    # Filling every new tensor only helps code that reads memory it never wrote.
    memory.fill_uninitialized_memory = False
    return undo


def explain_nondeterminism(error: RuntimeError) -> None:
    """torch's message names the operation, but advises a switch that `init` sets."""
    if "torch.use_deterministic_algorithms" in str(error):
        error.add_note(
            "samestep turned deterministic algorithms on, because this operation would give other bits on "
            "each run. Replace it, or opt out with samestep.init(deterministic=False)."
        )
