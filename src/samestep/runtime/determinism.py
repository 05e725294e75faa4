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
