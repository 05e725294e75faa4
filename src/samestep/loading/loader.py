"""`Loader`: the plan's micro-batches for this process, step by step."""

import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samestep.arguments import flag, one_of, whole_number
from samestep.loading.agreement import Agreement, Evidence
from samestep.loading.batch import Batch, MicroBatch, Portion, portion_of
from samestep.loading.feed import Probe
from samestep.loading.feeds import Course, Courses
from samestep.loading.fetch.fetch import Recipe
from samestep.loading.indexed.orders import Request, indexed_by_order
from samestep.loading.indexed.sampling import Sampling
from samestep.loading.isolation import CPU
from samestep.loading.job import current_surroundings
from samestep.loading.position import Bookmark, Trail
from samestep.loading.resume import probes
from samestep.loading.resume.changes import Changes
from samestep.loading.resume.epoch_loop import EpochLoop
from samestep.loading.seeds import Claim, seed_to_begin_with
from samestep.loading.sources.fingerprints import marks_in
from samestep.loading.sources.members import is_remote
from samestep.loading.sources.refusals import check_dataset, check_stream, checked_sizes, is_stream
from samestep.loading.throughput import Meter, Throughput
from samestep.loading.transfer import Transfer
from samestep.loading.use import Use
from samestep.order.curriculum import Curriculum, filters_of
from samestep.order.grouping import checked_lengths
from samestep.order.order import Position
from samestep.order.plan import share
from samestep.runtime.log import RankLog
from samestep.runtime.run import active_context

# Steps that lose every sample point to a fault in the code, not in the data.
_MOST_LOST_IN_A_ROW = 1000
_SURVEYED = 256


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
        self._around = around = current_surroundings()
        if isinstance(dataset, Loader):
            raise TypeError("Loader's dataset is a Loader. Use that one, or give this one its .dataset.")
        check_dataset(dataset, "Loader")
        self.dataset, self.skipped, self._is_stream = dataset, 0, is_stream(dataset)
        has_seed = seed is not None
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
        recipe = Recipe(seed, collate_fn, post_process, self._skips, around.device, False)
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
            recipe = recipe._replace(device=CPU, pinned=pins)
        drawer = sampler if batch_sampler is None else batch_sampler
        sampling = None if drawer is None else Sampling(drawer, dataset, seed, batched=sampler is None)
        measured = None
        if lengths is not None:
            measured = checked_lengths(lengths, len(indexed_by_order(dataset))).astype(np.float64)
        sizes = self.batch_size, self.micro_batches
        request = Request(
            dataset, around, *sizes, seed, shuffle, drop_last, filters_of(curriculum), sampling, measured
        )
        self._courses = Courses(request, curriculum, recipe, worker_options, seed)
        self._training, self._identity = self._courses.training, self._courses.identity()
        self._changes = Changes(recipe.roots(dataset), drawer, around.promise)
        self._loop = EpochLoop(sys._getframe(1), RankLog(around.position).info)
        self._borrows_generators = not worker_options and recipe.runs_code(dataset)
        self._agree: Callable[[], None] | None = None
        self._transfer = Transfer(around.device, pin=pins)
        self._meter = Meter()
        self._trail = Trail()
        self._marks: dict[str, str] | None = None
        self._witness: Mapping[str, Any] = {}
        self._fault: str | None = None
        # The batch whose notes no Step may have told yet.
        self._noted: weakref.ref[Portion] | None = None
        self._lost_in_a_row = 0
        # Last, so that a loader that is refused holds no number.
        self._claim = None if has_seed else Claim(dataset)

    @property
    def step(self) -> int:
        """The step of the next batch, which is the number delivered so far."""
        return self._trail.latest.position.step

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. After a resume, that of the one before if its turn is unfinished."""
        unfinished = self._loop.unfinished
        return self._trail.latest.position.epoch if unfinished is None else unfinished

    @property
    def throughput(self) -> Throughput:
        """Samples a second and the share of time spent waiting for data, since the loader was built."""
        return self._meter.read()

    def __len__(self) -> int:
        """Steps in an epoch. If a sampler's epochs differ, in the latest one begun."""
        with self._changes:
            steps = self._training.feed.steps_per_epoch()
        if steps is None:
            raise TypeError("This loader has no length, since its dataset is a stream without __len__.")
        return steps

    def __bool__(self) -> bool:
        return True  # Or `if loader` would ask a stream for its length.

    def __iter__(self) -> Iterator[Batch]:
        caller, position = sys._getframe(1), self._trail.latest.position
        if str(caller.f_globals.get("__name__")).startswith("torch.optim."):
            return self._whole_batches()  # As `swa_utils.update_bn` takes them from a DataLoader.
        return self._epoch_batches(position.epoch, is_behind=self._loop.enter(caller, position))

    def repeat(self, *, steps: int | None = None, epochs: int | None = None) -> Iterator[Batch]:
        """Batches until the run has had `steps` steps or `epochs` epochs in all, or without end."""
        last_step = math.inf if steps is None else whole_number("steps", steps, 0)
        last_epoch = math.inf if epochs is None else whole_number("epochs", epochs, 0)
        return self._repeated(last_step, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position delivered so far. Prefetch never shows in it. With a `SplitStream`, a joint call."""
        return state_at(self, self._trail.latest._replace(skipped=self.skipped))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Seek to a saved position, on any number of processes."""
        whole_number("step", state["step"], 0)
        # Without either entry, a run that has had steps took the run's seed as it is.
        is_named = "seed" in state or "number" in state
        if (claim := self._claim) is not None and (is_named or (state["step"] and claim.seed is None)):
            seed = whole_number("seed", state.get("seed", self._around.seed))
            self._reseed(claim.begin(seed, whole_number("number", state.get("number", 0), 0)))
        self._changes.restore(state)
        with self._changes:
            position = self._training.feed.restore(state)
        self.skipped = whole_number("skipped", state.get("skipped", 0), 0)
        self._trail.seek(position, self.skipped)
        self._loop.restore(state.get("loop"), position)

    def _reseed(self, seed: int) -> None:
        if seed != self._courses.seed:
            with self._changes:
                if (sampling := self._courses.request.sampling) is not None:
                    sampling.reseed(seed)
                self._courses = replace(self._courses, seed=seed)
                self._training = self._courses.training

    def _begin(self, position: Position) -> None:
        """Before this process's first training batch."""
        if self._claim is not None and self._claim.seed is None:
            self._reseed(self._claim.begin(seed_to_begin_with(self._around.seed)))
        if self._marks and not position.step:
            with self._changes:
                self._changes.refresh(self._training.feed)
                self._witness = probes.take(self.dataset, self._training.feed, self._marks)
        if self._around.processes == 1 or active_context() is None:
            self._agree = lambda: None
            return
        feed = self._training.feed
        is_unread = self._is_stream or is_remote(self.dataset)
        marks = self._marks or ({} if is_unread else dict(marks_in(self.dataset)))
        with self._changes:
            self._changes.refresh(feed)
            probe = feed.first_probe(position)
            own = Evidence(self._courses.seed, marks, "" if probe is None else feed.probe(probe))
        self._agree = Agreement(self._around, own, partial(_survey, weakref.ref(self), probe))

    def _epoch_batches(self, epoch: int, *, is_behind: bool) -> Iterator[Batch]:
        self._fault = self._loop.on_next(is_behind=is_behind)
        if not is_behind:
            yield from self._batches_until(math.inf, epoch + 1)
            self._loop.is_open = False

    def _repeated(self, last_step: float, last_epoch: float) -> Iterator[Batch]:
        if (position := self._trail.latest.position).step < last_step and position.epoch < last_epoch:
            self._loop.on_repeat()
            self._fault = None
        yield from self._batches_until(last_step, last_epoch)

    def _batches_until(self, last_step: float, last_epoch: float) -> Iterator[Batch]:
        with self._meter:
            while (position := self._trail.latest.position).step < last_step and position.epoch < last_epoch:
                # In no variable, since it tells something that the loop has let go of a batch.
                yield self._next_batch(position, last_step, last_epoch)
        self._flush_notes()

    def _next_batch(self, position: Position, last_step: float, last_epoch: float) -> Batch:
        self._around.activity.step = position.step
        started = time.perf_counter()
        if self._agree is None:
            self._begin(position)
        self._changes.verify(self._training.feed)
        batch, after, skipped = self._load(self._training, position, last_step, last_epoch)
        if "before" in self._witness:
            self._witness = probes.completed(self._witness, self.dataset)
        portion, thread = portion_of(batch), threading.get_ident() if self._borrows_generators else None
        use = Use(self._around.promise, self._trail, position.step, thread, self._agree, self._fault)
        portion.agree, portion.on_open = use.by_step, use.by_script
        self.skipped += skipped
        portion.after = self._trail.advance(portion, after, self.skipped)
        self._meter.samples += batch.size
        self._meter.waiting += time.perf_counter() - started
        return batch

    def _whole_batches(self) -> Iterator[Any]:
        with self._changes:
            course = self._courses.whole
        return (data for batch in self._once(course) for data in batch)

    def _once(self, course: Course) -> Iterator[Batch]:
        """Every sample once, in the same way each time, leaving the position alone."""
        position = Position()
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
        activity, is_whole = self._around.activity, course is vars(self._courses).get("whole")
        started = time.perf_counter() - activity.seconds_waiting
        activity.phase = "loading"
        with self._changes:
            self._changes.refresh(course.feed)
            fetched, planned, epoch, after = course.feed.load(position, last_step, last_epoch)
        parts = [part._replace(data=self._transfer(part.data)) for part in fetched if part.count]
        size = self._count_kept(fetched, planned) if self._skips and not is_whole else planned
        activity.phase = "user code"
        activity.micro_batches += len(parts)
        activity.seconds_loading += time.perf_counter() - activity.seconds_waiting - started
        portion = Portion(
            parts, self.micro_batches, self._identity, batch_size=self.batch_size, skipped=planned - size
        )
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


def _survey(loader: "weakref.ref[Loader]", first: Probe | None) -> str:
    if (alive := loader()) is None or first is None:
        return ""
    length = len(indexed_by_order(alive.dataset))
    with alive._changes:
        indices = range(0, length, length // _SURVEYED + 1)
        return alive._training.feed.probe(*({**first, "indices": [index]} for index in indices))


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
            with loader._changes:
                loader._marks[f"the {sampling.name}'s first epoch"] = sampling.epoch(0).mark
        if not loader.step:
            loader._changes.forget()
    return loader._marks


def witness_of(loader: Loader) -> Mapping[str, Any]:
    """What `changed_marks` needs on a resume, besides the marks."""
    return loader._witness


def changed_marks(loader: Loader, then: Mapping[str, str], saved: Mapping[str, Any]) -> list[str]:
    """Those that show other data. Call it once the loader's state is loaded, with the `saved` witness."""
    changed = [name for name, now in marks_of(loader).items() if then.get(name, now) != now]
    loader._witness, feed = probes.renewed(saved, loader.dataset), loader._training.feed
    if changed and saved:
        with loader._changes:
            if probes.clears(saved, changed, loader.dataset, feed):
                changed = []
            feed.refresh()  # The script may have more to set up before workers start.
    return changed


def trail_of(loader: Loader) -> Trail:
    return loader._trail


def changes_of(loader: Loader) -> Changes:
    return loader._changes


def epoch_loop_of(loader: Loader) -> EpochLoop:
    return loader._loop


def state_at(loader: Loader, bookmark: Bookmark) -> dict[str, Any]:
    """What `state_dict` returned at this bookmark."""
    feed, claim = loader._training.feed, loader._claim
    state = feed.save(bookmark.position) | loader._changes.save(feed)
    if bookmark.skipped:
        state["skipped"] = bookmark.skipped
    if claim is not None and claim.seed not in (None, loader._around.seed):
        state["seed"] = claim.seed
    if claim is not None and claim.number:
        state["number"] = claim.number
    return state


def evaluation_batches(loader: Loader) -> Iterator[Batch]:
    with loader._changes:
        return loader._once(loader._courses.evaluation)


def evaluation_steps(loader: Loader) -> int | None:
    """How many batches `evaluation_batches` gives, if that is known beforehand."""
    with loader._changes:
        return loader._courses.evaluation.feed.steps_per_epoch()


def steps_into_epoch(loader: Loader) -> int:
    return loader.step - loader._trail.latest.position.epoch_step


def skips_samples(loader: Loader) -> bool:
    """Whether evaluation may give fewer samples than the dataset's length."""
    return not loader._is_stream
