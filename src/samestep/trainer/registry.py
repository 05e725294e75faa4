"""Hooks by name, and from `{"type": ...}` entries."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.metadata import entry_points
from typing import Any, TypeVar, overload

from samestep.arguments import flag, suggest
from samestep.text import printable
from samestep.trainer.builtin import (
    by_metric,
    checkpoint,
    console,
    ddp,
    ema,
    evaluation,
    logs,
    timing,
    trackers,
)
from samestep.trainer.config import hook_entries, read_config
from samestep.trainer.hook import Hook

HookClass = TypeVar("HookClass", bound=type[Hook])
Hooks = Iterable[Hook | Mapping[str, Any]] | Mapping[str, Any] | Hook | str | os.PathLike[str]

_ENTRY_POINTS = "samestep.hooks"
_BUILT_IN = (
    *(checkpoint.BestCkptSaverHook, checkpoint.CheckpointHook, ddp.DDPHook, ema.EMAHook),
    *(evaluation.EvaluationHook, logs.JsonLinesHook, logs.TensorboardHook, console.TextLoggerHook),
    *(timing.IterTimerHook, timing.ProfilerHook, by_metric.EarlyStopHook, by_metric.PlateauLrSchedulerHook),
    *(trackers.MLflowHook, trackers.WandbHook),
)
_registered: dict[str, type[Hook]] = {kind.__name__: kind for kind in _BUILT_IN}
# ModelScope's hooks whose work is done elsewhere here.
_REPLACED = {
    "OptimizerHook": "Step runs the optimizer: see Step(clip_norm=...) and Loader(micro_batches=...)",
    "TorchAMPOptimizerHook": 'use Step(precision="fp16")',
    "LrSchedulerHook": "use Step(scheduler=...), which advances it after each update",
    "LoadCheckpointHook": "CheckpointHook resumes by itself",
}


@overload
def register_hook(name: HookClass) -> HookClass: ...
@overload
def register_hook(name: str | None = None, *, force: bool = False) -> Callable[[HookClass], HookClass]: ...
def register_hook(name: Any = None, *, force: bool = False) -> Any:
    """A class decorator that lets `{"type": name}` build a hook. Write it bare, or with arguments.

    Args:
        name: The default is the class's name.
        force: Replace a hook of that name, which is otherwise an error.
    """
    force = flag("force", force)
    if name is None or isinstance(name, str):
        return partial(_register, name=name, force=force)
    return _register(name, name=None, force=force)


def registered_by(module: str) -> dict[str, type[Hook]]:
    return {name: kind for name, kind in _registered.items() if kind.__module__ == module}


def build_hooks(hooks: Hooks) -> list[Hook]:
    if isinstance(hooks, Hook):
        return [hooks]
    origin = ""
    if isinstance(hooks, str | os.PathLike):
        origin, hooks = printable(f" of {hooks}"), read_config(hooks)
    built = []
    for number, entry in enumerate(hook_entries(hooks, origin)):
        try:
            built.append(entry if isinstance(entry, Hook) else _build(entry))
        except Exception as error:
            error.add_note(f"This is about hooks[{number}]{origin}.")
            raise
    return built


def _register(kind: Any, *, name: str | None, force: bool) -> type[Hook]:
    checked = _hook_class(kind)
    name = name or checked.__name__
    if name in _registered and not force:
        raise ValueError(
            f"A hook named {name!r} is already registered, by {_registered[name].__module__}. Choose another "
            "name, or pass force=True."
        )
    _registered[name] = checked
    return checked


def _hook_class(kind: object) -> type[Hook]:
    if not (isinstance(kind, type) and issubclass(kind, Hook)):
        raise TypeError(f"A hook's type must be a subclass of samestep.Hook, or its name, not {kind!r:.80}.")
    return kind


def _find(name: str) -> type[Hook]:
    if name in _registered:
        return _registered[name]
    offered = entry_points(group=_ENTRY_POINTS)
    if name in offered.names:
        return _hook_class(offered[name].load())
    if name in _REPLACED:
        raise ValueError(f"samestep needs no {name}: {_REPLACED[name]}. Remove the entry.")
    raise ValueError(f"Unknown hook {name!r}. {suggest(name, {*_registered, *offered.names})}")


def _build(entry: object) -> Hook:
    if not isinstance(entry, Mapping) or "type" not in entry:
        raise TypeError(
            f'A hook must be an instance of samestep.Hook or a {{"type": ...}} entry, not {entry!r:.200}.'
        )
    arguments = dict(entry)
    kind = _find(named) if isinstance(named := arguments.pop("type"), str) else _hook_class(named)
    parameters = inspect.signature(kind).parameters
    priority = None if "priority" in parameters else arguments.pop("priority", None)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in arguments:
            if name not in parameters:
                valid = {*parameters, "priority"}
                raise TypeError(f"{kind.__name__} has no argument {name!r}. {suggest(name, valid)}")
    hook = kind(**arguments)
    if priority is not None:
        hook.priority = priority
    return hook
