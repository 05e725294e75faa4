"""Logs on disk, which rank 0 writes. After a resume they have no gap and no repeated step."""

import json
import math
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from samestep.arguments import location, whole
from samestep.checkpoint.redirect import output_path
from samestep.text import printable
from samestep.trainer.builtin.evaluation import step_of_evaluation
from samestep.trainer.hook import Hook, Priority

if TYPE_CHECKING:
    from samestep.trainer.trainer import Trainer

_LONGEST_LINE = 2**24


class _Log(Hook):
    priority = Priority.VERY_LOW

    def __init__(self, place: str, interval: int) -> None:
        self._place, self.interval = place, whole("interval", interval, 1)
        self._is_open = False

    def before_run(self, trainer: "Trainer") -> None:
        def start() -> None:
            self._open(output_path(self._place), trainer.iter, trainer._cleanup)
            self._is_open = True
            trainer._cleanup.callback(setattr, self, "_is_open", False)

        trainer._on_main(f"Cannot log to {printable(self._place)}", start)

    def after_train_iter(self, trainer: "Trainer") -> None:
        if self._is_open and self.every_n_iters(trainer, self.interval):
            self._write("train", trainer.iter, trainer.epoch, trainer.scalars)

    def after_val(self, trainer: "Trainer") -> None:
        if self._is_open and trainer._in_loop:
            self._write("val", step_of_evaluation(trainer), trainer.epoch, trainer.metrics)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint is being taken, and must not get ahead of the log."""
        if self._is_open:
            self._sync()
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    def _open(self, place: str, step: int, cleanup: ExitStack) -> None:
        """Withdraw what was logged from `step` on."""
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
            raise ValueError(f"JsonLinesHook appends to a local file, and {self._place!r} is a URL.")

    def _open(self, place: str, step: int, cleanup: ExitStack) -> None:
        path = Path(place).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = file = cleanup.enter_context(path.open("a+b"))
        file.seek(kept := _length_before(file, step))
        if kept < path.stat().st_size:
            with open(f"{path}.old", "ab") as old:
                shutil.copyfileobj(file, old)
            file.truncate(kept)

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

    def _open(self, place: str, step: int, cleanup: ExitStack) -> None:
        self.writer = cleanup.enter_context(self._make_writer(os.path.expanduser(place), purge_step=step))

    def _write(self, phase: str, step: int, epoch: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(f"{phase}/{name}", float(value), step)

    def _sync(self) -> None:
        self.writer.flush()
