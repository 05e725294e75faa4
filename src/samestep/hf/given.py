"""Fields that configs derive from the number of processes, as the script gave them.

A config overwrites them in `__post_init__`, before any trainer sees it. So from the import of `samestep.hf`
on, what the script assigns is noted beside them. A stock trainer is not affected.
"""

import sys
from typing import Any

import transformers

from samestep.runtime.objects.origin import package_of

_DERIVED = ("dataloader_drop_last", "generation_batch_size", "steps_per_generation")
_DERIVING = ("sentence_transformers", "trl")
_NOTES = "_samestep_given"
_LATE = (
    "{} derives {} from the number of processes, and samestep.hf cannot tell what the script gave. Import "
    "samestep.hf before you build it."
)
_assign = transformers.TrainingArguments.__setattr__


def _noting(args: Any, name: str, value: Any) -> None:
    _assign(args, name, value)
    if name in _DERIVED:
        caller = sys._getframe(1)
        if (
            caller.f_code.co_name != "__post_init__"
            or package_of(caller.f_globals["__name__"]) not in _DERIVING
        ):
            vars(args)[_NOTES] = given(args) | {name: value}


transformers.TrainingArguments.__setattr__ = _noting  # type: ignore[method-assign]


def given(args: Any) -> dict[str, Any]:
    return dict(vars(args).get(_NOTES, {}))


def too_late(args: Any, name: str) -> ValueError:
    return ValueError(_LATE.format(type(args).__name__, name))


def keep_last_batch(args: Any) -> None:
    """sentence-transformers drops it under a launcher, and only there."""
    if "dataloader_drop_last" in (own := given(args)):
        args.dataloader_drop_last = own["dataloader_drop_last"]
        return
    is_theirs = any(kind.__module__.startswith("sentence_transformers.") for kind in type(args).__mro__)
    if is_theirs and args.dataloader_drop_last and args.parallel_mode.value == "distributed":
        raise too_late(args, "dataloader_drop_last")
