"""Reads a Step's saved state, and fits it to a model or optimizers that were allowed to change."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from samestep.checkpoint.format.frozen import fill_in
from samestep.checkpoint.format.parts import Parts
from samestep.checkpoint.format.sharded import decode_weights
from samestep.checkpoint.format.values import decode
from samestep.checkpoint.state.lazy import LazyMapping
from samestep.step.step import Step, parts_of

# How the facts about a model's tensors start, in a Step's identity.
MODEL_FACT = "the model's "


class SavedStep(NamedTuple):
    shared: dict[str, Any]
    owned: Mapping[str, Any]
    # The tensors that are new, or have another shape or type.
    fresh: set[str]


def read_step(step: Step, saved: Mapping[str, Any], parts: Parts, device: torch.device) -> SavedStep:
    """The saved state, less what an allowed change of the model or the optimizers has made void."""
    owned, then, now = saved["owned"], saved["identity"], parts_of(step).identity()
    changed = {fact for fact in then.keys() | now.keys() if then.get(fact) != now.get(fact)}
    reshaped = {fact.removeprefix(MODEL_FACT) for fact in changed if fact.startswith(MODEL_FACT)}
    shared = {
        key: decode(value, parts.read, device) for key, value in saved["state"].items() if key != "model"
    }
    shared["model"] = decode_weights(saved["state"]["model"], step.model, parts, reshaped)
    fill_in(step, shared)
    if reshaped:
        weights, fresh = shared["model"], step.model.state_dict()
        for name, value in fresh.items():
            if name in weights and getattr(weights[name], "shape", None) == getattr(value, "shape", None):
                fresh[name] = weights[name]
        shared["model"] = fresh
    if "optimizers" in changed:
        shared |= {"param_groups": None, "schedulers": None}
    # Lazily, so that a process reads only the optimizer state that it owns.
    return SavedStep(shared, LazyMapping(owned, lambda key: decode(owned[key], parts.read, device)), reshaped)
