"""TRL's on-policy trainers, such as GRPO's, which generate in a pass and keep the result for later steps.

They run as on one process for each micro-batch, without accumulation.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from samestep.hf.given import given, too_late
from samestep.hf.internals import keeps_rollouts
from samestep.nested import map_tensors
from samestep.overrides import overriding
from samestep.runtime.run import Context

# A pass changes these, alike on every rank, and the next step reads them.
_CARRIED = ("entropy_coef", "_last_world_entropy")
# A pass fills these before it meets the others, and empties them afterwards.
_PENDING = ("_pending_extra_logs", "_pending_metrics")
_OUTSIDE = (
    "{} generates in batches that follow the load and the free memory, with a generator of its own, so no "
    "two runs are alike. Leave it out, and the model itself generates each micro-batch's completions."
)
_UNEVEN = (
    "A rollout has {} completions, which do not make whole steps of {} (micro_batches times "
    "per_device_train_batch_size) and whole groups of num_generations={}. Choose micro_batches or "
    "generation_batch_size so that they do."
)


def refuse_outside_generation(args: Any, context: Context) -> None:
    for name in ("use_vllm", "use_transformers_continuous_batching"):
        if getattr(args, name, False):
            context.promise.refuse("outside-generation", _OUTSIDE.format(f"{name}=True"))


def size_rollouts(args: Any, micro_batches: int) -> None:
    """Derive again what the config has derived from the number of processes."""
    if not hasattr(args, "steps_per_generation"):
        return
    step, groups = micro_batches * args.per_device_train_batch_size, args.num_generations
    accumulation = args.gradient_accumulation_steps
    if "steps_per_generation" not in (own := given(args)):
        if micro_batches == accumulation * args.world_size:
            args.generation_batch_size, args.steps_per_generation = args.generation_batch_size, None
        elif args.steps_per_generation == accumulation:
            args.generation_batch_size = args.steps_per_generation = None
        else:
            raise too_late(args, "generation_batch_size")
        own = given(args)
    size = (
        own.get("generation_batch_size")
        or step * (own["steps_per_generation"] or accumulation) / accumulation
    )
    if step % size == 0 and size % groups == 0 and getattr(args, "num_iterations", 1) == 1:
        size = step  # Several rollouts from the same weights are one.
    if size % step or size % groups:
        raise ValueError(_UNEVEN.format(f"{size:g}", step, groups))
    vars(args).update(generation_batch_size=int(size), steps_per_generation=int(size) // step)


def size_evaluation(args: Any) -> None:
    """Each of its batches is evaluated alone, and so needs whole groups."""
    if hasattr(args, "steps_per_generation"):
        args.per_device_eval_batch_size += -args.per_device_eval_batch_size % (
            getattr(args, "num_generations_eval", None) or args.num_generations
        )


class Rollouts:
    """With any other trainer, it does nothing.

    Attributes:
        are_kept: Whether the trainer is an on-policy one.
    """

    def __init__(self, trainer: Any, context: Context, micro_batches: int) -> None:
        self._trainer, self._context, self.are_kept = trainer, context, keeps_rollouts(trainer)
        # By rank, its inputs for each of the steps that share the latest rollout. Every process has them all.
        self._inputs: dict[int, Any] = {}
        self._pools: dict[int, dict[Any, list[Any]]] = {}
        self._life = 1
        if self.are_kept:
            size_rollouts(args := trainer.args, micro_batches)
            steps = getattr(args, "steps_per_generation", 1)
            self._life = steps * getattr(args, "num_iterations", 1)
            rows = steps * micro_batches * args.per_device_train_batch_size
            for name, log in getattr(trainer, "_logs", {}).items():
                trainer._logs[name] = deque(log, rows) if isinstance(log, deque) else log

    @contextmanager
    def step(self, steps_into_epoch: int) -> Iterator[None]:
        """Around all passes. A joint call."""
        if not self.are_kept:
            yield
            return
        self._age, self._left = steps_into_epoch % self._life, dict[int, dict[str, Any]]()
        self._start = self._read(*_CARRIED)
        names = *_CARRIED, *_PENDING, "_step", "_buffered_inputs", "_environment_pool"
        with overriding(self._trainer, **self._read(*names)):
            yield
        everyone = self._context.group.gather("sharing a rollout", self._left)
        left = dict(sorted(chain.from_iterable(each.items() for each in everyone)))
        vars(self._trainer).update(next(iter(left.values()))["carried"])
        if self._age + 1 == self._life:
            self._inputs = {}
        self._inputs |= {rank: own["inputs"] for rank, own in left.items() if "inputs" in own}

    @contextmanager
    def as_rank(self, rank: int, *, counts: bool) -> Iterator[None]:
        """Around one pass."""
        if not self.are_kept:
            yield
            return
        trainer, device = self._trainer, self._context.device
        # With None, as after a stock Trainer's checkpoint, it generates whatever the step.
        held = map_tensors(self._inputs.get(rank), lambda leaf: leaf.to(device)) if self._age else []
        vars(trainer).update(self._start, _step=self._age, _buffered_inputs=held)
        vars(trainer).update({name: defaultdict(list) for name in self._read(*_PENDING)})
        if hasattr(trainer, "_environment_pool"):
            trainer._environment_pool = self._pools.setdefault(rank, defaultdict(list))
        yield
        if counts:
            self._left[rank] = {"carried": self._read(*_CARRIED)}
            if trainer._buffered_inputs is not held and self._age + 1 < self._life:
                inputs = map_tensors(trainer._buffered_inputs, lambda leaf: leaf.to("cpu", copy=True))
                self._left[rank]["inputs"] = inputs

    def state_dict(self) -> dict[str, Any]:
        return {"inputs": self._inputs, "carried": self._read(*_CARRIED)} if self.are_kept else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.are_kept and state:
            self._inputs = dict(state["inputs"])
            vars(self._trainer).update({name: state["carried"][name] for name in self._read(*_CARRIED)})

    def _read(self, *names: str) -> dict[str, Any]:
        return {name: vars(self._trainer)[name] for name in names if name in vars(self._trainer)}
