"""The step record of another library's loop, and that loop under `samestep verify` and `samestep replay`."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep.checkpoint import redirect
from samestep.checkpoint.save.step_record import RECORD, StepRecord, read_record
from samestep.checkpoint.store.folder import Folder
from samestep.checkpoint.store.options import Options
from samestep.loading.batch import Batch, local_batch_of
from samestep.observers import Observer
from samestep.step.losses.result import StepResult
from samestep.step.step import Step

_MOST_WAITING = 100_000


class Recorder(Observer):
    """Lines wait in memory until it has a folder."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Any, ...]] = deque(maxlen=_MOST_WAITING)
        self._record: StepRecord | None = None

    def write_to(self, location: str) -> None:
        self.flush()
        if (folder := Folder(location)).local is not None:
            (folder.local / RECORD).mkdir(parents=True, exist_ok=True)
        self._record = StepRecord(folder)
        self._write()

    def after_step(self, step: Step, batch: Batch, result: StepResult) -> None:
        use = local_batch_of(batch).uses - 1
        self._waiting.append((batch.step, use, result.loss, result.grad_norm, result.fingerprint))
        self._write()

    def flush(self) -> None:
        if self._record is not None:
            self._record.send()

    def _write(self) -> None:
        with suppress(FileNotFoundError):  # The script has deleted the folder.
            while self._record is not None and self._waiting:
                self._record.add("Step", *self._waiting[0])
                self._waiting.popleft()


def verified_saves() -> tuple[Path, int] | None:
    """Under `verify`: the folder that its resumed run loads from, and the steps between saves."""
    if redirect.adjust is None or redirect.replayed is not None:
        return None
    options = redirect.adjust(_options("."))
    assert options.folder.local is not None and options.every is not None
    return options.folder.local, options.every


def record_to_replay(folders: Iterable[Path]) -> Path | None:
    """Of those whose record leads up to the step, the one that was written last."""
    assert redirect.replayed is not None
    near = redirect.replayed - 1, redirect.replayed
    written = {folder: names[-1] for folder in folders if (names := Folder(folder).names(RECORD))}
    latest = sorted(written, key=written.__getitem__, reverse=True)
    steps = {folder: {entry["step"] for entry in read_record(Folder(folder))} for folder in latest}
    return next((folder for step in near[::-1] for folder in latest if step in steps[folder]), None) or next(
        iter(latest), None
    )


def announce(step: Step, record: Path | None, resumed_from: int) -> None:
    """Before the first step, in place of a `Checkpoints`."""
    if redirect.on_open is not None:
        options = _options(str(record or "."))
        redirect.on_open(redirect.Opened(options, {"Step": step}, resumed_from or None, lambda: None))


def _options(folder: str) -> Options:
    return Options(Folder(folder), None, None, None, True, (), ())
