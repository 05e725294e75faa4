"""`Loader`: this process's micro-batches, step by step.

`Loader._next_batch` shows the order of things. Below it, a `Feed` chooses a step's samples and has them
fetched, and the `BatchReader` makes a `Batch` of them.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samestep.arguments import flag, one_of, whole_number
from samestep.loading.agreement import Agreement
from samestep.loading.batch import Batch, local_batch_of
from samestep.loading.feeds import Feeds
from samestep.loading.fetch.fetch import Recipe
from samestep.loading.indexed.orders import OrderSpec, indexed_by_order
from samestep.loading.indexed.sampling import Sampling
from samestep.loading.isolation import CPU
from samestep.loading.job import current_job
from samestep.loading.position import Bookmark, LoaderHistory
from samestep.loading.reader import BatchReader
from samestep.loading.resume.data_check import DataCheck
from samestep.loading.resume.epoch_loop import EpochLoop
from samestep.loading.seeds import LoaderSeed
from samestep.loading.sources import refusals
from samestep.loading.state.changes import ScriptChanges
from samestep.loading.throughput import Meter, Throughput
from samestep.loading.use import UseChecks
from samestep.loading.workers.pool import worker_options
from samestep.order.curriculum import Curriculum, filters_of
from samestep.order.grouping import checked_lengths
from samestep.order.order import Position
from samestep.runtime.log import RankLog


class Loader:
    """Feeds each step the same micro-batches, whatever the number of processes or workers.

    `for batch in loader` runs from the current position to the epoch's end; `repeat` runs across epochs.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, a `SplitStream`, or an iterable that every
            process reads whole.
        batch_size: Samples in a step, over all processes. Left out with `batch_sampler`.
        micro_batches: The parts that a batch is cut into, and so the most processes that can run it.
        shuffle: False keeps the dataset's order. A stream or a sampler always keeps its own.
        drop_last: Leave out an epoch's last batch if it is short.
        sampler: Yields indices into the whole dataset, anew in each epoch, as DataLoader's does.
        batch_sampler: Yields each step's indices, for all processes together. Batches may differ in size.
        lengths: One number for each sample. Each batch then holds samples of like length.
        num_workers: Worker processes for each training process. They live across epochs.
        collate_fn: Builds a micro-batch from a list of samples.
        post_process: `post_process(micro_batch, state)` returns the micro-batch to use. `state` has `step`
            and `epoch`, and with a curriculum `current_difficulties`, `curriculum_step` and
            `consumed_samples`.
        curriculum: Limits the samples that each step draws, or truncates them.
        on_error: "skip" leaves out a sample that fails to decode, and counts it in `skipped`.
        seed: Decides the order and the augmentation. The default is the run's, or that of `seed_everything`,
            made another for each further dataset.
        prefetch_factor: Micro-batches that each worker keeps ready. The default covers two steps.
        pin_memory: Copy to the device from pinned memory. The default is to, on CUDA and XPU.
        multiprocessing_context: How workers start, as in DataLoader.

    Attributes:
        skipped: The samples that training has skipped so far, over all processes.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int | None = None,
        micro_batches: int,
        shuffle: bool = True,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        lengths: ArrayLike | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        post_process: Callable[[Any, dict[str, Any]], Any] | None = None,
        curriculum: Curriculum | None = None,
        on_error: str = "raise",
        seed: int | None = None,
        prefetch_factor: int | None = None,
        pin_memory: bool | None = None,
        multiprocessing_context: Any = None,
    ) -> None:
        self._job = job = current_job()
        if isinstance(dataset, Loader):
            raise TypeError("Loader's dataset is a Loader. Use that one, or give this one its .dataset.")
        refusals.check_dataset(dataset, "Loader")
        self.dataset, self.skipped, is_stream = dataset, 0, refusals.is_stream(dataset)
        has_seed, seed = seed is not None, job.seed if seed is None else whole_number("seed", seed)
        shuffle, drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        skips = one_of("on_error", on_error, ("raise", "skip")) == "skip"
        pins = job.device.type in ("cuda", "xpu") if pin_memory is None else flag("pin_memory", pin_memory)
        choosers = {"sampler": sampler, "batch_sampler": batch_sampler, "lengths": lengths}
        given = [name for name, value in choosers.items() if value is not None]
        sizes = refusals.checked_sizes(batch_size, micro_batches, drop_last, given)
        self.batch_size, self.micro_batches = sizes
        refusals.check_processes(job.processes, self.micro_batches)
        refusals.check_types(curriculum, collate_fn=collate_fn, post_process=post_process)
        filters = filters_of(curriculum)
        if is_stream:
            refusals.check_stream(given, filters=bool(filters), skips=skips)

        # How samples become micro-batches.
        own = len(job.share_of(self.micro_batches))
        workers = worker_options(
            num_workers,
            prefetch_factor,
            own,
            pin_memory=pins,
            multiprocessing_context=multiprocessing_context,
        )
        recipe = Recipe(seed, collate_fn, post_process, skips, CPU if workers else job.device)
        self._borrows_generators = not workers and recipe.runs_code(dataset)

        # Which samples each step takes.
        drawer = sampler if batch_sampler is None else batch_sampler
        sampling = None if drawer is None else Sampling(drawer, dataset, seed, batched=sampler is None)
        measured = None
        if lengths is not None:
            measured = checked_lengths(lengths, len(indexed_by_order(dataset))).astype(np.float64)
        spec = OrderSpec(dataset, job, *sizes, seed, shuffle, drop_last, filters, sampling, measured)

        self._feeds = Feeds(spec, drawer, curriculum, recipe, workers)
        self._reader = BatchReader(self._feeds, pins=pins, skips=skips)
        self._history, self._meter, self._data_check = LoaderHistory(), Meter(), DataCheck(self._feeds)
        self._loop = EpochLoop(sys._getframe(1), RankLog(job.position).info)
        self._loop_fault: str | None = None
        self._agreement: Agreement | None = None
        # Last, so that a loader that is refused holds no number.
        self._seed = None if has_seed else LoaderSeed(dataset, job.seed)

    @property
    def step(self) -> int:
        """The step of the next batch, which is the number delivered so far."""
        return self._history.latest.position.step

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. After a resume, the one before if the script has yet to end it."""
        unfinished = self._loop.unfinished
        return self._history.latest.position.epoch if unfinished is None else unfinished

    @property
    def throughput(self) -> Throughput:
        """Samples a second and the share of time spent waiting for data, since the loader was built."""
        return self._meter.read()

    def __len__(self) -> int:
        """Steps in an epoch. If a sampler's epochs differ, in the latest one begun."""
        with self._feeds.changes:
            steps = self._feeds.training.steps_per_epoch()
        if steps is None:
            raise TypeError("This loader has no length, since its dataset is a stream without __len__.")
        return steps

    def __bool__(self) -> bool:
        return True  # Or `if loader` would ask a stream for its length.

    def __iter__(self) -> Iterator[Batch]:
        caller, position = sys._getframe(1), self._history.latest.position
        if str(caller.f_globals.get("__name__")).startswith("torch.optim."):
            return self._reader.whole_batches()  # As `swa_utils.update_bn` takes them from a DataLoader.
        return self._epoch_batches(position.epoch, is_behind=self._loop.enter(caller, position))

    def repeat(self, *, steps: int | None = None, epochs: int | None = None) -> Iterator[Batch]:
        """Batches until the run has had `steps` steps or `epochs` epochs in all, or without end."""
        last_step = math.inf if steps is None else whole_number("steps", steps, 0)
        last_epoch = math.inf if epochs is None else whole_number("epochs", epochs, 0)
        return self._repeated(last_step, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position delivered so far. Prefetch never shows in it. With a `SplitStream`, a joint call."""
        return state_at(self, self._history.latest._replace(skipped=self.skipped))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Seek to a saved position, on any number of processes."""
        whole_number("step", state["step"], 0)
        if self._seed is not None and (seed := self._seed.restore(state)) is not None:
            self._feeds.reseed(seed)
        self._feeds.changes.restore(state)
        with self._feeds.changes:
            position = self._feeds.training.restore(state)
        self.skipped = whole_number("skipped", state.get("skipped", 0), 0)
        self._history.seek(position, self.skipped)
        self._loop.restore(state.get("loop"), position)

    def _epoch_batches(self, epoch: int, *, is_behind: bool) -> Iterator[Batch]:
        self._loop_fault = self._loop.on_next(is_behind=is_behind)
        if not is_behind:
            yield from self._batches_until(math.inf, epoch + 1)
            self._loop.is_open = False

    def _repeated(self, last_step: float, last_epoch: float) -> Iterator[Batch]:
        if (position := self._history.latest.position).step < last_step and position.epoch < last_epoch:
            self._loop.on_repeat()
            self._loop_fault = None
        yield from self._batches_until(last_step, last_epoch)

    def _batches_until(self, last_step: float, last_epoch: float) -> Iterator[Batch]:
        with self._meter:
            while (at := self._history.latest.position).step < last_step and at.epoch < last_epoch:
                # In no variable, since `LoaderHistory` must see when the loop lets go of a batch.
                yield self._next_batch(at, last_step, last_epoch)
        self._reader.flush_notes()

    def _next_batch(self, position: Position, last_step: float, last_epoch: float) -> Batch:
        self._job.activity.step = step = position.step
        started, feeds = time.perf_counter(), self._feeds
        if self._agreement is None:
            self._agreement = self._begin(position)
        feeds.changes.verify(feeds.training)
        batch, after = self._reader.read(feeds.training, position, last_step, last_epoch)
        self._data_check.after_batch()

        local_batch, thread = (
            local_batch_of(batch),
            threading.get_ident() if self._borrows_generators else None,
        )
        checks = UseChecks(
            self._job.promise,
            self._history,
            step,
            thread,
            self._agreement,
            self._loop_fault,
            self._job.shares,
            local_batch.bounds,
            self.micro_batches,
            id(local_batch.identity),
            self._job.shares.steps,
        )
        local_batch.agree, local_batch.on_open = checks.before_step, checks.on_open
        self.skipped += local_batch.skipped
        local_batch.after = self._history.advance(local_batch, after, self.skipped)
        self._meter.samples += batch.size
        self._meter.waiting += time.perf_counter() - started
        return batch

    def _begin(self, position: Position) -> Agreement:
        """Before this process's first training batch."""
        if self._seed is not None and (seed := self._seed.begin()) is not None:
            self._feeds.reseed(seed)
        if not position.step:
            self._data_check.before_step_0()
        return Agreement(self._feeds, position, self._data_check.fingerprints)


# What checkpoints, steps and trainers ask of a loader. They are functions, to stay out of its public methods.


def identity_of(loader: Loader) -> Mapping[str, object]:
    """What decides the loader's order. Its batches carry this very object."""
    return loader._reader.identity


def fingerprints_of(loader: Loader) -> dict[str, str]:
    """Of what the dataset held when this was first called. They stay as they are when the data moves."""
    return loader._data_check.take_fingerprints(has_begun=bool(loader.step))


def probes_of(loader: Loader) -> Mapping[str, Any]:
    return loader._data_check.probes


def changed_data(loader: Loader, fingerprints: Mapping[str, str], probes: Mapping[str, Any]) -> list[str]:
    """Which of a checkpoint's fingerprints show other data. Call it once the loader's state is loaded."""
    fingerprints_of(loader)
    return loader._data_check.changed(fingerprints, probes)


def history_of(loader: Loader) -> LoaderHistory:
    return loader._history


def changes_of(loader: Loader) -> ScriptChanges:
    return loader._feeds.changes


def epoch_loop_of(loader: Loader) -> EpochLoop:
    return loader._loop


def state_at(loader: Loader, bookmark: Bookmark) -> dict[str, Any]:
    """What `state_dict` returned at this bookmark."""
    feed = loader._feeds.training
    state = feed.save(bookmark.position) | loader._feeds.changes.save(feed)
    if bookmark.skipped:
        state["skipped"] = bookmark.skipped
    return state if loader._seed is None else state | loader._seed.save()


def evaluation_batches(loader: Loader) -> Iterator[Batch]:
    return loader._reader.evaluation_batches()


def evaluation_steps(loader: Loader) -> int | None:
    """How many batches `evaluation_batches` gives, if that is known beforehand."""
    feed = loader._feeds.evaluation()
    with loader._feeds.changes:
        return feed.steps_per_epoch()


def steps_into_epoch(loader: Loader) -> int:
    return loader.step - loader._history.latest.position.epoch_step


def skips_samples(loader: Loader) -> bool:
    """Whether evaluation may give fewer samples than the dataset's length."""
    return not refusals.is_stream(loader.dataset)
