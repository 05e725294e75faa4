"""Makes kernels repeatable."""

import os

import torch


def make_deterministic(device: torch.device, threads: int) -> None:
    if device.type == "cpu" and threads == 1:
        return  # One thread has no races to order.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True)
    # Filling every new tensor only helps code that reads memory it never wrote.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def explain_nondeterminism(error: RuntimeError) -> None:
    """torch's message names the operation, but advises a switch that `init` sets."""
    if "torch.use_deterministic_algorithms" in str(error):
        error.add_note(
            "samestep turned deterministic algorithms on, because this operation would give other bits on "
            "each run. Replace it, or opt out with samestep.init(deterministic=False)."
        )
