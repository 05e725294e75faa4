"""`verify`'s observer: a hash of everything that goes into a step and comes out of it."""

import hashlib
import os
import signal
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.checkpoint import redirect
from samestep.checkpoint.store.folder import Folder
from samestep.checkpoint.store.options import Options
from samestep.diagnose.audit.observer import AuditObserver
from samestep.loading.batch import Batch, MicroBatch, local_batch_of
from samestep.nested import children, is_container
from samestep.step.digest import digest_tensors
from samestep.step.losses.loss import Term
from samestep.step.losses.result import StepResult
from samestep.step.step import Step, parts_of


class Tracer(AuditObserver):
    """Ends the script after `steps` steps, counted from `first`, or kills it after the step `kill_at`."""

    sees_gradients = True

    def __init__(
        self,
        trace: str,
        scratch: str,
        steps: int,
        every: int,
        first: int | None,
        kill_at: int | None,
        micro_batches: int | None,
        most_processes: int,
    ) -> None:
        """`micro_batches` is the first run's."""
        super().__init__(trace, scratch)
        redirect.micro_batches = lambda own: micro_batches or most_processes + -most_processes % own
        self._steps, self._every, self._first, self._kill_at = steps, every, first, kill_at
        self._calls: Counter[tuple[int, int]] = Counter()

    def adjust(self, options: Options) -> Options:
        # By order, since a script may name its folder after the time.
        folder = Folder(self._scratch / f"checkpoints-{len(self._checkpoints)}")
        return replace(options, folder=folder, every=self._every, minutes=None, keep=1, resume=True)

    def before_step(self, step: Step, batch: Batch) -> None:
        if self._first is None:
            self._first = batch.step
        if batch.step >= self._first + self._steps:
            self._settle(step)
            self.leave()
        if not self._calls:
            device = parts_of(step).context.device
            self.emit(
                "start",
                micro_batches=local_batch_of(batch).micro_batches,
                devices=None if device.type == "cpu" else torch.accelerator.device_count(),
                ddp=parts_of(step).ddp is not None,
                deterministic=parts_of(step).context.settings.deterministic,
                checkpoints=len(self._checkpoints),
                resumed=any(checkpoints.resumed_from for checkpoints in self._checkpoints),
            )
        self._before = _weights(step) | _settings(step)
        self._parts: dict[int, dict[str, Any]] = {
            part.number: {"samples": part.indices.tolist(), "data": _hash(part.data), "gradients": {}}
            for part in local_batch_of(batch).parts
        }

    def after_forward(self, part: MicroBatch, loss: Term) -> None:
        # In text, since NaN equals nothing. Under DDP, a process may repeat a neighbour's micro-batch.
        if part.number in self._parts:
            self._parts[part.number].setdefault("loss", f"{float(loss.value)!r} over {float(loss.count):g}")

    def on_gradient(self, part: MicroBatch, name: str, gradient: Tensor) -> None:
        self._parts[part.number]["gradients"][repr(name)] = _hash(gradient)

    def after_step(self, step: Step, batch: Batch, result: StepResult) -> None:
        self._calls[parts_of(step).number, batch.step] += 1
        self.emit(
            "step",
            key=[batch.step, parts_of(step).number, self._calls[parts_of(step).number, batch.step]],
            before=self._before,
            parts=self._parts,
            after=_weights(step),
        )
        if self._kill_at is not None and batch.step >= self._kill_at:
            self.emit("killed")
            self._settle(step)
            os.kill(os.getpid(), signal.SIGKILL)

    def _settle(self, step: Step) -> None:
        """Let saves finish, and every process write its trace, before any process ends."""
        for checkpoints in self._checkpoints:
            checkpoints.wait()
        parts_of(step).context.group.gather("verify")


def _weights(step: Step) -> dict[str, str]:
    """Non-persistent buffers are left out, since they may be caches."""
    saved = step.model.state_dict(keep_vars=True)
    tensors = chain(step.model.named_parameters(), step.model.named_buffers())
    return {repr(name): _hash(tensor) for name, tensor in tensors if name in saved}


def _settings(step: Step) -> dict[str, str]:
    groups = chain.from_iterable(parts_of(step).optimizers.settings())
    return {
        f"{name!r} of parameter group {number}": _hash(value)
        for number, group in enumerate(groups)
        for name, value in group.items()
    }


def _hash(value: object) -> str:
    return hashlib.sha256("\0".join(_leaves(value)).encode(errors="replace")).hexdigest()[:16]


def _leaves(value: Any) -> Iterator[str]:
    """Of an object that it does not know, only the type: its text may hold an address."""
    if isinstance(value, Tensor):
        yield digest_tensors(("", tensor) for tensor in (value.unbind() if value.is_nested else [value]))
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from (str(key), *_leaves(value[key]))
    elif is_container(value):
        for child in children(value):
            yield from _leaves(child)
    else:
        yield repr(value) if isinstance(value, Number | str | bytes | None) else type(value).__name__
