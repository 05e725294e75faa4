"""The hyperparameters of optimizers, schedulers and scalers, by name, as text that two runs can compare."""

import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor, optim

from samestep.runtime.objects.origin import is_users_module
from samestep.step.optim.configs import plain
from samestep.step.optim.functions import CODE, SHOWN, is_function, parts_of_function
from samestep.step.optim.objects import OptimizerObjects, attributes, is_constant
from samestep.step.optim.schedulers import needs_metric, takes_count
from samestep.step.optim.updater import is_known_to_shard

SCHEDULE, CURRENT_LR, SCALER = "the schedule", "the current lr", "the scaler's"
# Where a scheduler or scaler stands, as opposed to what it was told.
_PROGRESS = {"optimizer", "last_epoch", "base_lrs", "_last_lr", "_step_count", "_is_initial", "version"}
_PROGRESS |= {"_get_lr_called_within_step", "_growth_tracker", "_backoff_tracker"}
OF_THE_PROCESS = re.compile(r"^_?rank$|(local|global)_rank|world|device|process")
_NO_SETTINGS = ("state", "param_groups", "params", "defaults", "model", "step")
_LONGEST = 200


@dataclass
class Hyperparameter:
    """
    Attributes:
        holder: The mapping that has its value under `key`, if it can be set there.
        is_argument: Whether a constructor takes it. The other entries of a group may be counters.
        is_trusted: Whether it is an argument that only the script changes, not the object itself.
        of_schedule: Whether the learning rates follow from it.
    """

    text: str
    holder: MutableMapping[str, Any] | None = None
    key: str = ""
    is_argument: bool = True
    is_trusted: bool = True
    of_schedule: bool = False


def same(text: str | None, other: str | None) -> bool:
    return text is not None and other is not None and text.partition(SHOWN)[0] == other.partition(SHOWN)[0]


def shown(text: str) -> str:
    return text.replace(SHOWN, "")


def optimizer_settings(optimizers: Sequence[optim.Optimizer]) -> dict[str, Hyperparameter]:
    found: dict[str, Hyperparameter] = {}
    for number, outermost in enumerate(optimizers):
        known = is_known_to_shard(outermost)
        family = [outermost] if known else OptimizerObjects.optimizers_in(outermost)
        arguments = {name for optimizer in family for name in (*constructor_arguments(type(optimizer)), "lr")}
        whose = f" of optimizer {number}" if len(optimizers) > 1 else ""
        groups = {id(group): group for optimizer in family for group in optimizer.param_groups}
        for at, group in enumerate(groups.values()):
            # A scheduler moves the rate that the script gave to `initial_lr`.
            rate = "initial_lr" if "initial_lr" in group else "lr"
            for key in filter(lambda key: key not in ("params", "param_names"), group):
                name = "lr" if key == rate else CURRENT_LR if key == "lr" else key
                is_argument = name in arguments or (known and key in outermost.defaults and name == key)
                found |= _settings(
                    f"{name} of parameter group {at}{whose}",
                    Hyperparameter(
                        "",
                        group,
                        key,
                        is_argument=is_argument,
                        is_trusted=(known and is_argument and key != "lr") or key == "initial_lr",
                        of_schedule=name == "lr" or not is_argument,
                    ),
                )
        for at, optimizer in enumerate(() if known else family):
            for key in attributes(optimizer):
                is_argument = key.lstrip("_") in arguments
                if key in _NO_SETTINGS or key not in vars(optimizer) or OF_THE_PROCESS.search(key):
                    continue
                if is_argument or (not key.startswith("_") and isinstance(vars(optimizer)[key], Real | str)):
                    label = f"{'the inner ' if at else ''}{type(optimizer).__name__}'s {key}{whose}"
                    found |= _settings(label, Hyperparameter("", vars(optimizer), key, is_argument, False))
    return found


def scheduler_settings(schedulers: Sequence[Any], prefix: str = "") -> dict[str, Hyperparameter]:
    """`prefix` is for those that the loop steps."""
    found: dict[str, Hyperparameter] = {}
    counts: Counter[str] = Counter()
    for scheduler in with_nested(schedulers):
        counts[kind := type(scheduler).__name__] += 1
        name = f"the {prefix}" * bool(prefix) + (kind if counts[kind] == 1 else f"{kind} {counts[kind]}")
        is_torchs = type(scheduler).__module__ == optim.lr_scheduler.__name__
        of_schedule = not prefix or can_replay(scheduler)
        live = getattr(scheduler, "__dict__", {})
        arguments = constructor_arguments(type(scheduler))
        for key in live.keys() - _PROGRESS:
            is_argument = key.lstrip("_") in arguments
            setting = Hyperparameter("", live, key, is_argument, is_argument and is_torchs, of_schedule)
            found |= _settings(f"{name}'s {key.lstrip('_')}", setting)
        if is_users_module(type(scheduler).__module__):
            for method in ("get_lr", "step"):
                code = {method: vars(type(scheduler)).get(method, ...)}
                found |= _settings(
                    f"{name}'s {method}", Hyperparameter("", code, method, of_schedule=of_schedule)
                )
    kinds = Hyperparameter(_kinds(schedulers) or "none", of_schedule=True)
    return {f"the {prefix}schedule": kinds, **dict(sorted(found.items()))}


def can_replay(scheduler: Any) -> bool:
    """Whether calling its `step` brings it to where it would be."""
    return takes_count(scheduler) or (hasattr(scheduler, "last_epoch") and not needs_metric(scheduler))


def scaler_settings(scaler: Any) -> dict[str, Hyperparameter]:
    state = {} if scaler is None else scaler.state_dict()
    found = {"loss scaling": Hyperparameter("on" if state else "off")}
    for key in sorted(state.keys() - _PROGRESS):
        name = "init_scale" if key == "scale" else key
        found[f"{SCALER} {name}"] = Hyperparameter(
            repr(state[key]), state, key, key != "scale", key != "scale"
        )
    return found


def with_nested(schedulers: Sequence[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from with_nested(_nested(scheduler))


def text_of(value: Any) -> str | None:
    """None for what is no plain value. A long text is cut short, after its digest."""
    value = plain(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        is_weights = isinstance(value, Tensor) and (value.requires_grad or value.numel() > 2**20)
        return None if is_weights else text_of(value.tolist())
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, list | tuple) and not is_constant(value):
        items = list(map(text_of, value))
        return None if None in items else f"({', '.join(map(str, items))})"
    if not is_constant(value):
        return None
    text = repr(_tidy(value))
    if len(text) <= _LONGEST:
        return text
    return f"{hashlib.sha256(text.encode()).hexdigest()[:8]}{SHOWN} {text[:60]}..."


def _tidy(value: Any) -> Any:
    """Equal values get equal texts: 0 and 0.0, a list and a tuple, sets in any order."""
    if isinstance(value, Counter):
        return _tidy(sorted(value.elements(), key=lambda item: (str(type(item)), item)))
    if isinstance(value, dict):
        return {key: _tidy(value[key]) for key in sorted(value, key=repr)}
    if isinstance(value, set | frozenset):
        return sorted(map(_tidy, value), key=repr)
    if isinstance(value, list | tuple):
        return tuple(map(_tidy, value))
    if isinstance(value, np.generic):
        value = value.item()
    return float(value) if type(value) is int and value in (0, 1) else value


def _settings(label: str, setting: Hyperparameter) -> dict[str, Hyperparameter]:
    """With its text filled in. Functions give a setting for each of their parts."""
    assert setting.holder is not None
    value = setting.holder[setting.key]
    if (text := text_of(value)) is not None:
        setting.text = text
        return {label: setting}
    found = {}
    functions = {id(each): each for each in (value if isinstance(value, list | tuple) else [value])}
    for at, function in enumerate(filter(is_function, functions.values())):
        for name, part in parts_of_function(function):
            if (text := part if name.endswith(CODE) else text_of(part)) is not None:
                place = f"{name} in {label}" + (f" {at + 1}" if at else "")
                found[place] = Hyperparameter(text, is_trusted=False, of_schedule=setting.of_schedule)
    return found


def _kinds(schedulers: Sequence[Any]) -> str:
    return ", ".join(
        type(each).__name__ + (f"({_kinds(inner)})" if (inner := _nested(each)) else "")
        for each in schedulers
    )


def _nested(scheduler: Any) -> list[Any]:
    """As in SequentialLR and ChainedScheduler, or a warm-up that wraps another."""
    return [
        each
        for value in getattr(scheduler, "__dict__", {}).values()
        for each in (value if isinstance(value, list | tuple) else [value])
        if isinstance(each, optim.lr_scheduler.LRScheduler) and not _holds(each, scheduler)
    ]


def _holds(scheduler: Any, other: Any) -> bool:
    return any(value is other for value in vars(scheduler).values())


def constructor_arguments(kind: type) -> frozenset[str]:
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    return frozenset(
        name
        for each in constructors
        if inspect.isfunction(each)
        for name in inspect.signature(each).parameters
    )
