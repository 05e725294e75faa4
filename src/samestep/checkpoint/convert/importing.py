"""`import_checkpoint`: go on from a file that a plain PyTorch loop wrote with `torch.save`."""

import os
import pickle
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.arguments import whole_number
from samestep.checkpoint.store.joint import jointly
from samestep.loading.loader import Loader
from samestep.step.step import Step, parts_of
from samestep.step.validation import as_list
from samestep.storage import file_at
from samestep.urls import shown

_WRAPPERS = ("module.", "_orig_mod.")
# These win over the likes of "model_ema", whose tensors have the same names.
_USUAL_NAMES = ("model", "model_state_dict", "model_state", "state_dict", "net", "module")
# What scripts often save beside their tensors. None of them runs code as it loads.
_HARMLESS: list[Any] = [
    *(Namespace, np.dtype, np.float64(0).__reduce__()[0]),
    *(type(np.dtype(kind)) for kind in ("bool", "int32", "int64", "float32", "float64")),
]


def import_checkpoint(
    path: str | os.PathLike[str], step: Step, loader: Loader | None = None, *, steps: int | None = None
) -> dict[str, Any]:
    """Load a `torch.save` file of a DDP run into a Step: weights, optimizers, schedulers and scaler.

    The file is a dict of `state_dict`s, which are told by what they hold, whatever their keys. It is read
    with `weights_only`. Every process calls this, before it builds `Checkpoints`, whose own checkpoint then
    takes precedence.

    Args:
        path: A file or URL.
        step: Its optimizers must have the parameter groups that the saved ones had.
        loader: It moves to the step that the run had reached.
        steps: The steps that the run had taken. The default is the optimizer's own count.

    Returns:
        The file's other entries, such as "epoch".
    """
    if not isinstance(step, Step):
        raise TypeError(f"import_checkpoint takes a path and then a Step, not {type(step).__name__}.")
    if not isinstance(loader, Loader | None):
        raise TypeError(f"loader must be a samestep.Loader, not {type(loader).__name__}.")
    given = None if steps is None else whole_number("steps", steps, 0)
    doing = f"Cannot import {shown(os.fspath(path))}"
    together = partial(jointly, parts_of(step).context.group, "import_checkpoint()", doing)
    entries: dict[str, Any] = {}
    loads: list[Callable[[], object]] = []

    def match() -> int | None:
        entries.update(_read(os.fspath(path), step.model))
        loads.append(partial(step.model.load_state_dict, _take_weights(entries, step.model)))
        optimizers = _take(entries, "optimizer", "param_groups", as_list(step.optimizer))
        for optimizer, state in optimizers:
            _check_groups(optimizer, state)
        schedulers = _take(entries, "scheduler", "last_epoch", as_list(step.scheduler))
        scalers = _take(entries, "scaler", "growth_factor", as_list(step.scaler), needed=False)
        loads.extend(
            partial(each.load_state_dict, state) for each, state in optimizers + schedulers + scalers
        )
        counts = [int(own["step"]) for _, s in optimizers for own in s["state"].values() if "step" in own]
        taken = max(counts, default=None) if given is None else given
        if taken is None and loader is not None:
            raise ValueError("its optimizer does not count steps. Pass steps=, the number that the run took.")
        return taken

    taken = together(match)[0]
    together(lambda: bool([load() for load in loads]))
    if taken is not None:
        parts_of(step).state.updates = taken
        if loader is not None:
            loader.load_state_dict({"step": taken})
    return entries


def _read(path: str, model: nn.Module) -> Mapping[str, Any]:
    folder, name = file_at(path)
    try:
        with folder.open(name) as file, torch.serialization.safe_globals(_HARMLESS):
            saved = torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it holds more than tensors and plain values, and loading that could run code. If you trust the "
            "file, load it yourself and save a dict of its state_dicts."
        ) from error
    if not isinstance(saved, Mapping):
        raise ValueError(f"it holds a {type(saved).__name__}, not a dict of state_dicts.")
    return {"model": saved} if _unwrapped(saved, model) is not None else saved


def _take_weights(entries: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    fitting = {key: found for key, value in entries.items() if (found := _unwrapped(value, model))}
    keys = [key for key in fitting if str(key).lower() in _USUAL_NAMES] or list(fitting)
    if not keys:
        raise ValueError(
            f"none of its entries {list(entries)!r:.200} has the names and shapes of this model's tensors. "
            "Build the model as the run did."
        )
    if len(keys) > 1:
        raise ValueError(f"its entries {keys} all fit the model. Save the one to train as 'model'.")
    del entries[keys[0]]
    return fitting[keys[0]]


def _unwrapped(saved: object, model: nn.Module) -> dict[str, Any] | None:
    """The model's state, if this is it, without the prefixes of DDP and torch.compile."""
    if not isinstance(saved, Mapping) or not all(isinstance(key, str) for key in saved):
        return None
    shapes = {key: getattr(value, "shape", None) for key, value in model.state_dict().items()}
    while {key: getattr(value, "shape", None) for key, value in saved.items()} != shapes:
        prefix = next((p for p in _WRAPPERS if saved and all(key.startswith(p) for key in saved)), None)
        if prefix is None:
            return None
        saved = {key.removeprefix(prefix): value for key, value in saved.items()}
    return dict(saved)


def _take(
    entries: dict[str, Any], what: str, telltale: str, holders: list[Any], *, needed: bool = True
) -> list[tuple[Any, Any]]:
    """Pairs the Step's objects, in order, with the states that have the key `telltale`."""
    found = {key: states for key, value in entries.items() if (states := list(_states(value, telltale)))}
    states = [state for each in found.values() for state in each]
    if not holders or not (states or needed):
        return []
    if len(states) != len(holders):
        advice = "Build the Step as the run did. For weights alone, use model.load_state_dict."
        raise ValueError(f"it holds {len(states)} {what} state(s), and the Step has {len(holders)}. {advice}")
    for key in found:
        del entries[key]
    return list(zip(holders, states, strict=True))


def _states(value: object, telltale: str) -> Iterator[Mapping[str, Any]]:
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping) and telltale in item:
            yield item


def _check_groups(optimizer: Any, saved: Mapping[str, Any]) -> None:
    """torch pairs states with parameters by position, and looks at no shape."""
    then, now = ([len(g["params"]) for g in each] for each in (saved["param_groups"], optimizer.param_groups))
    advice = "Build the optimizer as the run did, with its parameters in the same order."
    if then != now:
        raise ValueError(f"its optimizer's groups have {then} parameters, and these have {now}. {advice}")
    for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        if lacking := {"betas", "momentum", "alpha"}.intersection(group).difference(saved_group):
            raise ValueError(f"its optimizer is of another kind, without {min(lacking)}. {advice}")
        for number, parameter in zip(saved_group["params"], group["params"], strict=True):
            for name in ("exp_avg", "momentum_buffer", "square_avg"):
                state = saved["state"].get(number, {}).get(name)
                if isinstance(state, torch.Tensor) and state.shape != parameter.shape:
                    shapes = f"{tuple(state.shape)} for a parameter of {tuple(parameter.shape)}"
                    raise ValueError(f"its optimizer has state of shape {shapes}. {advice}")
