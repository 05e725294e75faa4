"""A trainer's hooks as one: checked, put in order, called by stage, and saved by name."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from samestep.arguments import one_of, suggest, whole
from samestep.trainer.hook import Hook, Priority

STAGES = (
    *("after_init", "before_run", "before_train_epoch", "before_train_iter", "after_train_iter"),
    *("after_train_epoch", "before_val", "before_val_epoch", "before_val_iter", "after_val_iter"),
    *("after_val_epoch", "after_val", "after_run"),
)
BETWEEN_STEPS = "_between_steps"
_FALLBACKS = {stage: re.sub("_(train|val)_", "_", stage) for stage in STAGES}
_METHODS = sorted({*STAGES, *_FALLBACKS.values()})
# Ours, and the callbacks of Lightning, Keras and transformers.
_MEANT_AS_STAGE = re.compile(
    "(before|after)_|on_(fit|train|validation|evaluate|epoch|step|batch)", re.IGNORECASE
)


class HookRunner:
    def __init__(self, hooks: Iterable[Hook]) -> None:
        # Named in the order given, so that a changed priority does not hand one hook another's state.
        self._named: dict[str, Hook] = {}
        counts: Counter[str] = Counter()
        for hook in hooks:
            _check_methods(hook)
            counts[kind := type(hook).__name__] += 1
            self._named[kind if counts[kind] == 1 else f"{kind}-{counts[kind]}"] = hook
        ordered = sorted(self._named.items(), key=lambda entry: _priority(entry[1]))
        self.hooks = tuple(hook for _, hook in ordered)
        self._callers = {
            stage: [(name, hook) for name, hook in ordered if _takes_part(hook, stage)]
            for stage in (*STAGES, BETWEEN_STEPS)
        }

    def fire(self, stage: str, trainer: Any) -> None:
        for name, hook in self._callers[stage]:
            try:
                getattr(hook, stage)(trainer)
            except Exception as error:
                error.add_note(f"The hook {name} raised this in {stage.lstrip('_')}, at step {trainer.iter}.")
                raise

    def describe(self) -> str:
        return "\n".join(
            f"{stage.lstrip('_'):<20}" + ", ".join(f"{name} ({_priority(hook)})" for name, hook in callers)
            for stage, callers in self._callers.items()
            if callers
        )

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name, hook in self._named.items() if (state := hook.state_dict())}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """A hook that the state lacks starts afresh."""
        for name, hook in self._named.items():
            if name in states:
                hook.load_state_dict(states[name])


def _priority(hook: Hook) -> int:
    value = hook.priority
    if "priority" not in vars(hook):
        value = getattr(hook, "PRIORITY", value)  # ModelScope's name for it.
    name = f"{type(hook).__name__}.priority"
    if isinstance(value, str):
        return Priority[one_of(name, value.upper(), Priority.__members__)].value
    if (number := whole(name, value, 0)) > Priority.LOWEST:
        raise ValueError(f"{name} must be at most {Priority.LOWEST.value}, not {number}.")
    return number


def _overrides(hook: Hook, method: str) -> bool:
    return inspect.getattr_static(hook, method) is not vars(Hook)[method]


def _takes_part(hook: Hook, stage: str) -> bool:
    return _overrides(hook, stage) or _overrides(hook, _FALLBACKS.get(stage, stage))


def _check_methods(hook: Hook) -> None:
    kind = type(hook).__name__
    for name in sorted(set(dir(type(hook))) - set(dir(Hook))):
        is_method = not name.startswith("_") and inspect.isroutine(getattr(type(hook), name, None))
        if is_method and (_MEANT_AS_STAGE.match(name) or get_close_matches(name, _METHODS, cutoff=0.85)):
            raise TypeError(
                f"{kind}.{name} is not a stage, so it would never be called. {suggest(name, _METHODS)} "
                "If it is a helper, start its name with an underscore."
            )
    for name in _METHODS:
        try:
            inspect.signature(getattr(hook, name)).bind("trainer")
        except TypeError:
            raise TypeError(f"{kind}.{name} must be a method that takes (self, trainer).") from None
    if _overrides(hook, "state_dict") != _overrides(hook, "load_state_dict"):
        raise TypeError(
            f"{kind} needs both state_dict and load_state_dict, or a resume would lose its state."
        )
