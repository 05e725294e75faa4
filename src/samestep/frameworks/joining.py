"""The run that another library's loop takes part in, and the seed that its script has set."""

import weakref
from contextlib import nullcontext
from typing import Any

import torch

from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import Context, Run, active_context, context_of
from samestep.runtime.start import init

# An unseeded generator starts from 64 bits of the system's. NumPy, and so every seeding helper, takes 32.
_LARGEST_SEED = 2**40
_seed_at_import = torch.initial_seed()
_started_here: "weakref.WeakSet[Run]" = weakref.WeakSet()


def is_seeded() -> bool:
    return (seed := torch.initial_seed()) < _LARGEST_SEED or seed != _seed_at_import


def join(**options: Any) -> Context:
    """The run that is open, or else a new one. Generators that the script has seeded stay where they are."""
    if (context := active_context()) is not None:
        return context
    seed = torch.initial_seed()
    keeps = is_seeded() and "seed" not in options
    with Streams(0) if keeps else nullcontext():
        run = init(**options)
        if keeps and run.device.type != "cpu":
            torch.get_device_module(run.device).manual_seed(seed)
    _started_here.add(run)
    return context_of(run)


def was_started_here(context: Context) -> bool:
    return context.run in _started_here


def scripts_seed(context: Context) -> int:
    """The latest that rank 0 gave torch, as `set_seed` and `seed_everything` do. A joint call."""
    seed: int = context.group.gather("choosing the seed", torch.initial_seed())[0]
    return seed
