"""Makes kernels repeatable."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from samestep.overrides import with_variables
from samestep.runtime.devices.kernels import deterministic_kernels

# For kernels outside PyTorch that do not read its switch.
_VARIABLES = {
    "FLASH_ATTENTION_DETERMINISTIC": "1",  # transformers passes it on to flash-attention.
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",  # Transformer Engine.
}
_REFUSED = re.compile(r"(\w[^\n]*?) does not have a deterministic implementation")


@contextmanager
def deterministic_mode(device: torch.device, threads: int) -> Iterator[None]:
    with ExitStack() as undo:
        if device.type != "cpu" or threads > 1:  # One thread has no races to order.
            _switch_on(undo)
        if device.type in ("cuda", "xpu"):
            undo.enter_context(deterministic_kernels(device.type.upper()))
        yield


def _switch_on(undo: ExitStack) -> None:
    workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    undo.enter_context(with_variables(CUBLAS_WORKSPACE_CONFIG=workspace, **_VARIABLES))
    memory: Any = torch.utils.deterministic
    # Filling every new tensor only helps code that reads memory it never wrote.
    for settings, name in (torch.backends.cudnn, "benchmark"), (memory, "fill_uninitialized_memory"):
        undo.callback(setattr, settings, name, getattr(settings, name))
        setattr(settings, name, False)
    undo.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True)


def explain_nondeterminism(error: RuntimeError) -> None:
    """torch's message advises a switch that `init` sets."""
    if not (refused := _REFUSED.search(str(error))):
        return
    note = (
        f"samestep turned deterministic algorithms on, and {refused[1]} would give other bits on each run. "
        "Compute that one operation on the CPU, as in `f(x.cpu()).to(x.device)`, which keeps the promise, or "
        "replace it. samestep.init(deterministic=False) allows it and gives up equal bits. For an error in "
        "backward, init(debug=True) shows the forward line."
    )
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)
