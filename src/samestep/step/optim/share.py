"""Keeps one process's share of an optimizer's state from passing for the whole."""

import inspect
from collections import OrderedDict
from typing import Any

from samestep.runtime.promise import Promise


def refuse_share(promise: Promise, what: str) -> None:
    """At once and on this process alone, since a script saves under `if run.is_main`."""
    promise.refuse(
        "optimizer",
        f"{what} holds only this process's share of the state. Save with samestep.Checkpoints, call "
        "step.state_dict() on every process, or pass Step(shard_optimizer=False).",
    )


def refuse_before_a_save(promise: Promise) -> None:
    """`torch.save` empties its file before it reads the state, so a refusal at that read comes too late."""
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("torch.", "samestep.step.")):
        frame = frame.f_back
    code = frame and frame.f_code
    if code and "param_groups" not in code.co_consts and {"save", "dump"}.intersection(code.co_names):
        refuse_share(promise, "optimizer.state_dict()")


def _refusing(method: Any) -> Any:
    def read(self: "PartialStateDict", *arguments: Any) -> Any:
        refuse_share(self._promise, "optimizer.state_dict()")
        return method(self, *arguments)

    return read


class PartialStateDict(dict[Any, Any]):
    """The `"state"` of a `state_dict`. To read, copy or save it is refused."""

    def __init__(self, promise: Promise, entries: dict[Any, Any]) -> None:
        super().__init__(dict.items(entries))
        self._promise = promise

    __getitem__, __contains__, get = map(_refusing, (dict.__getitem__, dict.__contains__, dict.get))
    __iter__, __len__, __repr__ = map(_refusing, (dict.__iter__, dict.__len__, dict.__repr__))
    keys, values, items, copy = map(_refusing, (dict.keys, dict.values, dict.items, dict.copy))

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # Which `weights_only` loads.
