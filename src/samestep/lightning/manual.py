"""Manual optimization. Each micro-batch runs `training_step` as a rank of DDP, with its own gradients.

They meet in `manual_backward`, where the gradients are summed, and in an optimizer's step. Only a process's
first micro-batch, its *leader*, really steps optimizers and schedulers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep.frameworks.gather import detached
from samestep.frameworks.held import Held, HeldSums
from samestep.frameworks.sums import Sums, accumulate, checks_weights, holding_all, take_gradients
from samestep.lightning.automatic import shared_outputs
from samestep.lightning.tallies import Tallies, Tally
from samestep.lightning.training_data import StepData
from samestep.loading.batch import MicroBatch, local_batch_of
from samestep.order.plan import share
from samestep.overrides import overriding, shadowing
from samestep.runtime.devices.checksum import checksums, is_plain_tensor
from samestep.runtime.run import Context
from samestep.step.losses.loss import Loss, exact_sum
from samestep.step.reduce.accumulate import gradients_aside
from samestep.step.step import parts_of, run_passes

_WRITES = (
    "training_step changes parameters other than through an optimizer, as an EMA does. It runs once for each "
    "of a process's micro-batches, so the weights would follow the number of processes. Move that to "
    "on_train_batch_end."
)
_STRAY = (
    "A gradient has come from another backward than self.manual_backward, and no other process would get it. "
    "Call self.manual_backward(loss)."
)


@dataclass
class _Pass:
    number: int
    weight: float
    leads: bool
    # How many of the leader's decisions it has followed.
    followed: int = 0
    is_stepping: bool = False
    has_summed: bool = False
    weights: list[int] = field(default_factory=list)
    # Each of the optimizers' groups, and what it held.
    groups: list[tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=list)


class Manual:
    """Building it is a joint call.

    Attributes:
        passes: Its Step runs the module, and trains nothing.
        summing: Its Step has the gradients.
        pending: The parameters whose gradients no optimizer has taken yet.
    """

    def __init__(self, context: Context, trainer: Any, tallies: Tallies) -> None:
        self._context, self._trainer, self._tallies = context, trainer, tallies
        self._model = holding_all([trainer.lightning_module], trainer.optimizers)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._held_sums = HeldSums(context, self._model, trainer.optimizers, scaler)
        self._token = nn.Parameter(torch.zeros((), device=context.device))
        holder = nn.Module()
        holder.model, holder.token = self._model, self._token
        self.passes, self.summing = Sums(context, holder, only=[self._token]), self._held_sums.sums
        parts_of(self.passes.step).observers.clear()  # A pass that updates the weights cannot run again.
        context.group.shares.keep_even()  # Each micro-batch holds a gradient.
        self.pending: set[Tensor] = set()
        self._steps = 0
        self._now: _Pass | None = None

    @property
    def is_running(self) -> bool:
        return self._now is not None

    def training_step(self, data: StepData, arguments: Sequence[Any]) -> Any:
        self._held_sums.follow()
        self._data, self._parameters, own = data, list(self._model.parameters()), list[Tally]()
        self._held: dict[int, Held] = {}
        self._copies: dict[int, dict[Tensor, Tensor]] = {}
        self._decisions: list[bool] = []
        self._kept: dict[Tensor, Tensor] = {}
        self._loss: Tensor | None = None
        self._is_checked, self._steps = checks_weights(self._steps), self._steps + 1
        weights = self._fill()
        with self._tallies.collecting(), self._once_only():
            try:
                body, asides = (
                    partial(self._pass, arguments, weights, own),
                    [self._tallies.set_aside, self._set_aside],
                )
                run_passes(self.passes.step, data.share.batch, body, asides=asides)
            finally:
                self._now = None
            self.passes.step.update()
        for parameter, gradient in self._kept.items():
            parameter.grad = gradient
        self._held, self._copies, self._kept = {}, {}, {}
        return shared_outputs(self._trainer, self._tallies, own) or None

    def backward(self, loss: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """`manual_backward`."""
        now, plugin, module = self._running(), self._trainer.precision_plugin, self._trainer.lightning_module
        earlier = take_gradients(self._parameters)
        weighted = loss if now.weight == 1 else loss * now.weight
        scaled = plugin.pre_backward(weighted, module)
        plugin.backward(scaled, module, None, *arguments, **options)
        self._held[now.number] = Held(weighted.detach(), take_gradients(self._parameters), self.summing.scale)
        self._meet()
        if now.leads:
            held, self._held = self._held, {}
            result, summed = self._held_sums(self._data.share.batch, held)
            for parameter, gradient in earlier.items():
                parameter.grad = gradient
            accumulate(summed, self._trainer.optimizers)
            self.pending.update(summed)
            self._loss = loss.new_tensor(result.loss)
            # The others go through the same motions, as clipping, on copies.
            whole = {p: p.grad for p in self._parameters if p.grad is not None}
            self._copies = {n: {p: g.clone() for p, g in whole.items()} for n in held if n != now.number}
        else:
            for parameter, gradient in self._copies.pop(now.number).items():
                parameter.grad = gradient
        now.has_summed = True
        plugin.post_backward(scaled, module)
        return loss.detach()

    def step(self, optimizer: Any, step: Callable[..., Any], closure: Callable[[], Any] | None) -> Any:
        """The leader calls `step`. Whenever that calls the closure, the others call theirs."""
        now = self._running()
        if now.is_stepping:
            return step(closure)
        if not now.has_summed and self._has_stray_gradients(optimizer):
            raise RuntimeError(_STRAY)
        with overriding(now, is_stepping=True):
            self._meet()
            return self._lead(optimizer, step, closure) if now.leads else self._follow(now, closure)

    def _lead(self, optimizer: Any, step: Callable[..., Any], closure: Callable[[], Any] | None) -> Any:
        def again() -> Any:
            self._decisions.append(True)
            self._meet()
            return None if closure() is None else self._loss  # type: ignore[misc]

        place = self._data.share.batch.step, self._trainer.optimizers.index(optimizer), len(self._decisions)
        with self.summing.updating(optimizer, *place):
            output = step(closure and again)
        self.pending.difference_update(p for group in optimizer.param_groups for p in group["params"])
        self._decisions.append(False)
        if closure is not None:
            self._meet()
        return output

    def _follow(self, now: _Pass, closure: Callable[[], Any] | None) -> None:
        while True:
            if closure is not None:
                self._meet()
            now.followed += 1
            if closure is None or not self._decisions[now.followed - 1]:
                return
            closure()

    def _has_stray_gradients(self, optimizer: Any) -> bool:
        own = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
        return any(p not in self.pending and id(p.grad) not in self._known for p in own)

    def _fill(self) -> dict[int, float]:
        """Every rank must come to the meetings, so a short batch gets copies that weigh nothing.

        Returns the weights of this process's micro-batches, whose mean over all is 1.
        """
        data, group = self._data, self._context.group
        local_batch = local_batch_of(data.share.batch)
        sizes = {part.number: data.samples(part) for part in local_batch.parts}
        numbers = share(group.position, group.size, local_batch.micro_batches)
        parts = data.share.parts
        local_batch.parts = [parts.get(n) or replace(data.share.spare(), number=n) for n in numbers]
        total = sum(group.gather("training_step", sum(sizes.values())))
        self._known = {id(p.grad) for p in self._parameters}
        return {n: sizes.get(n, 0) * local_batch.micro_batches / (total or 1) for n in numbers}

    def _pass(
        self,
        arguments: Sequence[Any],
        weights: Mapping[int, float],
        own: list[Tally],
        part: MicroBatch,
        _: bool,
    ) -> None:
        trainer, data = self._trainer, self._data
        self._now = now = _Pass(part.number, weights[part.number], part.number == min(weights))
        self._watch(now)
        with self._tallies.taking(part.number, data.samples(part)) as tally:
            micro_batch = data.micro_batch(part)
            with trainer.precision_plugin.train_step_context():
                output = trainer.lightning_module.training_step(micro_batch, *arguments)
        self._check(now)
        if not isinstance(output, Tensor | Mapping | None):
            raise TypeError("In manual optimization, training_step must return a tensor, a dict or None.")
        tally.output = detached({"loss": output} if isinstance(output, Tensor) else output)
        own += [tally] * bool(now.weight)
        gradients = take_gradients(self._parameters)
        if now.leads:
            self._kept = gradients
        self.passes.step.backward(Loss(self._token * 1, 1))

    def _meet(self) -> None:
        if local_batch_of(self._data.share.batch).micro_batches > self._context.group.size:
            self._check(now := self._running())
            dist.barrier()
            self._watch(now)

    def _mean(self, value: Any) -> Any:
        """Over the micro-batches, of a number that a scheduler gets."""
        if not isinstance(value, float | Tensor):
            return value
        self._check(now := self._running())
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (float(detached(value)), now.weight))
        self._watch(now)
        if all(number == everyone[0][0] for number, _ in everyone):
            return value
        return exact_sum(number * weight for number, weight in everyone if weight) / len(everyone)

    def _set_aside(self) -> Callable[[], None]:
        now, put_gradients_back = self._now, gradients_aside(self._parameters)

        def put_back() -> None:
            self._now = now
            put_gradients_back()

        return put_back

    def _watch(self, now: _Pass) -> None:
        """What the leader has written, another pass may only write again."""
        if not now.leads:
            now.groups = [(g, dict(g)) for each in self._trainer.optimizers for g in each.param_groups]
        if self._is_checked and not now.leads:
            now.weights = checksums(filter(is_plain_tensor, self._parameters))

    def _check(self, now: _Pass) -> None:
        for group, settings in now.groups:  # A rate that is set by hand is set once.
            group.update(settings)
        if now.weights and now.weights != checksums(filter(is_plain_tensor, self._parameters)):
            self._context.promise.note("parameter-writes", _WRITES)

    def _running(self) -> _Pass:
        assert self._now is not None
        return self._now

    @contextmanager
    def _once_only(self) -> Iterator[None]:
        def leading(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *arguments, **options: (
                method(*arguments, **options) if self._running().leads else None
            )

        def scheduling(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *arguments, **options: leading(method)(
                *map(self._mean, arguments), **{name: self._mean(each) for name, each in options.items()}
            )

        def stepping(optimizer: Any, method: Callable[..., Any]) -> Callable[..., Any]:
            def step(closure: Any = None, **options: Any) -> Any:
                return self.step(
                    optimizer, lambda own: method(*[own] * (own is not None), **options), closure
                )

            return update_wrapper(step, method)  # Schedulers look for their mark on it.

        trainer = self._trainer
        with ExitStack() as undo:
            for each in trainer.strategy._lightning_optimizers:
                counting = {
                    name: leading(getattr(each, name)) for name in ("_on_before_step", "_on_after_step")
                }
                undo.enter_context(overriding(each, **counting))
                undo.enter_context(
                    shadowing(each.optimizer, step=stepping(each.optimizer, each.optimizer.step))
                )
            for config in trainer.lr_scheduler_configs:
                undo.enter_context(shadowing(config.scheduler, step=scheduling(config.scheduler.step)))
            yield
