"""How a scheduler is moved: torch's count their own calls, and others, such as timm's, are told the count."""

import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import optim

# The words in an argument's name. Any other, as in `value` or `progress`, is not for Step to make up.
_COUNT = re.compile(r"(step|epoch|iter(ation)?|itr?|update|batch|count|num(ber)?|index|idx)(e?s)?|[iknt]")
_METRIC = re.compile("metric|loss|score|acc(uracy)?(_|$)")


def is_scheduler(item: Any) -> bool:
    return (
        isinstance(getattr(item, "optimizer", None), optim.Optimizer)
        and callable(getattr(item, "step", None))
        and not isinstance(item, optim.Optimizer)
    )


def needs_metric(scheduler: Any) -> bool:
    inside = getattr(scheduler, "__dict__", {}).values()
    if any(isinstance(each, optim.lr_scheduler.ReduceLROnPlateau) for each in (scheduler, *inside)):
        return True
    names = _required(scheduler)
    return len(names) > 1 or not all(map(_names_a_count, names))


def takes_count(scheduler: Any) -> bool:
    return bool(_required(scheduler)) and not needs_metric(scheduler)


def counts_epochs(scheduler: Any) -> bool:
    """timm's say so. Any other that a Step has counts updates, whatever it calls them."""
    return getattr(scheduler, "t_in_epochs", False) is True


def after_update(scheduler: Any, updates: int) -> None:
    if hasattr(scheduler, "step_update") and not hasattr(scheduler, "last_epoch"):
        scheduler.step_update(updates)
    elif _required(scheduler):
        scheduler.step(updates)
    else:
        scheduler.step()


def times_stepped(scheduler: Any) -> int:
    """Or 0, if it does not tell."""
    return int(getattr(scheduler, "last_epoch", 0))


@contextmanager
def stepping_alone() -> Iterator[None]:
    """torch expects an update before each step of a scheduler."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*`optimizer.step\(\)`")
        yield


def _names_a_count(name: str) -> bool:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]", name)
    return any(_COUNT.fullmatch(word.lower()) for word in words) and not _METRIC.search(name.lower())


def _required(scheduler: Any) -> tuple[str, ...]:
    """The arguments that `step` must be given."""
    kind: Any = type(scheduler)
    return _required_by(kind)


@cache
def _required_by(kind: type) -> tuple[str, ...]:
    if not inspect.isfunction(step := inspect.getattr_static(kind, "step", None)):
        return ()
    _, *arguments = inspect.signature(step).parameters.values()
    return tuple(
        each.name
        for each in arguments
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
