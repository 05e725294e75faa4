"""A prepared DataLoader: it yields this process's micro-batches, and opens a step around them."""

import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from types import FrameType
from typing import Any

import accelerate
import numpy as np
from accelerate.utils import send_to_device
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from samestep.accelerate.evaluation import rounds
from samestep.accelerate.layout import is_in_for, operator_after
from samestep.accelerate.loop import Loop
from samestep.accelerate.step import OpenStep
from samestep.frameworks.data import Source, as_it_is, evaluation_batches
from samestep.frameworks.epochs import Epochs, Share
from samestep.loading.batch import Batch, local_batch_of
from samestep.loading.resume.bytecode import is_readable
from samestep.loading.resume.frames import epoch_at
from samestep.order.plan import share
from samestep.runtime.objects.origin import users_frames
from samestep.runtime.rng.seeding import current_seed
from samestep.step.passes.buffers import Buffers

_NEVER_TRAINED = (
    "After load_state, the loop has passed over a whole epoch's batches without accelerator.backward. The "
    "loader already stands where the run was saved, and gave the same batch each time, as for a loop that "
    "skips with `continue`. Begin with the saved epoch, and evaluate under model.eval() or torch.no_grad()."
)
_OTHER_LENGTH = (
    "The script has asked for the length of this loader, which was taken for one to evaluate on, and now "
    "trains on it. Pass it to accelerator.prepare before the other loaders."
)


@dataclass
class _Use:
    """What a loader and its `skipping` views have seen of the script."""

    has_trained: bool = False
    has_evaluated: bool = False
    gave_rounds: bool = False
    # Its last evaluation's filler has left no trace.
    left_out: bool = False
    # Of its next evaluation, and the earliest of its next training loop.
    epoch: int = 0
    epoch_to_train: int = 0


class PreparedLoader(DataLoader[Any]):
    """It has the attributes of the DataLoader that it was made from."""

    def __init__(self, loop: Loop, loader: Any, number: int, *, moves: bool) -> None:
        self._loop, self._number, self._moves, self.base_dataloader = loop, number, moves, loader
        self._source, self._use, self._skips = Source.of(loader), _Use(), 0
        self.end_of_dataloader, self.remainder = False, 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base_dataloader":
            raise AttributeError(name)
        caller = sys._getframe(1).f_code
        if caller.co_filename == _SKIPPING.co_filename and caller.co_qualname.startswith(_SKIPPING.co_name):
            # It builds a new DataLoader from these attributes, which must lead back here.
            return getattr(DataLoader(_Through(self), batch_size=None, collate_fn=as_it_is), name)
        return getattr(self.base_dataloader, name)

    def __len__(self) -> int:
        use = self._use
        is_in_order = isinstance(getattr(self.base_dataloader, "sampler", None), SequentialSampler)
        if not use.has_trained and (use.has_evaluated or (self._number and is_in_order)):
            use.gave_rounds = True
            is_mean = use.left_out and operator_after(sys._getframe(1)) in ("/", "/=")
            return max(0, self._rounds() - self._skips - is_mean)
        if self._loop.has_begun and operator_after(sys._getframe(1)) in ("/", "/="):
            return max(1, self._turns_in_epoch())  # A sum over the loop's batches is being averaged.
        return max(0, self._training_length() - self._skips)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        frame = sys._getframe(1)
        if str(frame.f_globals.get("__name__")).startswith("torch.optim."):
            return self._whole()  # As `swa_utils.update_bn` needs them.
        return self._iterate(next(users_frames(frame), frame))

    @property
    def total_batch_size(self) -> int:
        return self._training_source().batch_size * self._loop.layout.ranks

    @property
    def total_dataset_length(self) -> int:
        return len(self._source.dataset)

    def set_epoch(self, epoch: int) -> None:
        """Training counts its epochs itself, and goes back to none."""
        self._use.epoch = self._use.epoch_to_train = epoch

    def skipping(self, batches: int) -> "PreparedLoader":
        view = object.__new__(PreparedLoader)
        vars(view).update(vars(self), _skips=batches)
        return view

    def __copy__(self, *_: object) -> "PreparedLoader":
        return self.skipping(self._skips)

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """It belongs to this process's loop, so what is pickled is the DataLoader."""
        return as_it_is, (self.base_dataloader,)

    def epochs(self) -> Epochs:
        """A joint call."""
        return self._loop.begin().epochs_of(self._number, self._training_source())

    def _iterate(self, frame: FrameType) -> Iterator[Any]:
        state = self._loop.accelerator.gradient_state
        trains = self._loop.would_train(is_first=not self._number or self._use.has_trained)
        self.end_of_dataloader = False
        state._add_dataloader(self)
        try:
            yield from self._train(frame) if trains else self._evaluate(frame)
        finally:
            if state.initialized:
                state._remove_dataloader(self)

    def _train(self, frame: FrameType) -> Iterator[Any]:
        loop, epochs = self._loop, self.epochs()
        epochs.enter(epoch_at(sys._getframe()) if is_readable() else None)
        if not self._seek(epochs):
            return
        batches, followed, shares = epochs.batches(self._use.epoch_to_train), None, list[Share]()
        while True:
            if (lead := loop.summing) is not None and lead.companions[0][0] is not epochs:
                followed, shares = lead, shares if lead is followed else []
                if (beside := self._accompany(lead, shares, epochs, batches)) is None:
                    return
                yield beside.data(lead.number)
                continue
            loop.before_batch()
            if (batch := next(batches, None)) is None:
                return
            yield from self._turns(loop.open_step(epochs, batch, frame), epochs)

    def _turns(self, step: OpenStep, epochs: Epochs) -> Iterator[Any]:
        loop, after = self._loop, local_batch_of(step.share.batch).after
        ends_epoch = after is not None and after.position.epoch != step.share.batch.epoch
        # A script that resumes by `continue` passes over batches that this loader has already left behind.
        repeats = self._most_repeats() if epochs.goes_on and epochs.steps_into_epoch else 0
        try:
            while not step.is_last and loop.step is step:
                data = step.take_turn()
                loop.accelerator.sync_gradients, self.end_of_dataloader = (
                    step.is_last,
                    step.is_last and ends_epoch,
                )
                yield data
                while repeats and not step.backwards and loop.step is step:
                    if not (repeats := repeats - 1):
                        raise RuntimeError(_NEVER_TRAINED)
                    yield data
                repeats = 0
                if loop.step is step:
                    loop.end_rounds()
                    step.end_turn()
        finally:
            if step.is_summed and not self._use.has_trained:
                self._note_training()
            if loop.step is step:
                loop.close_step()

    def _accompany(
        self, lead: OpenStep, shares: list[Share], epochs: Epochs, batches: Iterator[Batch]
    ) -> Share | None:
        """As the second loader of a `zip`: each turn gets the micro-batch of its own number."""
        if lead.backwards:
            lead.refuse_counting(
                "takes a batch from another loader in the middle of a step",
                "Take the batches of all loaders before the backward.",
            )
        draw, lead.draws[self._number] = lead.draws[self._number], lead.draws[self._number] + 1
        if draw == len(shares):
            if (batch := next(batches, None)) is None:
                return None
            shares.append(epochs.share(batch))
            lead.companions.append((epochs, batch))
            self._use.has_trained = True
        return shares[draw]

    def _seek(self, epochs: Epochs) -> bool:
        """For `skip_first_batches`. Returns whether anything of the epoch is left."""
        if not self._skips:
            return True
        if self._skips >= self._most_repeats():
            return False
        if not epochs.goes_on:
            epochs.skip(self._skips // self._loop.layout.accumulation)
        return True

    def _evaluate(self, frame: FrameType) -> Iterator[Any]:
        loop, use, models = self._loop, self._use, self._loop.accelerator._models
        seed = current_seed(loop.context.settings.seed)
        data_seed = loop.accelerator.dataloader_config.data_seed
        buffers = Buffers(nn.ModuleList(models)) if any(model.training for model in models) else None
        use.has_evaluated, epoch, use.epoch = True, use.epoch, use.epoch + 1
        use.left_out, sizes = False, []
        order = seed if data_seed is None else data_seed
        with closing(rounds(loop.context, self._source, order, epoch, moves=self._moves)) as taken:
            for each in islice(taken, self._skips, None):
                self.end_of_dataloader = each.is_last
                with each.undo:
                    loop.rounds.append(each)
                    each.undo.callback(loop.rounds.remove, each)
                    # After a `next()` in a pass, the script goes on with that pass.
                    if loop.summing is None or is_in_for(frame):
                        each.isolate(seed, buffers)
                    take_back = each.sums_of(frame)
                    yield each.batch.data
                    use.left_out = each in loop.rounds and take_back()  # Unless it has trained meanwhile.
                sizes.append(each.batch.samples * (-1 if each.is_filler else 1))
        loop.evaluated = sizes

    def _whole(self) -> Iterator[Any]:
        context = self._loop.context
        for batch in evaluation_batches(self._source, context.settings.seed, slice(None)):
            yield send_to_device(batch.data, context.device)

    def _note_training(self) -> None:
        self._use.has_trained = True
        if self._use.gave_rounds and self._training_length() != self._rounds():
            self._loop.context.promise.note("own-count", _OTHER_LENGTH)

    def _turns_in_epoch(self) -> int:
        layout, group = self._loop.layout, self._loop.context.group
        own = share(group.position, group.size, layout.micro_batches)
        steps, rest = divmod(self._training_source().count(), layout.micro_batches)
        steps -= self._skips // layout.accumulation
        return steps * len(own) + (max(1, len(range(own.start, min(own.stop, rest)))) if rest else 0)

    def _rounds(self) -> int:
        return -(-self._source.count() // self._loop.context.group.size)

    def _training_length(self) -> int:
        return self._loop.layout.length(self._training_source().count())

    def _most_repeats(self) -> int:
        try:
            return self._training_length()
        except TypeError:
            return sys.maxsize

    def _training_source(self) -> Source:
        """With `split_batches`, the layout's processes share each of the DataLoader's batches."""
        source, ranks = self._source, self._loop.layout.ranks
        if not self._loop.accelerator.split_batches or ranks == 1:
            return source
        if not source.has_samples or source.batch_size % ranks:
            raise ValueError(
                f"split_batches=True cuts each batch into {ranks} micro-batches, so the DataLoader needs a "
                f"batch_size that is a multiple of {ranks}."
            )
        batches = source.batch_sampler and _Cut(source.batch_sampler, ranks)
        return replace(source, batch_sampler=batches, batch_size=source.batch_size // ranks)


_SKIPPING = accelerate.skip_first_batches.__code__


class _Through(IterableDataset[Any]):
    def __init__(self, loader: PreparedLoader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)


class _Cut:
    def __init__(self, batch_sampler: Any, parts: int) -> None:
        self.batch_sampler, self._parts = batch_sampler, parts

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self.batch_sampler:
            yield from (part.tolist() for part in np.array_split(list(batch), self._parts))

    def __len__(self) -> int:
        return len(self.batch_sampler) * self._parts
