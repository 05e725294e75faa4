"""What the observers of `verify` and `replay` share."""

import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NoReturn

from samestep import observers
from samestep.checkpoint import redirect
from samestep.checkpoint.store.options import Options


class AuditObserver(observers.Observer, ABC):
    def __init__(self, trace: str, scratch: str) -> None:
        self._trace, self._scratch = Path(trace), Path(scratch)
        self._checkpoints: list[redirect.Opened] = []

    def install(self) -> None:
        observers.for_every_step.append(self)
        redirect.scratch, redirect.adjust, redirect.on_open = (
            self._scratch,
            self.adjust,
            self._checkpoints.append,
        )

    @abstractmethod
    def adjust(self, options: Options) -> Options:
        """The options that one of the script's `Checkpoints` gets instead of its own."""

    def emit(self, kind: str, **facts: object) -> None:
        with self._trace.open("a") as file:
            file.write(json.dumps({"kind": kind, **facts}) + "\n")

    def leave(self) -> NoReturn:
        """Without unwinding, or a `finally` in the script could overwrite a real model with this one."""
        os._exit(0)
