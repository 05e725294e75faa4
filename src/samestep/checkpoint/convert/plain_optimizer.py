"""From the pieces of optimizer state in a checkpoint to the `state_dict` that torch's optimizers load."""

import ast
from collections.abc import Callable, Mapping
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor

from samestep import migrations
from samestep.checkpoint.state.saved_step import MODEL_FACT
from samestep.errors import CheckpointError

# Starts the tuples that stand for objects and references in a saved state.
_MARK = "samestep:"


def plain_state_dicts(saved: Mapping[str, Any], load: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """One for each optimizer of a saved Step."""
    identity, owned = load(saved["identity"]), saved["owned"]
    settings = load(saved["state"]["param_groups"])
    if saved["state"]["members"]:
        members = load(saved["state"]["members"])["now"]["groups"]
    else:
        names = (fact.removeprefix(MODEL_FACT) for fact in identity if fact.startswith(MODEL_FACT))
        members = migrations.only_group(settings, [n for n in names if n in owned or f"{n}#0" in owned])

    def state_of(name: str) -> dict[str, Any]:
        keys = [name] if name in owned else takewhile(owned.__contains__, (f"{name}#{n}" for n in count()))
        first, *others = [load(owned[key]).get("state", {}) for key in keys] or [{}]
        if not others:
            return dict(first)
        shape = ast.literal_eval(identity[MODEL_FACT + name].partition(" of shape ")[2])
        return {
            key: torch.cat([value, *(other[key] for other in others)]).view(shape)
            if isinstance(value, Tensor) and value.dim()
            else value
            for key, value in first.items()
        }

    found = []
    for groups, names_by_group in zip(settings, members, strict=True):
        numbers = {name: at for at, name in enumerate(name for each in names_by_group for name in each)}
        state_dict = {
            "state": {at: state for name, at in numbers.items() if (state := state_of(name))},
            "param_groups": [
                {**group, "params": [numbers[name] for name in each]}
                for group, each in zip(groups, names_by_group, strict=True)
            ],
        }
        _check_plain(state_dict)
        found.append(state_dict)
    return found


def _check_plain(value: Any) -> None:
    if isinstance(value, tuple) and value and str(value[0]).startswith(_MARK):
        raise CheckpointError(
            "This optimizer's state holds more than tensors and numbers, so only the optimizer itself can "
            "write it. Resume the run and save optimizer.state_dict()."
        )
    for item in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    ):
        _check_plain(item)
