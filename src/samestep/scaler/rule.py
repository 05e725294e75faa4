"""How the loss scale follows overflows. Plain numbers, so that reading the scale never waits for a device."""

from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from samestep.arguments import whole_number

# The normal float32 numbers. Within them a scale and its inverse are both finite.
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)
LARGEST_SCALE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class ScaleRule:
    """Frozen, so that every change is checked and a refused one changes nothing."""

    scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    backoff_after: int
    dynamic: bool
    min_scale: float
    max_scale: float
    # Steps in a row.
    clean: int = 0
    overflowed: int = 0

    def __post_init__(self) -> None:
        for name in ("scale", "growth_factor", "backoff_factor", "min_scale", "max_scale"):
            if isinstance(value := getattr(self, name), bool) or not isinstance(value, Real):
                raise TypeError(f"The scaler's {name} must be a number, not {value!r}.")
        for name in ("scale", "min_scale", "max_scale"):
            if not SMALLEST_SCALE <= (value := getattr(self, name)) <= LARGEST_SCALE:
                raise ValueError(f"The scaler's {name} must be positive and fit float32, not {value!r}.")
            object.__setattr__(self, name, float(np.float32(value)))
        if not self.min_scale <= self.scale <= self.max_scale:
            raise ValueError(
                f"The scale, {self.scale:g}, must lie between min_scale={self.min_scale:g} and "
                f"max_scale={self.max_scale:g}."
            )
        if not 1 < self.growth_factor <= LARGEST_SCALE:
            raise ValueError(
                f"growth_factor must be finite and above 1, not {self.growth_factor!r}. "
                "For a fixed scale, pass dynamic=False."
            )
        if not 0 < self.backoff_factor < 1:
            raise ValueError(
                f"backoff_factor must lie between 0 and 1, not {self.backoff_factor!r}. "
                "For a fixed scale, pass dynamic=False."
            )
        whole_number("growth_interval", self.growth_interval, 1)
        whole_number("backoff_after", self.backoff_after, 1)

    def after(self, overflowed: bool) -> "ScaleRule":
        if not self.dynamic:
            return self
        if overflowed and self.overflowed + 1 < self.backoff_after:
            return replace(self, clean=0, overflowed=self.overflowed + 1)
        if not overflowed and self.clean + 1 < self.growth_interval:
            return replace(self, clean=self.clean + 1, overflowed=0)
        scale = self.scale * (self.backoff_factor if overflowed else self.growth_factor)
        if scale > LARGEST_SCALE and self.max_scale == LARGEST_SCALE:
            scale = self.scale  # Declined, as in PyTorch, so that a power of two stays one.
        return replace(self, scale=min(max(scale, self.min_scale), self.max_scale), clean=0, overflowed=0)
