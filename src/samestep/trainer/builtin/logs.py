"""Logs on disk, which rank 0 writes. After a resume they have no gap and no repeated step."""

import json
import math
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from samestep.arguments import location, whole
from samestep.checkpoint.redirect import output_path
from samestep.checkpoint.store.folder import Folder
from samestep.order.seeds import fingerprint
from samestep.trainer.builtin.checkpoint import CheckpointHook
from samestep.trainer.builtin.evaluation import step_of_evaluation
from samestep.trainer.builtin.outages import Outages
from samestep.trainer.hook import Hook, Priority
from samestep.trainer.loop import TrainerLoop
from samestep.urls import shown

_LONGEST_LINE = 2**24


class _Log(Hook):
    priority = Priority.VERY_LOW

    def __init__(self, place: str, interval: int) -> None:
        self._place, self.interval = place, whole("interval", interval, 1)
        self._is_open, self._outages = False, Outages(self)

    def before_run(self, trainer: TrainerLoop) -> None:
        def start() -> None:
            self._file = self._open(output_path(self._place), trainer)
            self._is_open = True
            trainer._cleanup.callback(self._close)

        trainer._on_main(f"Cannot log to {shown(self._place)}", start)

    def after_train_iter(self, trainer: TrainerLoop) -> None:
        if self._is_open and self.every_n_iters(trainer, self.interval):
            with self._outages:
                self._write("train", trainer.iter, trainer.epoch, trainer.scalars)

    def after_val(self, trainer: TrainerLoop) -> None:
        if self._is_open and trainer._in_loop:
            with self._outages:
                self._write("val", step_of_evaluation(trainer), trainer.epoch, trainer.metrics)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint is being taken, and must not get ahead of the log."""
        if self._is_open:
            with self._outages:
                self._sync()
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    def _close(self) -> None:
        self._is_open = False
        with self._outages:
            self._file.close()

    def _open(self, place: str, trainer: TrainerLoop) -> Any:
        """Withdraw what the run logged from its current step on, and return what to write to and close."""
        raise NotImplementedError

    def _write(self, phase: str, step: int, epoch: int, values: Mapping[str, float]) -> None:
        raise NotImplementedError

    def _sync(self) -> None:
        raise NotImplementedError


class JsonLinesHook(_Log):
    """Writes a JSON object for each logged step and each evaluation. Inf and NaN become null.

    Args:
        path: A local file. Lines for steps that the run takes again move to `<path>.old`.
        interval: Steps between lines.
    """

    def __init__(self, path: str | os.PathLike[str], interval: int = 1) -> None:
        super().__init__(location("path", path), interval)
        if "://" in self._place:
            raise ValueError(f"JsonLinesHook appends to a local file, and {shown(self._place)!r} is a URL.")

    def _open(self, place: str, trainer: TrainerLoop) -> BinaryIO:
        path = Path(place).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(kept := _length_before(file, trainer.iter))
            if kept < path.stat().st_size:
                with open(f"{path}.old", "ab") as old:
                    shutil.copyfileobj(file, old)
                file.truncate(kept)
        return path.open("ab")

    def _write(self, phase: str, step: int, epoch: int, values: Mapping[str, float]) -> None:
        record: dict[str, object] = {"phase": phase, "step": step, "epoch": epoch}
        for name, value in values.items():
            plain = value if isinstance(value, int) else float(value)
            record[f"{name}_" if name in record else str(name)] = plain if math.isfinite(plain) else None
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        os.close(os.dup(self._file.fileno()))  # gcsfuse uploads for certain only when a descriptor closes.


def _length_before(file: BinaryIO, step: int) -> int:
    """The bytes of the whole lines for earlier steps. A kill may have torn the last line."""
    file.seek(length := 0)
    for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), b""), 1):
        if not line.endswith(b"\n"):
            break
        try:
            if line.strip() and json.loads(line)["step"] >= step:
                break
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"line {number} is not from a training log. Choose another file.") from None
        length += len(line)
    return length


class TensorboardHook(_Log):
    """Writes `train/<name>` and `val/<name>` scalars. It needs the `tensorboard` package.

    Args:
        out_dir: The run's log folder. TensorBoard hides earlier entries for steps that the run takes again.
            If it holds another run's, this one writes to `run-2` inside it, or to the next that is free.
        interval: Steps between entries.

    Attributes:
        writer: The `SummaryWriter`, on rank 0 during `fit`, for images and histograms of your own.
    """

    def __init__(self, out_dir: str | os.PathLike[str], interval: int = 10) -> None:
        super().__init__(location("out_dir", out_dir), interval)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ImportError("TensorboardHook needs TensorBoard: pip install tensorboard") from error
        self._make_writer = SummaryWriter
        self.writer: Any = None
        self._number = 1
        # A file in the log's folder, until a checkpoint knows that folder. A run that is killed before then
        # starts afresh, and knows its own entries by it.
        self._unsaved: str | None = None

    def after_run(self, trainer: TrainerLoop) -> None:
        self._settle()

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        return super().state_dict() | {"run": self._number}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._number = whole("The log's number", state["run"], 1)

    def _settle(self) -> None:
        with self._outages, suppress(FileNotFoundError):
            if self._unsaved and any(Folder(each).published() for each in self._save_dirs):
                unsaved, self._unsaved = self._unsaved, None
                self._files.rm_file(unsaved)

    def _close(self) -> None:
        self._settle()
        super()._close()

    def _open(self, place: str, trainer: TrainerLoop) -> Any:
        self._save_dirs = [hook.save_dir for hook in trainer.hooks if isinstance(hook, CheckpointHook)]
        files, root = fsspec.url_to_fs(place := os.path.expanduser(place))
        self._files = files
        marker = f".samestep-unsaved-{fingerprint(ascii(list(map(shown, self._save_dirs))).encode())}"
        for self._number in count(1) if trainer.iter == 0 else ():
            folder = _numbered(root, self._number)
            paths = files.ls(folder, detail=False) if files.exists(folder) else []
            names = list(map(os.path.basename, paths))
            if marker in names or not any("tfevents" in name for name in names):
                break
        self.writer = self._make_writer(_numbered(place, self._number), purge_step=trainer.iter)
        if self._save_dirs:
            self._unsaved = f"{_numbered(root, self._number)}/{marker}"
            files.touch(self._unsaved)
            self._settle()
        return self.writer

    def _write(self, phase: str, step: int, epoch: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(f"{phase}/{name}", float(value), step)

    def _sync(self) -> None:
        self.writer.flush()


def _numbered(folder: str, number: int) -> str:
    return folder if number == 1 else f"{folder}/run-{number}"
