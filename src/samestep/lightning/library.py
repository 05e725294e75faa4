"""The script's Lightning. `lightning.pytorch` and `pytorch_lightning` are copies whose classes do not mix."""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from types import CodeType
from typing import TYPE_CHECKING, Any

if (
    TYPE_CHECKING
    or "lightning" in sys.modules
    or (find_spec("lightning") and "pytorch_lightning" not in sys.modules)
):
    import lightning.pytorch as pl
else:
    import pytorch_lightning as pl

# Lightning's own hooks look at no batch, but for these.
_READERS = ("BasePredictionWriter.", "ThroughputMonitor.")


def part(name: str) -> Any:
    """A module of it."""
    return import_module(f"{pl.__name__}.{name}")


def is_lightnings(item: object) -> bool:
    return str(getattr(item, "__module__", "")).startswith(f"{pl.__name__}.")


def scripts_hooks(trainer: Any, name: str) -> Iterator[Any]:
    """Those of that name that the script has written, in callbacks, the module or the data module."""
    for holder in (*trainer.callbacks, trainer.lightning_module, trainer.datamodule):
        hook = getattr(holder, name, None)
        if hook is not None and (not is_lightnings(hook) or hook.__qualname__.startswith(_READERS)):
            yield hook


def reads(trainer: Any, name: str, argument: str) -> bool:
    """Whether such a hook may look at its `argument`."""
    codes = (getattr(inspect.unwrap(hook), "__code__", None) for hook in scripts_hooks(trainer, name))
    return any(code is None or _reads(code, argument) for code in codes)


@lru_cache(256)
def _reads(code: CodeType, argument: str) -> bool:
    """Under another name, it may be any of the arguments."""
    arguments = code.co_varnames[: code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)]
    others = {"self", "trainer", "pl_module", "outputs", "batch", "batch_idx", "dataloader_idx"}
    names = {argument} if argument in arguments else set(arguments) - others
    used = (
        each.argval
        for each in dis.get_instructions(code)
        if each.opname.startswith(("LOAD_FAST", "MAKE_CELL"))
    )
    return any(not names.isdisjoint(each if isinstance(each, tuple) else [each]) for each in used)
