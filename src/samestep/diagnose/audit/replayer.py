"""`replay`'s observer: runs from a checkpoint to one step, against the record, and takes that step apart."""

import math
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from samestep.checkpoint import redirect
from samestep.checkpoint.save.step_record import read_record
from samestep.checkpoint.store.options import Options
from samestep.diagnose.audit.observer import AuditObserver
from samestep.loading.batch import Batch, MicroBatch, local_batch_of
from samestep.step.exchange.layout import as_real
from samestep.step.losses.loss import mean
from samestep.step.losses.result import StepResult, losses_of
from samestep.step.step import Step, parts_of


class Replayer(AuditObserver):
    def __init__(self, trace: str, scratch: str, target: int) -> None:
        super().__init__(trace, scratch)
        self._target = redirect.replayed = target
        self._names: dict[Step, str] = {}
        self._recorded: dict[tuple[int, str, int], dict[str, Any]] = {}

    def adjust(self, options: Options) -> Options:
        return replace(options, read_up_to=self._target)

    def before_step(self, step: Step, batch: Batch) -> None:
        if not self._names:
            self._begin(step, batch)
        if batch.step > self._target:
            self.leave()
        self.sees_gradients = batch.step == self._target
        self._scale = 1.0 if step.scaler is None else step.scaler.get_scale()
        self._norms: dict[int, dict[str, float]] = {}

    def on_gradient(self, part: MicroBatch, name: str, gradient: Tensor) -> None:
        wide = torch.float32 if gradient.is_mps else torch.float64
        norm = torch.linalg.vector_norm(as_real(gradient), dtype=wide).item()
        self._norms.setdefault(part.number, {})[name] = norm / self._scale

    def after_step(self, step: Step, batch: Batch, result: StepResult) -> None:
        if step not in self._names:
            return
        recorded = self._recorded.pop((batch.step, self._names[step], local_batch_of(batch).uses - 1), None)
        self.emit(
            "step",
            step=batch.step,
            by=self._names[step],
            loss=result.loss,
            grad_norm=result.grad_norm,
            fingerprint=result.fingerprint,
            reason=result.reason,
            recorded=recorded,
            parts=self._describe(step, batch, result) if batch.step == self._target else None,
        )
        # After the script's last step comes no other, but code that writes its results.
        if batch.step == self._target and not any(key[0] == batch.step for key in self._recorded):
            self.leave()

    def _begin(self, step: Step, batch: Batch) -> None:
        holders = [c for c in self._checkpoints if step in c.steps.values()]
        if not holders:
            self._refuse("The script takes a step that is in no Checkpoints, so it has no record to replay.")
        folder = holders[-1].options.folder
        self._names = {listed: name for name, listed in holders[-1].steps.items()}
        last = None
        for entry in read_record(folder):
            last = max(last or 0, entry["step"])
            if batch.step <= entry["step"] <= self._target:
                self._recorded[entry["step"], entry["by"], entry["use"]] = entry
        if last is None:
            self._refuse(f"{folder} has no step record. Give the script the arguments of the run to replay.")
        # The step that crashed has no line, and a URL lacks those since the last save.
        if self._target > last + 1 + (0 if folder.local else holders[-1].options.every or math.inf):
            self._refuse(
                f"The record in {folder} ends at step {last}, so the run never took step {self._target}."
            )
        self.emit("start", folder=str(folder), resumed_from=holders[-1].resumed_from)

    def _describe(self, step: Step, batch: Batch, result: StepResult) -> list[dict[str, object]]:
        """Each micro-batch's own mean loss, and the norm of that loss's gradient."""
        losses = losses_of(result)
        described: list[dict[str, object]] = []
        for part in local_batch_of(batch).parts:
            loss, norms = losses[part.number], self._norms.get(part.number, {})
            weight = loss.count / batch.size if loss.is_mean else loss.count
            # Of several that are not finite, the last is nearest to where backward met the fault.
            names = [name for name in reversed(parts_of(step).optimizers.names.values()) if name in norms]
            described.append(
                {
                    "number": part.number,
                    "samples": part.indices.tolist(),
                    "loss": mean([loss]),
                    "grad_norm": math.hypot(*norms.values()) / weight if norms and weight else None,
                    "largest": max(
                        names, key=lambda n: norms[n] if norms[n] < math.inf else math.inf, default=""
                    ),
                }
            )
        return described

    def _refuse(self, message: str) -> NoReturn:
        self.emit("refusal", message=message)
        self.leave()
