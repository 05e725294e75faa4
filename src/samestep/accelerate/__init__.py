"""Accelerate's `Accelerator`, with the same weights on any number of processes and across a resume."""

from importlib.util import find_spec

if find_spec("accelerate") is None:
    raise ModuleNotFoundError("samestep.accelerate needs accelerate: pip install 'samestep[accelerate]'")

from samestep.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
