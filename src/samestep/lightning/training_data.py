"""The training loaders. One batch of Lightning's loop is a whole step's micro-batches."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from samestep.frameworks.epochs import Epochs, Share
from samestep.lightning.library import reads, scripts_hooks
from samestep.lightning.stand_in import LoaderStandIn
from samestep.lightning.tallies import samples_in
from samestep.loading.batch import MicroBatch
from samestep.nested import children, is_container, map_leaves, tensors_in
from samestep.runtime.devices.checksum import version_of
from samestep.runtime.run import Context


class TrainingLoader(LoaderStandIn):
    """It yields this process's first micro-batch of each step."""

    def __init__(
        self, context: Context, trainer: Any, loader: Any, micro_batches: int, seed: int, number: int
    ) -> None:
        super().__init__(loader)
        self._trainer, self._micro_batches = trainer, micro_batches
        self.epochs = Epochs(context, self.source, micro_batches, seed, number)
        self._waiting: deque[Share] = deque()

    def __len__(self) -> int:
        return -(-self.source.count() // self._micro_batches)

    def for_the_loop(self) -> Iterator[Any]:
        self._waiting.clear()
        return self._batches()

    def take(self) -> Share | None:
        """The batch that Lightning now trains on. None if this loader has ended before the others."""
        if not self._waiting:
            return None
        self.epochs.use((share := self._waiting.popleft()).batch)
        return share

    def _batches(self) -> Iterator[Any]:
        trainer = self._trainer
        is_seen = is_watched(trainer) or any(scripts_hooks(trainer, "on_before_batch_transfer"))
        for batch in self.epochs.batches(trainer.current_epoch):
            self._waiting.append(share := self.epochs.share(batch))
            first = next(iter(share.parts.values()), None) or share.spare()
            data = () if first.data is None else first.data  # Lightning would pass over None.
            yield copy.deepcopy(data) if is_seen else data


class StepData:
    """What the training loaders give for one step.

    Attributes:
        share: Of the loader with the most micro-batches, which the Step gets.
    """

    def __init__(self, trainer: Any, device: Any) -> None:
        self._trainer, self._device, self._layout = trainer, device, trainer.train_dataloader
        self._shares = {id(loader): loader.take() for loader in loaders_of(trainer)}
        taken = [(loader, share) for loader in loaders_of(trainer) if (share := self._shares[id(loader)])]
        self._lead, self.share = max(taken, key=lambda each: each[1].count)
        self.share.batch.step = trainer.fit_loop.total_batch_idx + 1

    def samples(self, part: MicroBatch) -> int:
        """A stream's micro-batch is one item to the Loader."""
        return samples_in(part.data, None if self._lead.source.batch_sampler is None else part.count)

    def micro_batch(self, part: MicroBatch) -> Any:
        """As `training_step` gets it, through the module's hooks."""

        def own(loader: TrainingLoader) -> Any:
            share = self._shares[id(loader)]
            return part.data if loader is self._lead else share and share.data(part.number)

        data, module = map_leaves(self._layout, own, _is_loader), self._trainer.lightning_module
        data = module._on_before_batch_transfer(self._trainer.precision_plugin.convert_input(data))
        return module._apply_batch_transfer_handler(data, self._device)


def loaders_of(trainer: Any) -> list[TrainingLoader]:
    found: list[TrainingLoader] = []
    map_leaves(trainer.train_dataloader, found.append, _is_loader)
    return found


def is_watched(trainer: Any) -> bool:
    """Whether a hook looks at the training batch."""
    return reads(trainer, "on_train_batch_start", "batch") or reads(trainer, "on_train_batch_end", "batch")


def marks_of(data: Any) -> list[object]:
    """They differ once the batch has been edited."""
    if is_container(data) and next(tensors_in(data), None) is not None:
        return [mark for child in children(data) for mark in marks_of(child)]
    return [(id(data), version_of(data))] if isinstance(data, Tensor) else []


def _is_loader(leaf: Any) -> bool:
    return isinstance(leaf, TrainingLoader)
