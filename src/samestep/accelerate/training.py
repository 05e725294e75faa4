"""What an Accelerator has from its first training batch on."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn, optim

from samestep.accelerate.layout import Layout
from samestep.frameworks.audits import Recorder
from samestep.frameworks.data import Source
from samestep.frameworks.epochs import Epochs
from samestep.frameworks.held import Held, HeldSums
from samestep.frameworks.sums import Sums, holding_all, take_gradients
from samestep.runtime.rng.seeding import choose_seed
from samestep.runtime.run import Context
from samestep.step.step import parts_of


class Training:
    """Building it is a joint call.

    Attributes:
        steps: Those taken so far, over all loaders.
        dry_steps: Up to this many only go through the script's motions, for `verify`'s resumed run.
        epochs: By the number of the prepared loader.
        awaits_update: No optimizer has stepped since the last sum.
    """

    def __init__(
        self, accelerator: Any, context: Context, layout: Layout, seed: int, recorder: Recorder
    ) -> None:
        self.context, self.layout, self.seed = context, layout, seed
        self._accelerator, self._recorder = accelerator, recorder
        self.micro_batches = layout.micro_batches
        self.steps = self.dry_steps = 0
        self.epochs: dict[int, Epochs] = {}
        self.was_skipped = self.awaits_update = False
        self._trained: dict[Tensor, None] = {}
        self._members: list[object] = []
        self._held_sums: HeldSums | None = None
        context.group.shares.keep_even()  # The script's own loop runs once for each, and may count on that.
        choose_seed(seed)
        self._build(self._accelerator._models)

    @property
    def optimizers(self) -> list[optim.Optimizer]:
        return [prepared.optimizer for prepared in self._accelerator._optimizers]

    def follow(self) -> None:
        """Between steps. The script may have prepared more. A joint call."""
        if self._members != [*self._accelerator._models, *self.optimizers]:
            self._build(self._accelerator._models)

    def epochs_of(self, number: int, source: Source) -> Epochs:
        if number not in self.epochs:
            self.layout.check_batch_size(source.batch_size)
            data_seed = self._accelerator.dataloader_config.data_seed
            seed = self.seed if data_seed is None else data_seed
            self.epochs[number] = Epochs(self.context, source, self.micro_batches, seed, number)
        return self.epochs[number]

    def ever_trained(self) -> Sequence[Tensor]:
        self._trained.update((p, None) for p in self.sums.parameters if p.requires_grad)
        return list(self._trained)

    def weight(self, micro_batches: int) -> float:
        """Of the mean over so many. The stock processes divide by the accumulation in a short step too."""
        ranks = self.layout.ranks
        return micro_batches * ranks / (self.micro_batches * min(ranks, micro_batches))

    def hold(self, loss: Tensor, options: dict[str, Any]) -> Held:
        scale = self.sums.scale
        with self.sums.hiding_gradients():
            (loss if scale == 1 else loss * scale).backward(**options)
            return Held(loss.detach(), take_gradients(self.sums.parameters), scale)

    def held_sums(self) -> HeldSums:
        """A joint call."""
        if self._held_sums is None:
            model, scaler = self.sums.step.model, self._accelerator.scaler
            self._held_sums = HeldSums(self.context, model, self.optimizers, scaler)
        self._held_sums.follow()
        return self._held_sums

    def _build(self, models: Sequence[nn.Module]) -> None:
        self._members = [*models, *self.optimizers]
        self.sums = Sums(self.context, holding_all(models, self.optimizers), self._accelerator.scaler)
        self._held_sums = None
        if self.context.run.is_main:
            parts_of(self.sums.step).observers.append(self._recorder)
