"""`reduction="ddp"`: the real DistributedDataParallel. Its sum follows the process count, so bits do too."""

import logging
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samestep.loading.batch import MicroBatch
from samestep.nested import map_tensors
from samestep.observers import GradientListener
from samestep.runtime.comm.group import Group
from samestep.step.exchange.layout import as_real
from samestep.step.losses.loss import Term
from samestep.step.losses.result import Row
from samestep.step.optim.optimizers import Optimizers
from samestep.step.passes.passes import Passes
from samestep.step.pieces import Piece, sum_dtype
from samestep.step.reduce.accumulate import densify
from samestep.step.reduce.reduction import Reduction


class DdpReduction(Reduction):
    can_break_off = False

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        group: Group,
        device: torch.device,
        options: Mapping[str, Any],
    ) -> None:
        self._optimizers, self._group, self._device = optimizers, group, device
        self.channel = group
        self._gradients: dict[Piece, Tensor] = {}
        self._token_unit: float | None = None
        # A world of one has no process group, and nothing to reduce.
        self.model = DistributedDataParallel(model, **options) if dist.is_initialized() else model
        # Outlives the wrapper, which would free the group with the GIL held, and can deadlock in that.
        self._process_group = dist.group.WORLD
        if group.rank == 0:
            logging.getLogger("samestep").warning(
                'samestep: reduction="ddp" does not promise the same bits on another number of processes.'
            )

    def turns(self, call: str, passes: Passes, *, overlap: bool) -> Generator[MicroBatch, None, None]:
        self._call, self._passes = call, passes
        parts = passes.local_batch.parts
        turns = self._even_turns(call, parts)
        self.model.zero_grad()
        self._token_unit = None
        for turn, part in enumerate(turns):
            self._repeated = turn >= len(parts)
            holds_back = isinstance(self.model, DistributedDataParallel) and turn < len(turns) - 1
            with self.model.no_sync() if holds_back else nullcontext():  # type: ignore[operator]
                yield part

    def backward(self, loss: Term, listeners: Sequence[GradientListener]) -> None:
        value = loss.value.to(sum_dtype(loss.value.dtype))
        value.backward(torch.full_like(value, self._weight(loss)))

    def finish(self) -> tuple[Iterable[Row], list[float]]:
        passes = self._passes
        del self._passes  # It holds the batch.
        self._gradients = {}
        for piece in self._optimizers.pieces:
            if (whole := piece.parameter.grad) is not None:
                if whole.is_sparse:
                    whole = piece.parameter.grad = densify(whole)
                self._gradients[piece] = piece.of(whole).to(sum_dtype(whole.dtype))
        self.model.zero_grad()
        gradients = list(map(as_real, self._gradients.values()))
        rows, norms = passes.take_rows(torch._foreach_norm(gradients) if gradients else ())
        notes = self._group.gather(self._call, (rows[: len(passes.batch)], passes.note()))
        passes.learn([note[1] for note in notes])
        summed = {piece: norm * self._undo() for piece, norm in zip(self._gradients, norms, strict=True)}
        return (
            [row for note in notes for row in note[0]],
            [summed.get(piece, 0.0) for piece in self._optimizers.pieces],
        )

    def update(self, factor: float) -> None:
        gradients, self._gradients = self._gradients, {}
        if gradients:
            torch._foreach_mul_(list(gradients.values()), factor * self._undo())
        self._optimizers.step(gradients)

    def _weight(self, loss: Term) -> float:
        passes = self._passes
        if not loss.is_mean and self._token_unit is None:
            # An estimate of the global count, equal everywhere, keeps a total from overflowing fp16.
            largest = max(self._group.gather(self._call, float(loss.count)))
            self._token_unit = max(largest, 1.0) * passes.local_batch.micro_batches
        if self._repeated:
            return 0.0
        if self._token_unit is None:
            return float(passes.scale * loss.count / passes.batch.size)
        return passes.scale / self._token_unit

    def _undo(self) -> float:
        """From DDP's mean over processes back to the sum."""
        return self._group.size * (self._token_unit or 1.0)

    def _even_turns(self, call: str, parts: list[MicroBatch]) -> list[MicroBatch]:
        """Collectives in the model need as many passes on every process, so some repeat a micro-batch."""
        counts = self._group.gather(call, len(parts))
        spare = parts[:1]
        if min(counts) == 0 < max(counts):
            lender = counts.index(max(counts))
            lent = map_tensors(spare if self._group.rank == lender else [], lambda leaf: leaf.to("cpu"))
            borrowed = self._group.gather(call, lent)[lender]
            spare = spare or map_tensors(borrowed, lambda leaf: leaf.to(self._device))
        return parts + [replace(part) for part in spare] * (max(counts) - len(parts))
