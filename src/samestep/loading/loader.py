"""`Loader`: the plan's micro-batches for this process, step by step."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from samestep.arguments import one_of, whole_number
from samestep.loading.batch import Batch, MicroBatch, Portion
from samestep.loading.feed import Feed, Position
from samestep.loading.fetch import Fetcher
from samestep.loading.indexed import IndexedFeed, describe, plan_for
from samestep.loading.stages import Stages
from samestep.loading.stream import Steps, StreamFeed, is_stream
from samestep.loading.surroundings import current_surroundings
from samestep.loading.throughput import Meter, Throughput
from samestep.loading.transfer import Transfer
from samestep.order.curriculum import Curriculum
from samestep.order.plan import Plan, checked_batch, share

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
        pin_memory: Have workers' results pinned in the background. The default is to, on CUDA and XPU.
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
        self.dataset, self.skipped = dataset, 0
        self.batch_size, self.micro_batches = checked_batch(batch_size, micro_batches)
        self._seed = around.seed if seed is None else whole_number("seed", seed)
        self._shuffle = bool(shuffle)
        self._skips = one_of("on_error", on_error, ("raise", "skip")) == "skip"
        self._is_stream = is_stream(dataset)
        self._check(curriculum)
        self._share = share(around.position, around.processes, self.micro_batches)
        self._fetcher = partial(
            Fetcher, seed=self._seed, collate_fn=collate_fn, post_process=post_process, skip=self._skips
        )
        self._worker_options: dict[str, Any] = {}
        if whole_number("num_workers", num_workers, 0):
            if prefetch_factor is None:
                prefetch_factor = max(2, -(-2 * len(self._share) // num_workers))
            self._worker_options = {
                "num_workers": num_workers,
                "prefetch_factor": whole_number("prefetch_factor", prefetch_factor, 1),
                "pin_memory": around.device.type in ("cuda", "xpu") if pin_memory is None else pin_memory,
                "multiprocessing_context": multiprocessing_context,
            }
        self._curriculum = curriculum
        self._training = self._open(bool(drop_last), training=True)
        self._evaluation: _Course | None = None
        self._identity: dict[str, object] = {
            "seed": self._seed,
            "dataset length": "a stream" if self._is_stream else len(dataset),
            "batch_size": self.batch_size,
            "micro_batches": self.micro_batches,
            "shuffle": self._shuffle,
            "drop_last": bool(drop_last),
            **describe(dataset),
            **{f"curriculum {m.name}": m.describe() for m in (curriculum._metrics if curriculum else ())},
        }
        self._transfer = Transfer(around.device)
        self._meter = Meter()
        self._position = Position()
        self._lost_in_a_row = 0

    @property
    def step(self) -> int:
        """The step of the next batch, which is the number delivered so far."""
        return self._position.step

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    @property
    def throughput(self) -> Throughput:
        """Samples a second and the share of time spent waiting for data, since the loader was built."""
        return self._meter.read()

    def __len__(self) -> int:
        """Steps in an epoch."""
        if self._training.plan is not None:
            return self._training.plan.steps_per_epoch
        if not hasattr(self.dataset, "__len__"):
            raise TypeError("This loader has no length, since its dataset is a stream without __len__.")
        full, rest = divmod(len(self.dataset), self.batch_size)
        return full + (rest > 0 and not self._identity["drop_last"])

    def __bool__(self) -> bool:
        return True  # Or `if loader` would ask a stream for its length.

    def __iter__(self) -> Iterator[Batch]:
        return self.repeat(epochs=self.epoch + 1)

    def repeat(self, *, steps: int | None = None, epochs: int | None = None) -> Iterator[Batch]:
        """Batches until the run has had `steps` steps or `epochs` epochs in all, or without end."""
        last_step = math.inf if steps is None else whole_number("steps", steps, 0)
        last_epoch = math.inf if epochs is None else whole_number("epochs", epochs, 0)
        if not self._is_stream:
            last_step = min(last_step, last_epoch * len(self))
        return self._batches_until(last_step, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position delivered so far. Prefetch never shows in it."""
        state = self._position._asdict() if self._is_stream else {"step": self.step}
        return {**state, "skipped": self.skipped} if self.skipped else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Seek to a saved position, on any number of processes."""
        step = whole_number("step", state["step"], 0)
        if self._is_stream:
            self._position = Position(*(whole_number(key, state.get(key, 0), 0) for key in Position._fields))
        else:
            self._position = Position(step, step // len(self))
        self.skipped = whole_number("skipped", state.get("skipped", 0), 0)

    def _batches_until(self, last_step: float, last_epoch: float) -> Iterator[Batch]:
        meter = self._meter
        with meter:
            while self._position.step < last_step and self._position.epoch < last_epoch:
                self._around.activity.step = self._position.step
                started = time.perf_counter()
                batch, self._position, skipped = self._load(self._training, self._position, last_step)
                self.skipped += skipped
                meter.samples += batch.size
                meter.waiting += time.perf_counter() - started
                yield batch

    def _evaluation_batches(self) -> Iterator[Batch]:
        """Every sample once, in the same way each time, leaving the position alone."""
        course = self._evaluation = self._evaluation or self._open(drop_last=False, training=False)
        position, until = Position(), math.inf if course.plan is None else course.plan.steps_per_epoch
        while position.epoch == 0:
            batch, position, _ = self._load(course, position, until)
            yield batch

    def _load(self, course: "_Course", position: Position, until: float) -> tuple[Batch, Position, int]:
        """The batch, the position after it, and the samples that it skipped."""
        activity = self._around.activity
        started = time.perf_counter() - activity.seconds_waiting
        activity.phase = "loading"
        fetched, planned, epoch, after = course.feed.load(position, until)
        parts = [MicroBatch(n, indices, self._transfer(data)) for n, indices, data in fetched if len(indices)]
        size = self._count_kept(parts, planned) if self._skips else planned
        activity.phase = "user code"
        activity.micro_batches += len(parts)
        activity.seconds_loading += time.perf_counter() - activity.seconds_waiting - started
        batch = Batch(position.step, epoch, size, Portion(parts, self.micro_batches, self._identity))
        batch.difficulties = course.stages.difficulties(position.step)
        return batch, after, planned - size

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
        order: dict[str, Any] = {
            "batch_size": self.batch_size,
            "micro_batches": self.micro_batches,
            "seed": self._seed,
            "drop_last": drop_last,
        }
        if self._is_stream:
            steps = Steps(self.dataset, own=self._share, fetcher=self._fetcher(None), stages=stages, **order)
            return _Course(StreamFeed(steps, self._worker_options, self._around.gather), stages, None)
        plan = plan_for(self.dataset, self._curriculum if training else None, shuffle=self._shuffle, **order)
        feed = IndexedFeed(self.dataset, plan, self._share, self._fetcher, stages, self._worker_options)
        return _Course(feed, stages, plan)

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
        if self._is_stream and curriculum is not None and curriculum._filters:
            raise ValueError("A curriculum that filters samples needs a map-style dataset, not a stream.")
        if self._is_stream and self._skips:
            raise ValueError(
                "on_error='skip' needs a map-style dataset, since a stream that raises cannot go on. Catch "
                "the error inside the stream."
            )


def identity_of(loader: Loader) -> Mapping[str, object]:
    """What decides the loader's order. Its batches carry this very object."""
    return loader._identity


def evaluation_batches(loader: Loader) -> Iterator[Batch]:
    return loader._evaluation_batches()


def steps_into_epoch(loader: Loader) -> int:
    return loader.step - (loader._position.epoch_step if loader._is_stream else loader.epoch * len(loader))


def skips_samples(loader: Loader) -> bool:
    return loader._skips


class _Course(NamedTuple):
    """The way through the dataset that training takes, or that evaluation does."""

    feed: Feed
    stages: Stages
    plan: Plan | None
