"""A Lightning strategy with the same weights on any number of processes and across a resume."""

from importlib.util import find_spec

if find_spec("lightning") is None and find_spec("pytorch_lightning") is None:
    raise ModuleNotFoundError("samestep.lightning needs Lightning: pip install 'samestep[lightning]'")

from samestep.lightning.strategy import SamestepStrategy

__all__ = ["SamestepStrategy"]
