"""The step record: a line of JSON for each step, beside the checkpoints."""

import json
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from samestep.checkpoint.store.folder import Folder
from samestep.checkpoint.store.trainers import inner_folders

RECORD = "record"


class StepRecord:
    """Each start and save begins a new file, so a resume reads nothing and a torn line spoils no other."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._file_lock = threading.Lock()
        self._unsent: list[str] = []

    def add(self, by: str, step: int, use: int, loss: float, grad_norm: float, fingerprint: str) -> None:
        """`by` is the `Step`'s name in the checkpoint, and `use` counts the earlier calls on this batch."""
        line = (
            f'{{"step":{step},"by":"{by}","use":{use},"loss":{_number(loss)},'
            f'"grad_norm":{_number(grad_norm)},"fingerprint":"{fingerprint}"}}\n'
        )
        if self._folder.local is None:
            self._unsent.append(line)
            return
        with self._file_lock:
            if self._file is None:
                (self._folder.local / RECORD).mkdir(exist_ok=True)
                self._file = (self._folder.local / _new_name()).open("ab", buffering=0)
            self._file.write(line.encode())

    def send(self) -> None:
        """Make the lines so far outlive this host. Safe beside `add`."""
        with self._file_lock:
            file, self._file = self._file, None
        if file is not None:
            with file:  # A mounted bucket, as under gcsfuse, gets a file only when it is closed.
                os.fsync(file.fileno())
        if count := len(self._unsent):
            self._folder.write(_new_name(), "".join(self._unsent[:count]).encode())
            del self._unsent[:count]


def record_folder(folder: Folder) -> Folder:
    """The one that has the record: itself, or in a Trainer's `output_dir` one inside it."""
    return next((each for each in (folder, *inner_folders(folder)[::-1]) if each.names(RECORD)), folder)


def read_record(folder: Folder) -> Iterator[dict[str, Any]]:
    """In the order written. A step that ran again after a kill appears again."""
    for name in folder.names(RECORD):
        for line in folder.read(f"{RECORD}/{name}").splitlines() if name.endswith(".jsonl") else ():
            with suppress(ValueError, LookupError, TypeError):  # The line that a kill cut short.
                entry = json.loads(line)
                yield entry | {"loss": float(entry["loss"]), "grad_norm": float(entry["grad_norm"])}


def _new_name() -> str:
    return f"{RECORD}/{time.time_ns()}.jsonl"


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'"{value}"'
