"""Takes and restores the state that another library's checkpoint lacks."""

import warnings
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.format.environment import environment
from samestep.checkpoint.format.progress import Progress
from samestep.checkpoint.format.values import Encoder, decode
from samestep.runtime.rng.streams import global_states, restore_global_states
from samestep.runtime.run import Context
from samestep.text import printable


def capture(
    context: Context, step: int, micro_batches: int, seed: int, state: Mapping[str, Any]
) -> tuple[Progress, dict[str, Tensor]]:
    """With the global generators, unless `state` has them under "random". It is no joint call."""
    encoder = Encoder()
    encoded = encoder.encode({"random": global_states(context.device), **state}, "samestep")
    now = datetime.now(UTC).isoformat(timespec="seconds")
    facts = context.run.world_size, micro_batches, seed, environment(context.run, ())
    tensors = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in encoder.tensors.items()
    }
    return Progress(step, now, *facts, encoded, {}), tensors


def restore_generators(context: Context, state: Mapping[str, Any]) -> None:
    """Every process takes those of the one that saved."""
    restore_global_states(state["random"], context.device)


def read(context: Context, progress: Progress, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the `state` that was captured."""
    state: dict[str, Any] = decode(progress.state, tensors.__getitem__, context.device)
    changes = [
        f"{fact} was {printable(str(then))} and is now {now}"
        for fact, now in environment(context.run, ()).items()
        if (then := progress.environment.get(fact, now)) != now
    ]
    if changes and context.run.is_main:
        warnings.warn(
            f"Bits may differ from an unbroken run's: since the save, {'; '.join(changes)}.", stacklevel=2
        )
    return state
