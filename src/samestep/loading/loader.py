"""`Loader`: the plan's micro-batches for this process, step by step."""

import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from samestep.arguments import flag, one_of, whole_number
from samestep.loading.batch import Batch, MicroBatch, Portion, portion_of
from samestep.loading.feed import Feed
from samestep.loading.fetch import Fetcher, Recipe
from samestep.loading.indexed import IndexedFeed
from samestep.loading.isolation import CPU
from samestep.loading.marks import marks_in
from samestep.loading.orders import Request, describe, indexed_by_order, order_for
from samestep.loading.refusals import check_dataset, is_stream
from samestep.loading.stages import Stages
from samestep.loading.stream import Steps, StreamFeed
from samestep.loading.surroundings import current_surroundings
from samestep.loading.throughput import Meter, Throughput
from samestep.loading.trail import Bookmark, Trail
from samestep.loading.transfer import Transfer
from samestep.order.curriculum import Curriculum, filters_of, metrics_of
from samestep.order.order import Position
from samestep.order.plan import checked_batch, share

# Steps that lose every sample point to a fault in the code, not in the data.
_MOST_LOST_IN_A_ROW = 1000


class Loader:
    """Feeds each step the same micro-batches, whatever the number of processes or workers.

    `for batch in loader` runs from the current position to the epoch's end; `repeat` runs across epochs.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, or an iterable that every process reads whole.
        batch_size: Samples in a step, over all processes.
        micro_batches: The parts that a batch is cut into, and so the most processes that can run it.
        shuffle: False keeps the dataset's order. An iterable always keeps its own.
        drop_last: Leave out an epoch's last batch if it is short.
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
        batch_size: int,
        micro_batches: int,
        shuffle: bool = True,
        drop_last: bool = False,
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
        check_dataset(dataset, speaks=around.position == 0)
        self.dataset, self.skipped = dataset, 0
        self.batch_size, self.micro_batches = checked_batch(batch_size, micro_batches)
        self._seed = around.seed if seed is None else whole_number("seed", seed)
        self._shuffle, drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        self._skips = one_of("on_error", on_error, ("raise", "skip")) == "skip"
        self._is_stream = is_stream(dataset)
        self._check(curriculum)
        for name, function in (("collate_fn", collate_fn), ("post_process", post_process)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r:.60}.")
        self._share = share(around.position, around.processes, self.micro_batches)
        pins = around.device.type in ("cuda", "xpu") if pin_memory is None else flag("pin_memory", pin_memory)
        self._worker_options: dict[str, Any] = {}
        self._recipe = Recipe(self._seed, collate_fn, post_process, self._skips, around.device, pinned=False)
        if whole_number("num_workers", num_workers, 0):
            if prefetch_factor is None:
                prefetch_factor = max(2, -(-2 * len(self._share) // num_workers))
            self._worker_options = {
                "num_workers": num_workers,
                "prefetch_factor": whole_number("prefetch_factor", prefetch_factor, 1),
                "pin_memory": pins,
                "multiprocessing_context": multiprocessing_context,
            }
            self._recipe = self._recipe._replace(device=CPU, pinned=pins)
        self._curriculum = curriculum
        self._training = self._open(drop_last, training=True)
        self._evaluation: _Course | None = None
        self._identity: dict[str, object] = {
            "seed": self._seed,
            "dataset length": "a stream" if self._is_stream else len(dataset),
            "batch_size": self.batch_size,
            "micro_batches": self.micro_batches,
            "shuffle": self._shuffle,
            "drop_last": drop_last,
            **describe(dataset),
            **{f"curriculum {m.name}": m.describe() for m in metrics_of(curriculum)},
        }
        self._transfer = Transfer(around.device, pin=pins)
        self._meter = Meter()
        self._trail = Trail()
        self._marks: dict[str, str] | None = None
        # The batch whose notes no Step may have told yet.
        self._noted: weakref.ref[Portion] | None = None
        self._lost_in_a_row, self._fetching = 0, False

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
        """Steps in an epoch."""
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
        """The position delivered so far. Prefetch never shows in it."""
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
        course, position = self._evaluation_course(), Position()
        while position.epoch == 0:
            batch, position, _ = self._load(course, position, math.inf, 1)
            yield batch
        self._flush_notes()

    def _evaluation_course(self) -> "_Course":
        self._evaluation = self._evaluation or self._open(drop_last=False, training=False)
        return self._evaluation

    def _load(
        self, course: "_Course", position: Position, last_step: float, last_epoch: float
    ) -> tuple[Batch, Position, int]:
        """The batch, the position after it, and the samples that it skipped."""
        if self._noted is not None and self._noted() is None:
            self._flush_notes()
        activity = self._around.activity
        started = time.perf_counter() - activity.seconds_waiting
        activity.phase = "loading"
        try:
            self._fetching = course is self._training
            fetched, planned, epoch, after = course.feed.load(position, last_step, last_epoch)
        finally:
            self._fetching = False
        parts = [part._replace(data=self._transfer(part.data)) for part in fetched if part.count]
        size = self._count_kept(fetched, planned) if self._skips else planned
        activity.phase = "user code"
        activity.micro_batches += len(parts)
        activity.seconds_loading += time.perf_counter() - activity.seconds_waiting - started
        batch = Batch(position.step, epoch, size, Portion(parts, self.micro_batches, self._identity))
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

    def _open(self, drop_last: bool, *, training: bool) -> "_Course":
        stages = Stages(self._curriculum, training=training)
        if self._is_stream:
            sizes = self.batch_size, self.micro_batches, drop_last
            steps = Steps(self.dataset, *sizes, self._share, self._recipe, stages)
            return _Course(StreamFeed(steps, self._worker_options, self._around), stages)
        options = {
            "batch_size": self.batch_size,
            "micro_batches": self.micro_batches,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "drop_last": drop_last,
        }
        order = order_for(Request(self.dataset, options, filters_of(self._curriculum if training else None)))
        fetcher = Fetcher(indexed_by_order(self.dataset), self._recipe)
        feed = IndexedFeed(self.dataset, order, self._share, fetcher, stages, self._worker_options)
        return _Course(feed, stages)

    def _check(self, curriculum: Curriculum | None) -> None:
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
        if self._is_stream and filters_of(curriculum):
            raise ValueError("A curriculum that filters samples needs a map-style dataset, not a stream.")
        if self._is_stream and self._skips:
            raise ValueError(
                "on_error='skip' needs a map-style dataset, since a stream that raises cannot go on. Catch "
                "the error inside the stream."
            )


def identity_of(loader: Loader) -> Mapping[str, object]:
    """What decides the loader's order. Its batches carry this very object."""
    return loader._identity


def marks_of(loader: Loader) -> dict[str, str]:
    """Short names for what the dataset held when this was first called, each under a phrase that names it.

    They tell other data of the same size, and stay as they are when the data moves.
    """
    if loader._marks is None:
        loader._marks = {} if loader._is_stream else dict(marks_in(loader.dataset))
    return loader._marks


def is_fetching(loader: Loader) -> bool:
    """Whether training waits for a batch. The loader's state is still the one before that batch."""
    return loader._fetching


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
    return loader._evaluation_course().feed.steps_per_epoch()


def steps_into_epoch(loader: Loader) -> int:
    return loader.step - loader._trail.latest.position.epoch_step


def skips_samples(loader: Loader) -> bool:
    """Whether evaluation may give fewer samples than the dataset's length."""
    return not loader._is_stream


class _Course(NamedTuple):
    """The way through the dataset that training takes, or that evaluation does."""

    feed: Feed
    stages: Stages
