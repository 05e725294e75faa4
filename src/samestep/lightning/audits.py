"""A Trainer under `samestep verify` and `samestep replay`, which decide what it resumes from."""

import hashlib
import inspect
import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep.checkpoint import redirect
from samestep.checkpoint.convert.foreign import read_lightning
from samestep.checkpoint.format.progress import Progress
from samestep.checkpoint.store.folder import Folder
from samestep.errors import CheckpointError
from samestep.frameworks import audits

_SAVED, _RECORDS = "verify.ckpt", ".samestep"


def record_location(trainer: Any, folder: object = None) -> str | None:
    """For a folder of checkpoints. It is not inside, since scripts take whatever they find there for one."""
    folder = folder or getattr(trainer.checkpoint_callback, "dirpath", None)
    if folder is None or trainer.fast_dev_run:
        return None
    path = str(folder) if "://" in str(folder) else os.path.realpath(str(folder))
    return posixpath.join(
        trainer.default_root_dir, _RECORDS, hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    )


class Audit:
    """It takes a launcher's place, since that is the one part that comes before `ckpt_path` is read.

    Attributes:
        saves: Under `verify`, the file and the steps between its saves.
        record: Under `replay`, the run's.
        micro_batches: Under `replay`, the run's.
    """

    is_interactive_compatible = True

    def __init__(self) -> None:
        self.saves: tuple[Path, int] | None = None
        self.record: Path | None = None
        self.micro_batches: int | None = None

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        call = inspect.signature(function).bind(*args, **kwargs)
        if trainer.state.fn == "fit":
            call.arguments["ckpt_path"] = self._start(trainer, call.arguments.get("ckpt_path"))
        return function(*call.args, **call.kwargs)

    def kill(self, signum: int) -> None:
        pass

    def _start(self, trainer: Any, given: Any) -> Any:
        if (saves := audits.verified_saves()) is not None:
            self.saves = saves[0] / _SAVED, saves[1]
            return self.saves[0] if self.saves[0].exists() else given
        assert redirect.replayed is not None
        folders = {Path(str(record_location(trainer, folder))): folder for folder in _folders(trainer)}
        self.record = audits.record_to_replay(folders)
        saved = {} if self.record is None else _checkpoints(folders[self.record])
        self.micro_batches = next((progress.micro_batches for progress in saved.values()), None)
        if earlier := [path for path, progress in saved.items() if progress.step <= redirect.replayed]:
            return max(earlier, key=lambda path: saved[path].step)
        return given if given and Path(given).is_file() and Path(given).resolve() not in saved else None


def _folders(trainer: Any) -> list[Path]:
    """Of checkpoints. By default, each run has one of its own under the logger's."""
    if (folder := getattr(trainer.checkpoint_callback, "dirpath", None)) is not None:
        return [Path(folder)]
    roots = {
        Path(root)
        for root in (trainer.default_root_dir, *(each.save_dir for each in trainer.loggers))
        if root
    }
    return [path for root in roots for depth in range(3) for path in root.glob(f"{'*/' * depth}checkpoints")]


def _checkpoints(folder: Path) -> dict[Path, Progress]:
    found = {}
    for path in folder.glob("*.ckpt"):
        with suppress(CheckpointError):
            if progress := read_lightning(Folder(folder), path.name):
                found[path.resolve()] = progress
    return found
