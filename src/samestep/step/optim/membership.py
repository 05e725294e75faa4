"""Which parameters are frozen, and which group of which optimizer each is in."""

from collections.abc import Iterator, Sequence
from typing import TypedDict

from torch import nn, optim


class Membership(TypedDict):
    # Parameters' names, by optimizer and group.
    groups: list[list[list[str]]]
    frozen: list[str]


def members_of(model: nn.Module, optimizers: Sequence[optim.Optimizer]) -> Membership:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        "groups": [
            [[names[p] for p in group["params"] if p in names] for group in optimizer.param_groups]
            for optimizer in optimizers
        ],
        "frozen": [name for parameter, name in names.items() if not parameter.requires_grad],
    }


def restore_members(
    model: nn.Module, optimizers: Sequence[optim.Optimizer], built: Membership, saved: Membership
) -> None:
    """Repeat the changes from `built` to `saved`, wherever the script has built the same again."""
    parameters = dict(model.named_parameters())
    now = members_of(model, optimizers)
    frozen = set(saved["frozen"])
    for name in frozen.symmetric_difference(built["frozen"]).intersection(parameters):
        parameters[name].requires_grad_(name not in frozen)
    if now["groups"] != built["groups"] or now["groups"] == saved["groups"]:
        return
    for optimizer, groups in zip(optimizers, saved["groups"], strict=True):
        live = optimizer.param_groups
        del live[len(groups) :]
        for group in live:
            group["params"].clear()
        for number, names in enumerate(groups):
            names = [name for name in names if name in parameters]
            if number == len(live):
                live.append({"params": []})  # Its settings are loaded next.
            live[number]["params"][:] = [parameters[name] for name in names]
            if "param_names" in live[0]:
                live[number]["param_names"] = names


def differences(saved: Membership, now: Membership, names: Sequence[str]) -> Iterator[str]:
    """Among the parameters in `names`."""
    before, after = _places(saved), _places(now)
    for name in names:
        if (then := before.get(name, "in no group")) != (place := after.get(name, "in no group")):
            yield f"the parameter {name} was {then} and is now {place}"


def _places(members: Membership) -> dict[str, str]:
    several = len(members["groups"]) > 1
    places = {
        name: f"in group {number}" + (f" of optimizer {at}" if several else "")
        for at, groups in enumerate(members["groups"])
        for number, names in enumerate(groups)
        for name in names
    }
    return places | dict.fromkeys(members["frozen"], "frozen")
