"""`Loader`: the plan's micro-batches for this process, step by step."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samestep.arguments import flag, one_of, whole_number
from samestep.loading.batch import Batch, MicroBatch, Portion, portion_of
from samestep.loading.course import Course, Courses
from samestep.loading.fetch import Recipe
from samestep.loading.isolation import CPU
from samestep.loading.marks import marks_in
from samestep.loading.orders import Request, indexed_by_order, sources_in
from samestep.loading.refusals import check_dataset, check_stream, checked_sizes, is_stream
from samestep.loading.sampling import Sampling
from samestep.loading.surroundings import current_surroundings
from samestep.loading.throughput import Meter, Throughput
from samestep.loading.trail import Bookmark, Trail
from samestep.loading.transfer import Transfer
from samestep.order.curriculum import Curriculum, filters_of
from samestep.order.grouping import checked_lengths
from samestep.order.order import Position
from samestep.order.plan import share
from samestep.shards.dataset import recount_note

# Steps that lose every sample point to a fault in the code, not in the data.
_MOST_LOST_IN_A_ROW = 1000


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
        seed: Replaces the run's seed for this loader's order and augmentation.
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
        self._around = around = current_surroundings()
        if isinstance(dataset, Loader):
            raise TypeError("Loader's dataset is a Loader. Use that one, or give this one its .dataset.")
        check_dataset(dataset, "Loader", speaks=around.position == 0)
        self.dataset, self.skipped, self._is_stream = dataset, 0, is_stream(dataset)
        seed = around.seed if seed is None else whole_number("seed", seed)
        shuffle, drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        self._skips = one_of("on_error", on_error, ("raise", "skip")) == "skip"
        choosers = {"sampler": sampler, "batch_sampler": batch_sampler, "lengths": lengths}
        given = [name for name, value in choosers.items() if value is not None]
        self.batch_size, self.micro_batches = checked_sizes(batch_size, micro_batches, drop_last, given)
        self._check(curriculum, collate_fn=collate_fn, post_process=post_process)
        if self._is_stream:
            check_stream(given, filters=bool(filters_of(curriculum)), skips=self._skips)

        pins = around.device.type in ("cuda", "xpu") if pin_memory is None else flag("pin_memory", pin_memory)
        recipe = Recipe(
            seed, collate_fn, post_process, self._skips, around.device, False, threading.get_ident()
        )
        worker_options: dict[str, Any] = {}
        if whole_number("num_workers", num_workers, 0):
            if prefetch_factor is None:
                own = share(around.position, around.processes, self.micro_batches)
                prefetch_factor = max(2, -(-2 * len(own) // num_workers))
            worker_options = {
                "num_workers": num_workers,
                "prefetch_factor": whole_number("prefetch_factor", prefetch_factor, 1),
                "pin_memory": pins,
                "multiprocessing_context": multiprocessing_context,
            }
            recipe = recipe._replace(device=CPU, pinned=pins, thread=None)
        drawer = sampler if batch_sampler is None else batch_sampler
        sampling = None if drawer is None else Sampling(drawer, dataset, seed, batched=sampler is None)
        measured = None
        if lengths is not None:
            measured = checked_lengths(lengths, len(indexed_by_order(dataset))).astype(np.float64)
        sizes = self.batch_size, self.micro_batches
        request = Request(
            dataset, around, *sizes, seed, shuffle, drop_last, filters_of(curriculum), sampling, measured
        )
        self._courses = Courses(request, curriculum, recipe, worker_options)
        self._training, self._identity = self._courses.training, self._courses.identity()
        self._transfer = Transfer(around.device, pin=pins)
        self._meter = Meter()
        self._trail = Trail()
        self._marks: dict[str, str] | None = None
        # The batch whose notes no Step may have told yet.
        self._noted: weakref.ref[Portion] | None = None
        self._lost_in_a_row = 0

    @property
    def step(self) -> int:
        """The step of the next batch, which is the number delivered so far."""
        return self._trail.latest.position.step

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._trail.latest.position.epoch

    @property
    def throughput(self) -> Throughput:
        """Samples a second and the share of time spent waiting for data, since the loader was built."""
        return self._meter.read()

    def __len__(self) -> int:
        """Steps in an epoch. If a sampler's epochs differ, in the latest one begun."""
        if (steps := self._training.feed.steps_per_epoch()) is None:
            raise TypeError("This loader has no length, since its dataset is a stream without __len__.")
        return steps

    def __bool__(self) -> bool:
        return True  # Or `if loader` would ask a stream for its length.

    def __iter__(self) -> Iterator[Batch]:
        return self.repeat(epochs=self.epoch + 1)

    def repeat(self, *, steps: int | None = None, epochs: int | None = None) -> Iterator[Batch]:
        """Batches until the run has had `steps` steps or `epochs` epochs in all, or without end."""
        last_step = math.inf if steps is None else whole_number("steps", steps, 0)
        last_epoch = math.inf if epochs is None else whole_number("epochs", epochs, 0)
        return self._batches_until(last_step, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position delivered so far. Prefetch never shows in it. With a `SplitStream`, a joint call."""
        return state_at(self, self._trail.latest._replace(skipped=self.skipped))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Seek to a saved position, on any number of processes."""
        whole_number("step", state["step"], 0)
        position = self._training.feed.restore(state)
        self.skipped = whole_number("skipped", state.get("skipped", 0), 0)
        self._trail.seek(position, self.skipped)

    def _batches_until(self, last_step: float, last_epoch: float) -> Iterator[Batch]:
        meter, trail = self._meter, self._trail
        with meter:
            while (position := trail.latest.position).step < last_step and position.epoch < last_epoch:
                self._around.activity.step = position.step
                started = time.perf_counter()
                batch, after, skipped = self._load(self._training, position, last_step, last_epoch)
                self.skipped += skipped
                portion_of(batch).after = trail.advance(portion_of(batch), after, self.skipped)
                meter.samples += batch.size
                meter.waiting += time.perf_counter() - started
                yield batch
        self._flush_notes()

    def _evaluation_batches(self) -> Iterator[Batch]:
        """Every sample once, in the same way each time, leaving the position alone."""
        course, position = self._courses.evaluation, Position()
        while position.epoch == 0:
            batch, position, _ = self._load(course, position, math.inf, 1)
            yield batch
        self._flush_notes()

    def _load(
        self, course: Course, position: Position, last_step: float, last_epoch: float
    ) -> tuple[Batch, Position, int]:
        """The batch, the position after it, and the samples that it skipped."""
        if self._noted is not None and self._noted() is None:
            self._flush_notes()
        activity = self._around.activity
        started = time.perf_counter() - activity.seconds_waiting
        activity.phase = "loading"
        fetched, planned, epoch, after = course.feed.load(position, last_step, last_epoch)
        parts = [part._replace(data=self._transfer(part.data)) for part in fetched if part.count]
        size = self._count_kept(fetched, planned) if self._skips else planned
        activity.phase = "user code"
        activity.micro_batches += len(parts)
        activity.seconds_loading += time.perf_counter() - activity.seconds_waiting - started
        portion = Portion(parts, self.micro_batches, self._identity, batch_size=self.batch_size)
        batch = Batch(position.step, epoch, size, portion)
        batch.difficulties = course.stages.difficulties(position.step)
        for cause, message in (note for part in fetched for note in part.notes):
            self._around.promise.note(cause, message)
            self._noted = self._noted or weakref.ref(portion_of(batch))
        return batch, after, planned - size

    def _flush_notes(self) -> None:
        """A Step tells them for all processes at once. This is for a loop that has none."""
        if self._noted is not None:
            self._noted = None
            self._around.promise.flush()

    def _count_kept(self, parts: list[MicroBatch], planned: int) -> int:
        kept: int = sum(self._around.gather("counting skipped samples", sum(len(p.indices) for p in parts)))
        self._lost_in_a_row = 0 if kept else self._lost_in_a_row + planned
        if self._lost_in_a_row >= _MOST_LOST_IN_A_ROW:
            raise ValueError(
                f"{self._lost_in_a_row} samples in a row were skipped, so the fault is probably in the "
                "dataset's code. Remove on_error='skip' to see the error."
            )
        return kept

    def _check(self, curriculum: Curriculum | None, **functions: object) -> None:
        if self._around.processes > self.micro_batches:
            raise ValueError(
                f"{self._around.processes} processes are more than micro_batches={self.micro_batches}, and "
                f"each needs one. Start at most {self.micro_batches} processes, or raise micro_batches "
                "(which changes the bits)."
            )
        if not isinstance(curriculum, Curriculum | None):
            raise TypeError(
                f"curriculum must be a Curriculum, not {type(curriculum).__name__}. Build one with "
                "Curriculum(schedule, ...) or Curriculum.from_config(config)."
            )
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r:.60}.")


def identity_of(loader: Loader) -> Mapping[str, object]:
    """What decides the loader's order. Its batches carry this very object."""
    return loader._identity


def marks_of(loader: Loader) -> dict[str, str]:
    """Short names for what the dataset held when this was first called, each under a phrase that names it.

    They tell other data of the same size, and stay as they are when the data moves.
    """
    if loader._marks is None:
        loader._marks = {} if loader._is_stream else dict(marks_in(loader.dataset))
        if (sampling := loader._courses.request.sampling) is not None:
            loader._marks[f"the {sampling.name}'s first epoch"] = sampling.epoch(0).mark
    return loader._marks


def length_notes(loader: Loader) -> list[str]:
    """Why an earlier release may have found another length in the same data."""
    return list(filter(None, map(recount_note, sources_in(loader.dataset))))


def trail_of(loader: Loader) -> Trail:
    return loader._trail


def state_at(loader: Loader, bookmark: Bookmark) -> dict[str, Any]:
    """What `state_dict` returned at this bookmark."""
    state = loader._training.feed.save(bookmark.position)
    return {**state, "skipped": bookmark.skipped} if bookmark.skipped else state


def evaluation_batches(loader: Loader) -> Iterator[Batch]:
    return loader._evaluation_batches()


def evaluation_steps(loader: Loader) -> int | None:
    """How many batches `evaluation_batches` gives, if that is known beforehand."""
    return loader._courses.evaluation.feed.steps_per_epoch()


def steps_into_epoch(loader: Loader) -> int:
    return loader.step - loader._trail.latest.position.epoch_step


def skips_samples(loader: Loader) -> bool:
    """Whether evaluation may give fewer samples than the dataset's length."""
    return not loader._is_stream
