"""What passes add to the module's logs, metrics and objects: taken from each, and added on all processes."""

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor
from torchmetrics import Metric

from samestep.frameworks.gather import detached, gather_nested
from samestep.lightning import metrics
from samestep.lightning.library import is_lightnings, part, pl
from samestep.lightning.metrics import MetricState
from samestep.lightning.writes import LIGHTNINGS_ATTRIBUTES, Appended, Start, Writes, add_writes
from samestep.overrides import overriding, shadowing
from samestep.runtime.run import Context
from samestep.step.losses.loss import exact_sum

_OPTIONS = list(inspect.signature(pl.LightningModule.log).parameters)[3:]
_extract_batch_size = part("utilities.data").extract_batch_size
_IN_PLACE = (
    "training_step changes the tensors in self.{} in place, as an EMA does. It runs once for each of a "
    "process's micro-batches, so they would follow the number of processes. Move that to on_train_batch_end."
)
_CALLS = ("forward", "update", "compute", "reset")


class Logged(NamedTuple):
    name: str
    # A number, or the name of a metric in the module.
    value: Any
    options: dict[str, Any]


@dataclass
class Tally:
    """One pass's."""

    number: int
    samples: int
    logs: list[Logged] = field(default_factory=list)
    metrics: dict[str, MetricState] = field(default_factory=dict)
    resets: set[str] = field(default_factory=set)
    # It may depend on what the batches before it have left.
    reads_earlier: bool = False
    writes: Writes = field(default_factory=dict)
    # Whatever else goes to the other processes with it.
    output: Any = None


class Tallies:
    def __init__(self, context: Context, module: Any, step: str = "training_step") -> None:
        self._context, self._module, self._step = context, module, step
        self._is_in_metric = False
        self.metrics: dict[str, Metric] = {}
        self._tally: Tally | None = None
        self.find_metrics()

    def find_metrics(self) -> dict[str, Metric]:
        """The module's and the script's callbacks'. Their names stand in checkpoints."""
        modules = list(self._module.named_modules())
        self._loggers = [module for _, module in modules if isinstance(module, pl.LightningModule)]
        callbacks = (each for each in self._module.trainer.callbacks if not is_lightnings(type(each)))
        holders = {f"{type(each).__name__} {at}": vars(each) for at, each in enumerate(callbacks)}
        own = vars(self._module)
        holders["self"] = {name: own[name] for name in own if name not in LIGHTNINGS_ATTRIBUTES}
        for holder, attributes in holders.items():
            for name, value in attributes.items():
                modules += metrics.inside(f"{holder}.{name}", value)
        names = {id(each): name for name, each in reversed(modules) if isinstance(each, Metric)}
        self.metrics = {name: each for name, each in modules if names.get(id(each)) == name}
        metrics.stop_syncing(self.metrics.values())
        return self.metrics

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Around passes, after which the metrics are as they were."""
        with ExitStack() as undo:
            self._before = {name: metrics.state_of(each) for name, each in self.find_metrics().items()}
            for name, metric in self.metrics.items():
                undo.callback(metrics.put, metric, self._before[name])
                calls = {call: partial(self._call, name, call, getattr(metric, call)) for call in _CALLS}
                undo.enter_context(shadowing(metric, **calls))
            for module in self._loggers:
                undo.enter_context(shadowing(module, log=self._log))
            self._start = Start(self._module)
            yield

    @contextmanager
    def taking(self, number: int, samples: int) -> Iterator[Tally]:
        """Around one pass, inside `collecting`."""
        self._tally = tally = Tally(number, samples)
        for metric in self.metrics.values():
            metrics.put(metric, metrics.empty(metric))
        try:
            yield tally
        finally:
            states = ((name, metrics.state_of(metric)) for name, metric in self.metrics.items())
            tally.metrics = {name: detached(state) for name, state in states if state.updates}
            tally.writes = self._start.take(self._step)
            tally.reads_earlier |= not all(isinstance(each, Appended) for each in tally.writes.values())
            if number and self._step == "training_step" and (name := self._start.beyond_undoing()):
                self._context.promise.note("parameter-writes", _IN_PLACE.format(name))

    def set_aside(self) -> Callable[[], None]:
        """Lets another pass run in the middle of this one. Returns what lets this one go on."""
        tally, write_again = self._tally, self._start.set_aside()
        states = [(metric, metrics.state_of(metric)) for metric in self.metrics.values()]

        def put_back() -> None:
            self._tally = tally
            write_again()
            for metric, state in states:
                metrics.put(metric, state)

        return put_back

    def share(self, call: str, own: list[Tally]) -> list[Tally]:
        """Those of all processes, in order. A joint call."""
        return sorted(chain(*gather_nested(self._context, call, own)), key=lambda tally: tally.number)

    def add(self, tallies: Sequence[Tally]) -> None:
        """Of one batch, as if one pass had run all of it. Call it inside the hook that the passes ran for."""
        add_writes(self._module, [tally.writes for tally in tallies])
        for name in set[str]().union(*(tally.resets for tally in tallies)):
            metrics.put(self.metrics[name], metrics.empty(self.metrics[name]))
        logs: dict[tuple[str, int], list[tuple[Logged, int]]] = defaultdict(list)
        for tally in tallies:
            seen: Counter[str] = Counter()
            for each in tally.logs:
                seen[each.name] += 1
                logs[each.name, seen[each.name]].append((each, tally.samples))
        logged = [calls[0][0] for calls in logs.values()]
        by_step = {each.value for each in logged if isinstance(each.value, str) and self._is_by_step(each)}
        self._add_metrics(tallies, by_step)
        for calls in logs.values():
            self._log_whole(calls)

    def _add_metrics(self, tallies: Sequence[Tally], by_step: set[str]) -> None:
        updated = {
            name: self.metrics[name] for name in self.metrics if any(name in t.metrics for t in tallies)
        }
        before = {name: metrics.state_of(metric) for name, metric in updated.items()}
        for name, metric in updated.items():
            metrics.put(
                metric, metrics.added(metric, (t.metrics[name] for t in tallies if name in t.metrics))
            )
        for name in by_step:  # With the batch's state in every metric that it may be made of.
            if any(other == name or other.startswith(f"{name}.") for other in updated):
                self.metrics[name]._computed = None
                self.metrics[name]._forward_cache = self.metrics[name].compute()
        for name, metric in updated.items():
            metrics.put(metric, metrics.added(metric, (before[name], metrics.state_of(metric))))

    def _call(self, name: str, call: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The script's `compute` and `reset` reach the earlier steps' state too. A metric's own do not."""
        if self._is_in_metric or (tally := self._tally) is None:
            return method(*arguments, **options)
        family = [each for each in self.metrics if each == name or each.startswith(f"{name}.")]
        with ExitStack() as undo:
            undo.enter_context(overriding(self, _is_in_metric=True))
            if call == "reset":
                tally.resets.update(family)
            elif call == "compute":
                tally.reads_earlier = True
                for each in set(family) - tally.resets:
                    metric = self.metrics[each]
                    undo.callback(metrics.put, metric, own := metrics.state_of(metric))
                    metrics.put(metric, metrics.added(metric, (self._before[each], own)))
            return method(*arguments, **options)

    def _is_by_step(self, logged: Logged) -> bool:
        on_step = logged.options.get("on_step")
        return bool(self._module.trainer.training if on_step is None else on_step)

    def _log(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        assert self._tally is not None
        options = dict(zip(_OPTIONS, arguments, strict=False)) | options
        if isinstance(value, Metric):
            if (found := next((n for n, m in self.metrics.items() if m is value), None)) is None:
                raise ValueError(f"The metric that is logged as {name!r} must be an attribute of the module.")
            value = found
        elif isinstance(value, Tensor) and value.numel() == 1:
            value = value.detach().reshape(()).clone()
        elif not isinstance(value, Real):
            raise ValueError(f"self.log({name!r}, ...) takes one number or a metric, not {value!r:.80}.")
        self._tally.logs.append(Logged(name, value, options))

    def _log_whole(self, calls: list[tuple[Logged, int]]) -> None:
        name, value, options = calls[0][0]
        sizes = [int(logged.options.get("batch_size") or samples) for logged, samples in calls]
        if isinstance(value, str):
            value = self.metrics[value]
        else:
            reduction = options.get("reduce_fx", "mean")
            value = whole(
                [logged.value for logged, _ in calls], sizes, getattr(reduction, "__name__", reduction)
            )
        # Nothing is left to sync, and this pair of options says so without a warning.
        settled = {"batch_size": sum(sizes), "sync_dist": True, "rank_zero_only": True}
        self._module.log(name, value, **options | settled)


def whole(values: Sequence[Any], sizes: Sequence[int], reduction: str = "mean") -> Any:
    """Of one number for each micro-batch. The sums are exact, so no order matters."""
    if len(values) == 1:
        return values[0]
    numbers = list(map(float, values))
    if (name := reduction.lower()) in ("max", "min"):
        return math.nan if any(map(math.isnan, numbers)) else (max if name == "max" else min)(numbers)
    if name == "sum":
        return exact_sum(numbers)
    return exact_sum(number * size for number, size in zip(numbers, sizes, strict=True)) / sum(sizes)


def samples_in(data: Any, known: int | None) -> int:
    """`known` is the number that the loader gave its collate_fn, if that can be seen."""
    if known is not None:
        return known
    try:
        return int(_extract_batch_size(data))
    except part("utilities.exceptions").MisconfigurationException:
        return 1
