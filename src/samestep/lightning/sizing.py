"""A script that sizes its batch, rate or schedule by the devices sees a number that does not follow them."""

import sys
from types import FrameType

from samestep.lightning.library import part, pl

_ASKERS = tuple(
    getattr(pl.Trainer, name).fget.__code__ for name in ("world_size", "num_devices", "num_nodes")
)
_DEEPEST = 12
_REFUSES_NONE = part("loops.optimization.automatic")._AutomaticOptimization._training_step.__code__


def is_lightning_checking_none() -> bool:
    """It lets only a single process skip a step, since DDP's others would wait. Ours all skip it."""
    return sys._getframe(3).f_code is _REFUSES_NONE


def is_script_sizing(*, has_started: bool) -> bool:
    """Whether the script is reading one of those properties, before training or as it builds a loader."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(4):
        if frame is None or frame.f_code in _ASKERS:
            break
        frame = frame.f_back
    if frame is None or frame.f_code not in _ASKERS or (frame := frame.f_back) is None:
        return False
    if str(frame.f_globals.get("__name__")).startswith(f"{pl.__name__}."):
        return False
    for _ in range(_DEEPEST if has_started else 0):
        if frame is not None and frame.f_code.co_name.endswith("_dataloader"):
            return True
        frame = frame and frame.f_back
    return not has_started
