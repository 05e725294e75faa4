"""How what earlier versions stored is read.

The stored form has grown by new entries, all within format version 1. Each function here supplies entries
that a checkpoint or a `state_dict` lacks, and leaves one that has them as it is. None stands for what was not
recorded and cannot be worked out. An entry whose absence means "nothing yet" needs no function here.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from samestep.errors import CheckpointError


def manifest(document: Mapping[str, Any]) -> dict[str, Any]:
    """Its values are still encoded, which leaves plain dicts and lists as they are."""
    objects = {name: _saved_object(saved) for name, saved in document["objects"].items()}
    unlisted = document.get("unlisted", {})
    if unlisted == {}:
        has_trained = any("owned" in saved and saved["state"]["updates"] for saved in objects.values())
        has_loader = any(name.partition("-")[0] == "Loader" for name in objects)
        # Some loader, of which nothing is known, was at least at step 1.
        later = [[None, 1]] if has_trained and not has_loader else []
        unlisted = {
            "schedulers": {"states": None, "leads": {}, "later": {}},
            "loaders": {"states": {}, "later": later},
        }
    return {"trend": {}, "ranks": [], "beside": {}, **document, "objects": objects, "unlisted": unlisted}


def _saved_object(saved: Mapping[str, Any]) -> dict[str, Any]:
    entry = {"settings": {"openings": {}, "moved": {}, "epoch": 0}, "marks": {}, **saved}
    return entry | {"state": step_state(saved["state"])} if "owned" in saved else entry


def step_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Without `members` nothing tells which parameters were in which group, and without an entry in
    `optimizers` only the parameters' own state is there.
    """
    return {"members": None, "optimizers": [None] * len(state["param_groups"]), "attributes": {}, **state}


def step_seeds(attributes: Mapping[str, Any], as_built: int | None) -> Mapping[str, Any]:
    """Such a run's Step drew from the run's seed, whatever `seed_everything` had chosen."""
    seeds: Mapping[str, Any] = attributes.get(
        "seeds", {"as_built": as_built, "chosen": None, "has_begun": True}
    )
    return seeds


def step_ranks(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """In such a run, an object that keeps `world_size=1` saw one micro-batch."""
    ranks: Mapping[str, Any] = attributes.get("ranks", {"needs_equal": None, "follows_size_one": False})
    return ranks


def only_group(param_groups: Sequence[Sequence[Any]], trained: list[str]) -> list[list[list[str]]]:
    """For a Step's state without `members`: the parameters' names, by optimizer and group."""
    if list(map(len, param_groups)) != [1]:
        raise CheckpointError(
            "The checkpoint is from a release that did not save which group each parameter is in. Resume the "
            "run and let it save once."
        )
    return [[trained]]


def adapter_configs(folder: Any, file: str) -> dict[str, str]:
    """For a peft model's checkpoint without `adapters`: the config that the user has put in `folder`."""
    if file not in folder.names():
        raise CheckpointError(
            "The checkpoint is from a release that did not save the adapter's config. Write it to "
            f"{folder} with config.save_pretrained, and export again."
        )
    return {"default": folder.read(file).decode()}


def other_schedule(schedulers: Sequence[Any], states: Sequence[Mapping[str, Any]]) -> str | None:
    """For a Step without `settings`: a description of the saved schedulers, if they are not the script's.

    Nothing names them, but torch's differ in the entries of their states.
    """
    fit = len(schedulers) == len(states) and all(
        _entries(scheduler.state_dict()) == _entries(state)
        for scheduler, state in zip(schedulers, states, strict=True)
        if type(scheduler).__module__ == "torch.optim.lr_scheduler"
    )
    return None if fit else " and ".join(map(_describe, states)) or "none"


def _entries(state: Mapping[str, Any]) -> list[Any]:
    own = sorted(key for key in state if not key.startswith("_") and key not in ("base_lrs", "last_epoch"))
    return [*own, *map(_entries, state.get("_schedulers", ()))]


def _describe(state: Mapping[str, Any]) -> str:
    if inner := state.get("_schedulers"):
        return f"a chain of {' and '.join(map(_describe, inner))}"
    return f"one with {', '.join(f'{key}={state[key]!r:.60}' for key in _entries(state))}"


def place_schedulers(
    schedulers: Sequence[Any],
    optimizers: Sequence[Any],
    as_built: Sequence[Sequence[Mapping[str, Any]]],
    counts: Collection[int],
) -> bool:
    """For unlisted schedulers without `states`: take the one of `counts` steps that leads from the groups'
    settings `as_built` to the loaded rates. False, with nothing changed, if none does or several do.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]

    def rates() -> list[float | None]:
        return [None if group.get("lr") is None else float(group["lr"]) for group in groups]

    def states() -> list[Any]:
        return copy.deepcopy([scheduler.state_dict() for scheduler in schedulers])

    loaded, loaded_rates, built, fitting = list(map(dict, groups)), rates(), states(), []
    for optimizer, settings in zip(optimizers, as_built, strict=True):
        for group, values in zip(optimizer.param_groups, settings, strict=False):
            group.update(copy.deepcopy(values))
    with suppress(ValueError):  # OneCycleLR has an end.
        for count in range(max(counts) + 1):
            if count in counts and rates() == loaded_rates:
                fitting.append(states())
            for scheduler in schedulers if count < max(counts) else ():
                scheduler.step()
    for scheduler, state in zip(schedulers, fitting[0] if len(fitting) == 1 else built, strict=True):
        scheduler.load_state_dict(state)
    for group, values in zip(groups, loaded, strict=True):
        group.update(values)
    return len(fitting) == 1
