"""Fields that configs derive from the number of processes, as the script gave them.

A config overwrites them in `__post_init__`, before any trainer sees it. So from the import of `samestep.hf`
on, what the script assigns is noted beside them. A stock trainer computes what it did.
"""

import sys
from typing import Any, NoReturn

import transformers

from samestep.runtime.objects.origin import package_of

_DERIVED = ("dataloader_drop_last", "generation_batch_size", "steps_per_generation")
_DERIVING = ("sentence_transformers", "trl")
_NOTES, _PUT_OFF = "_samestep_given", "_samestep_put_off"
_UNDIVIDED = (
    "generation_batch_size must be divisible by num_generations and by the batch of all processes. Only "
    "samestep.hf.exact(...), with micro_batches, can train with these sizes."
)
_LATE = (
    "{} derives {} from the number of processes, and samestep.hf cannot tell what the script gave. Import "
    "samestep.hf before you build it."
)
_assign = transformers.TrainingArguments.__setattr__


class _Undecided(int):
    """A rollout's size until `micro_batches` is known. Only a stock trainer comes to divide it."""

    def __floordiv__(self, _: object) -> NoReturn:
        raise ValueError(_UNDIVIDED)


def _noting(args: Any, name: str, value: Any) -> None:
    if name in _DERIVED:
        caller = sys._getframe(1)
        if (
            caller.f_code.co_name != "__post_init__"
            or package_of(caller.f_globals["__name__"]) not in _DERIVING
        ):
            vars(args)[_NOTES] = given(args) | {name: value}
        elif name == "generation_batch_size" and vars(args).pop(_PUT_OFF, False):
            value = _Undecided(value)
    elif name == "distributed_state" and value is not None and "steps_per_generation" in given(args):
        _put_off_checks(args, value.num_processes)
    _assign(args, name, value)


def _put_off_checks(args: Any, processes: int) -> None:
    """TRL is about to refuse sizes that do not fit these processes, though they may fit the micro-batches."""
    size, steps, groups = args.generation_batch_size, args.steps_per_generation, args.num_generations
    if size is not None and steps is not None:
        return  # It has derived them already, or will refuse both.
    rows = args.per_device_train_batch_size * processes
    if size % rows if size else rows * (steps or args.gradient_accumulation_steps) % groups:
        vars(args).update({"generation_batch_size": None, "steps_per_generation": groups, _PUT_OFF: True})
    if args.do_eval or args.eval_strategy != "no":
        groups = getattr(args, "num_generations_eval", None) or groups
        if args.per_device_eval_batch_size * processes % groups:
            args.per_device_eval_batch_size += -args.per_device_eval_batch_size % groups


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
