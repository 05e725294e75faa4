"""`num_items_in_batch`, in the form that makes every kind of loss come out as the batch's.

A step takes the mean of its passes' losses, as DDP does, and tells each the mean count of a micro-batch. So a
sum over that count, a plain mean, and the two added up, as with an auxiliary loss, are all right.
"""

import copy
import math
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from samestep.diagnose.checks.undo import snapshot_of
from samestep.hf.counts import Counts
from samestep.hf.forward import Forwards
from samestep.hf.trl_metrics import TrlMetrics
from samestep.hf.world import as_ranks
from samestep.loading.batch import Batch, MicroBatch, local_batch_of
from samestep.nested import map_tensors
from samestep.overrides import overriding
from samestep.runtime.objects.walk import reachable
from samestep.runtime.run import Context

_CALL = "trying the loss"
_TRUNCATES = (
    "The loss divides one term by int(num_items_in_batch) and adds another that it does not divide, so no "
    "count weighs both rightly. Use num_items_in_batch as it is."
)


class Convention(NamedTuple):
    """How a loss treats the count."""

    # It multiplies the term that it divides by the count by this power of the number of processes.
    power: int = 0
    # It gets the batch's own count, and the losses add up. Only for one that has no other term.
    is_whole: bool = False

    def items(self, total: float, ranks: int, device: torch.device) -> Tensor:
        """In a type in which dividing by it and by the ranks rounds as dividing by the total does."""
        value = total * ranks**self.power / self.divisor(ranks)
        is_exact = value == total or ranks.bit_count() == 1 or device.type == "mps"
        return torch.full((), value, dtype=torch.float32 if is_exact else torch.float64, device=device)

    def divisor(self, ranks: int) -> int:
        """Of each pass's loss."""
        return 1 if self.is_whole else ranks


class Conventions:
    """Finds that of a script's own loss by trying it, in the first step that can show it."""

    def __init__(self, trainer: Any, model: Any, context: Context, trl_metrics: TrlMetrics) -> None:
        self._trainer, self._model, self._context, self._trl_metrics = trainer, model, context, trl_metrics
        self._found: Convention | None = None
        if not _has_own_loss(trainer):  # These scale by the processes only under a switch, which is off.
            is_stock = type(trainer).compute_loss is transformers.Trainer.compute_loss
            self._found = Convention(is_whole=is_stock and trainer.label_smoother is not None)

    def of(self, batch: Batch, counts: Counts) -> Convention:
        """A joint call."""
        local_batch = local_batch_of(batch)
        if not counts.items or local_batch.micro_batches == 1:
            return Convention()
        if self._found is None:
            found = self._try(
                [part for part in local_batch.parts if part.number == counts.counted],
                local_batch.micro_batches,
            )
            if isinstance(found, str):
                self._context.promise.refuse("mixed-means", found)
            self._found = Convention() if isinstance(found, str) else found
        return self._found or Convention()

    def _try(self, own: list[MicroBatch], ranks: int) -> Convention | str | None:
        forwards, gather = Forwards(self._trainer, self._context), partial(self._context.group.gather, _CALL)
        losses: dict[tuple[int, float], float] = {}
        for trial in (ranks, 1), (ranks, 2), (ranks, 1.5), (1, 1), (1, 2):
            # Code that takes no such count or ranks shows nothing. Any other fault comes again in its pass.
            with suppress(Exception), forwards.in_turns(_CALL, own) as parts:
                for part in parts:
                    losses[trial] = self._loss(forwards, part, *trial)
            ignores_count = trial == (ranks, 2) and losses.get(trial) == losses.get((ranks, 1))
            if any(gather(bool(own) and trial not in losses)) or all(gather(ignores_count)):
                return Convention()
        return next(
            (each for each in gather(_convention(losses, ranks) if own else None) if each is not None), None
        )

    def _loss(self, forwards: Forwards, part: MicroBatch, ranks: int, count: float) -> float:
        """As the first of so many ranks, which all have this micro-batch. It leaves no trace."""
        trainer, device, losses = self._trainer, self._context.device, []
        with ExitStack() as undo:
            undo.enter_context(
                snapshot_of(reachable({"trainer": trainer, "loss": trainer.compute_loss_func}))
            )
            undo.enter_context(as_ranks(trainer.args, ranks))
            undo.enter_context(overriding(trainer.args, average_tokens_across_devices=False))
            undo.enter_context(overriding(trainer, log=lambda *_, **__: None))
            undo.enter_context(
                overriding(trainer.accelerator, backward=lambda loss, **_: losses.append(loss.item()))
            )
            undo.enter_context(self._trl_metrics.collecting())
            undo.enter_context(forwards.keyed("trying the loss", ranks=ranks))
            data = map_tensors(part.data, lambda leaf: copy.deepcopy(leaf).to(device))
            trainer.training_step(
                self._model, data, torch.full((), count, dtype=torch.float32, device=device)
            )
        return math.fsum(losses)


def _convention(losses: dict[tuple[int, float], float], ranks: int) -> Convention | str | None:
    """From the losses by ranks and count. None if they do not show it, and a message if none fits."""
    alone, among_all = (2 * (losses[size, 1] - losses[size, 2]) for size in (1, ranks))
    if not alone or not math.isfinite(alone + among_all):
        return None
    power = next(
        (power for power in (1, -1) if math.isclose(among_all / alone, ranks**power, rel_tol=0.02)), 0
    )
    if power == 1 or losses[ranks, 1.5] not in (losses[ranks, 1], losses[ranks, 2]):
        return Convention(power)
    has_one_term = math.isclose(alone, losses[1, 1], rel_tol=1e-4)
    return Convention(is_whole=True) if has_one_term and not power else _TRUNCATES


def _has_own_loss(trainer: Any) -> bool:
    methods = (getattr(trainer, name) for name in ("training_step", "compute_loss"))
    homes = {getattr(method, "__module__", "").partition(".")[0] for method in methods}
    return callable(trainer.compute_loss_func) or not homes <= {transformers.__name__, "trl"}
