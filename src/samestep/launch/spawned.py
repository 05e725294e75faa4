"""A process that `spawn` started, and the files by which the call reaches it and the outcome returns."""

import linecache
import marshal
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from samestep.runtime.comm.errors import JobError
from samestep.trainer.registry import register_hook, registered_by


def write_call(folder: Path, function: Callable[..., object], args: object, kwargs: object) -> None:
    # A cell's source is in no file, and tracebacks and stall reports show its lines.
    cells = {name: entry for name, entry in linecache.cache.items() if entry[1:2] == (None,)}
    try:
        with (folder / "call").open("wb") as file:
            # The processes do not run the cells that registered hooks.
            _CallPickler(file).dump((function, args, kwargs, cells, registered_by("__main__")))
    except Exception as error:
        error.add_note(
            "spawn copies the function, its arguments and the variables that it names to each process. "
            "Make what cannot be copied, such as a Run or an open file, inside the function."
        )
        raise


def main() -> None:
    folder, rank = Path(sys.argv.pop()), int(os.environ["RANK"])
    try:
        with (folder / "call").open("rb") as file:
            function, args, kwargs, cells, hooks = cloudpickle.load(file)
        linecache.cache.update(cells)
        for name, kind in hooks.items():
            register_hook(name, force=True)(kind)
        result = function(*args, **kwargs)
        if rank == 0:
            _save(result, folder / "result")
    except Exception as error:
        with suppress(Exception):
            _save(error, folder / f"{rank}.error")
        (folder / f"{rank}.traceback").write_text(traceback.format_exc(), errors="replace")
        raise  # A run that is still open learns of the failure as Python exits.


def read_result(folder: Path) -> Any:
    """None if rank 0 left by `sys.exit(0)`."""
    return _load(path) if (path := folder / "result").exists() else None


def read_first_error(folder: Path) -> Exception | None:
    paths = sorted(folder.glob("*.traceback"), key=lambda path: (path.stat().st_mtime_ns, path))
    if not paths:
        return None
    note = f"On rank {paths[0].stem}:\n{paths[0].read_text().rstrip()}"
    try:
        error: Exception = _load(paths[0].with_suffix(".error"))
    except Exception:
        return JobError(note)
    error.add_note(note)
    return error


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps each function's file name, which cloudpickle drops and tracebacks need."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the notebook's classes back by name.

    By value, the copy's methods would replace the class's own, and no longer see the notebook's variables.
    """

    def reducer_override(self, value: object) -> Any:
        is_notebooks = isinstance(value, type | FunctionType) and value.__module__ == "__main__"
        if is_notebooks and "<" not in (name := value.__qualname__):  # type: ignore[attr-defined]
            return pkgutil.resolve_name, (f"__main__:{name}",)
        return super().reducer_override(value)


def _save(value: object, path: Path) -> None:
    pickling = ModuleType("pickling")
    vars(pickling)["Pickler"] = _ResultPickler
    torch.save(value, path, pickle_module=pickling, pickle_protocol=cloudpickle.DEFAULT_PROTOCOL)


def _load(path: Path) -> Any:
    """Onto the CPU, so that a result does not start CUDA in the notebook."""
    return torch.load(path, "cpu", weights_only=False)
