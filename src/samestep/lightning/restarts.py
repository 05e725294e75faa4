"""A fit that `samestep launch` restarts goes on from its latest checkpoint, in memory or on the disk."""

import inspect
import io
import json
import shutil
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import fsspec
import torch

from samestep.checkpoint.memory.files import MemoryFile
from samestep.checkpoint.memory.keeper import Snapshot
from samestep.checkpoint.memory.recovery import newer_in_memory
from samestep.checkpoint.store.folder import MANIFEST, part_name
from samestep.frameworks.restarts import Restarts, restarts_of
from samestep.runtime.run import Context


class Restarter:
    """It takes a launcher's place, since that is the one part that comes before `ckpt_path` is read.

    Attributes:
        restarts: Of the fit that is under way.
    """

    is_interactive_compatible = True

    def __init__(self, join: Callable[[], Context]) -> None:
        self._join = join
        self.restarts: Restarts | None = None

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        call = inspect.signature(function).bind(*args, **kwargs)
        with ExitStack() as cleanup:
            module = trainer.lightning_module
            facts = trainer.default_root_dir, type(module).__qualname__, _plain(module.hparams)
            if trainer.state.fn == "fit" and (restarts := restarts_of(*facts)) is not None:
                _keep_folders(restarts, trainer)
                self.restarts = restarts
                cleanup.callback(setattr, self, "restarts", None)
                call.arguments.update(self._start(restarts, cleanup))
            return function(*call.args, **call.kwargs)

    def kill(self, signum: int) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer has no part in this process's job."""
        return type(None), ()

    def _start(self, restarts: Restarts, cleanup: ExitStack) -> dict[str, Any]:
        context, (path, step) = self._join(), restarts.link.round.notes.get(restarts.key) or (None, None)
        is_own = context.run.broadcast(_is_signed(path, restarts) if path and context.run.is_main else None)
        if is_own is False:  # A later fit has written over its files, and only training brings them back.
            restarts.link.tell("drop", key=restarts.key, but=None)
        if not is_own:
            path = step = None
        with newer_in_memory(restarts.link, context.group, restarts.key, step) as found:
            if found is not None:
                cleanup.callback((file := MemoryFile()).close)
                with open(file.descriptor, "wb", closefd=False) as copy:
                    shutil.copyfileobj(found.folder.open(part_name(0)), copy, 2**24)
                is_whole = list(found.folder.measure(part_name(0))) == json.loads(found.folder.read(MANIFEST))
                if all(context.group.gather("resume", is_whole)):
                    # Only this job's own processes can have written it.
                    return {"ckpt_path": f"/proc/self/fd/{file.descriptor}", "weights_only": False}
        return {} if path is None else {"ckpt_path": path}


def _is_signed(path: str, restarts: Restarts) -> bool | None:
    """None if it is gone. The pickle in torch's archive is searched, not loaded."""
    files, name = fsspec.url_to_fs(path)
    if not files.exists(name):
        return None
    with suppress(IsADirectoryError, zipfile.BadZipFile), files.open(name) as file:
        archive = zipfile.ZipFile(file)
        for member in (each for each in archive.namelist() if each.endswith("/data.pkl")):
            return restarts.signature.encode() in archive.read(member)
    return True  # A plugin's own format.


def _plain(settings: Any) -> list[Any]:
    return [(name, value) for name, value in settings.items() if isinstance(value, int | float | str)]


def _keep_folders(restarts: Restarts, trainer: Any) -> None:
    """A logger begins a new version, and in its folder a ModelCheckpoint would forget its best."""
    folders = restarts.link.round.notes.get(f"{restarts.key} folders", ())
    for callback, folder in zip(trainer.checkpoint_callbacks, folders, strict=False):
        if folder is not None and getattr(callback, "dirpath", "") is None:
            callback.dirpath = folder


def note_folders(restarts: Restarts, trainer: Any) -> None:
    folders = (getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks)
    restarts.link.note(f"{restarts.key} folders", [folder and str(folder) for folder in folders])


class InMemory:
    """As the path of a checkpoint, it gets rank 0's file."""

    def __init__(self) -> None:
        self._file = io.BytesIO()

    def write(self, checkpoint: dict[str, Any]) -> None:
        torch.save(checkpoint, self._file)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self._file.getbuffer(),
            None,
            lambda _, parts: json.dumps([parts[0]["bytes"], parts[0]["sha256"]]).encode(),
        )
