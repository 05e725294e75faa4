"""Running statistics, such as BatchNorm's, over the whole batch.

Each pass updates them from its micro-batch. From that update follow the micro-batch's mean and variance, and
from their sums, in the order of the gradient's tree, the update that one pass over the batch would make.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.runtime.run import Context
from samestep.step.exchange.small_sums import Holdings, SmallSums
from samestep.step.passes.buffers import Buffers, Place, is_torchs
from samestep.step.passes.hooks import PassHooks

_MEAN, _VARIANCE, _BATCHES = "running_mean", "running_var", "num_batches_tracked"
_AVERAGES = tuple(f"running_{word}" for word in ("mean", "var", "std", "avg", "average", "cent", "cov"))
# Stands for a call's number, in the sums of buffers that are only averaged.
_AVERAGED = -1


class Statistics:
    """Lives as long as its Step.

    Another module's `running_mean`, `running_var` or the like gets the mean over the samples.

    Attributes:
        has_layers: Some module has such buffers.
    """

    def __init__(self, context: Context, buffers: Buffers) -> None:
        self._context, self._buffers = context, buffers
        self._dtype = torch.float32 if context.device.type == "mps" else torch.float64
        self._known: dict[str, nn.Module] | None = None
        # For each layer and each of its calls in this pass: the values in a channel, and its statistics.
        self._calls: dict[str, list[tuple[int, tuple[Tensor, Tensor] | None]]] = {}
        self._spread: dict[tuple[object, ...], Tensor] = {}

    def begin(self, micro_batches: int, start: Mapping[Place, Tensor]) -> None:
        if self._known is not self._buffers.modules:
            self._find_layers()
        self._start, self._sums = start, SmallSums(self._context.group, self._context.device, micro_batches)
        self._flat_start: dict[str, Tensor] = {}
        self._layers: dict[str, list[str]] = {}
        self._averaged: dict[str, list[Place]] = {}
        for name, module in self._candidates.items() if micro_batches > 1 else ():
            # A module outside the model has sums of its own, since some processes may not reach it.
            family = "" if name in self._buffers.own else name
            if isinstance(module, _BatchNorm):
                if all((name, key) in start for key in (_MEAN, _VARIANCE, _BATCHES)):
                    self._layers.setdefault(family, []).append(name)
            elif module.training:
                places = [(name, key) for key in _running(module) if (name, key) in start]
                self._averaged.setdefault(family, []).extend(places)

    def synced(self) -> str | None:
        """A SyncBatchNorm that would talk to the other processes."""
        return next((name or "The model" for name, module in self._synced if module.training), None)

    @contextmanager
    def following(self, *, spares_single: bool) -> Iterator[None]:
        """Encloses passes. With `spares_single`, a layer that gets one value uses its running statistics."""
        with self._hooks, ExitStack() as single:
            for module in self._candidates.values() if spares_single else ():
                if isinstance(module, _BatchNorm) and module.training and module.running_mean is not None:
                    single.enter_context(module.register_forward_pre_hook(_freeze_for_one_value))
                    single.enter_context(module.register_forward_hook(_thaw, always_call=True))
            yield

    def begin_pass(self) -> None:
        for calls in self._calls.values():
            calls.clear()

    def set_aside(self) -> Callable[[], None]:
        """Returns what puts the running pass's notes back."""
        own = {name: list(calls) for name, calls in self._calls.items()}

        def put_back() -> None:
            for name, calls in own.items():
                self._calls[name][:] = calls

        return put_back

    def add(self, number: int, samples: int) -> None:
        """Take what the pass's forward has written."""
        sums: dict[Any, Tensor] = {}
        for family, names in self._layers.items():
            for call, values in enumerate(self._moments(names)):
                sums[family, call] = values
        for family, places in self._averaged.items():
            if all(self._now(place).shape == self._start[place].shape for place in places) and places:
                values = self._flat(list(map(self._now, places)))
                sums[family, _AVERAGED] = torch.cat([values, values.new_ones(1)]) * samples
        if sums:
            self._sums.add(number, sums)

    def holdings(self) -> Holdings:
        return self._sums.holdings()

    def combined(self, everyone: Sequence[Holdings], kept: Mapping[Place, Tensor]) -> dict[Place, Tensor]:
        """On rank 0, what replaces micro-batch 0's results in `kept`. A joint call."""
        totals = self._sums.total(everyone)
        results: dict[Place, Tensor] = {}
        for family, names in self._layers.items():
            calls = [totals[key] for key in sorted(totals) if key[0] == family and key[1] != _AVERAGED]
            if calls and all((name, _MEAN) in kept for name in names):
                results |= self._updated(names, calls, kept)
        for family, places in self._averaged.items():
            if (total := totals.get((family, _AVERAGED))) is not None and all(p in kept for p in places):
                results |= _split(total[:-1] / total[-1], places, kept)
        return results

    def end(self) -> None:
        self._start = {}
        self.begin_pass()

    def _find_layers(self) -> None:
        self._known, self._hooks = self._buffers.modules, PassHooks()
        modules = {name: m for name, m in self._known.items() if name not in self._buffers.others}
        self._synced = [(name, m) for name, m in modules.items() if isinstance(m, nn.SyncBatchNorm)]
        self._candidates = {
            name: module
            for name, module in modules.items()
            if _running(module) and "Frozen" not in type(module).__name__  # Which only saves the work.
            if not isinstance(module, nn.SyncBatchNorm)  # Each of its updates spans all processes already.
        }
        self.has_layers = bool(self._candidates)
        self._calls = {name: [] for name, m in self._candidates.items() if isinstance(m, _BatchNorm)}
        self._subclasses = {name for name in self._calls if not is_torchs(modules[name])}
        for name, calls in self._calls.items():
            self._hooks.add(modules[name].register_forward_pre_hook(partial(_note_call, calls)))

    def _moments(self, names: list[str]) -> Iterator[Tensor]:
        """For each call, three rows: the values in a channel, their sum, and the sum of their squares."""
        calls = [self._calls[name] for name in names]
        if not (most := max(map(len, calls))):
            return
        last = [(self._now((name, _MEAN)), self._now((name, _VARIANCE))) for name in names]
        before, has_run = self._at_start(names), self._has_run(names)
        for call in range(most):
            following = (own[call + 1][1] if call + 1 < len(own) else None for own in calls)
            after = self._pair([pair or final for pair, final in zip(following, last, strict=True)])
            momenta = self._momenta(names, call)
            counts = [
                own[call][0] if call < len(own) and m else 0 for own, m in zip(calls, momenta, strict=True)
            ]
            count = self._by_channel(names, counts)
            count = count if has_run is None else count * has_run
            mean, variance = before.addcdiv(
                after - before, self._by_channel(names, [m or 1 for m in momenta])
            )
            total = count * mean
            yield torch.stack([count, total, (total * mean).addcmul_(count - 1, variance)])
            before = after

    def _has_run(self, names: list[str]) -> Tensor | None:
        """By channel, unless all layers are torch's own. A subclass may be frozen in a way of its own."""
        if self._subclasses.isdisjoint(names):
            return None
        now, then = (
            self._flat([held((n, _BATCHES)) for n in names]) for held in (self._now, self._start.__getitem__)
        )
        return (now != then)[self._by_channel(names, range(len(names)), torch.int64)]

    def _updated(
        self, names: list[str], calls: list[Tensor], kept: Mapping[Place, Tensor]
    ) -> dict[Place, Tensor]:
        running = self._at_start(names)
        for call, (count, total, squares) in enumerate(calls):
            mean, momentum = total / count, self._by_channel(names, self._momenta(names, call))
            batch = torch.stack([mean, squares.addcmul(total, mean, value=-1).div_(count - 1).clamp_(min=0)])
            running = torch.where(count > 0, running.lerp(batch, momentum), running)
        places = [(name, key) for key in (_MEAN, _VARIANCE) for name in names]
        updates = torch.stack([count for count, _, _ in calls]).count_nonzero(0)
        running = torch.where(updates > 0, running, self._flat([kept[place] for place in places]).view(2, -1))
        # Micro-batch 0 may have left out a layer that others ran.
        counters = [(name, _BATCHES) for name in names]
        starts = accumulate([len(self._start[name, _MEAN]) for name in names[:-1]], initial=0)
        by_layer = torch.stack([updates[start] for start in starts])  # A list as index waits for the device.
        counted = self._flat([self._start[place] for place in counters]) + by_layer
        batches = torch.maximum(counted, self._flat([kept[place] for place in counters]))
        return _split(running.view(-1) + 0.0, places, kept) | _split(batches, counters, kept)

    def _at_start(self, names: list[str]) -> Tensor:
        if names[0] not in self._flat_start:
            pairs = [(self._start[name, _MEAN], self._start[name, _VARIANCE]) for name in names]
            self._flat_start[names[0]] = self._pair(pairs)
        return self._flat_start[names[0]]

    def _momenta(self, names: list[str], call: int) -> list[float]:
        momenta: list[Any] = [self._buffers.modules[name].momentum for name in names]
        return [
            1 / (int(self._start[name, _BATCHES]) + call + 1) if momentum is None else momentum
            for name, momentum in zip(names, momenta, strict=True)
        ]

    def _by_channel(
        self, names: list[str], values: Sequence[Any], dtype: torch.dtype | None = None
    ) -> Tensor:
        """Kept, since sending numbers to a device waits for it."""
        sizes = [len(self._start[name, _MEAN]) for name in names]
        if (key := (*values, *sizes, dtype)) not in self._spread:
            if len(self._spread) > 64:
                self._spread.clear()
            numbers = torch.tensor(values, dtype=dtype or self._dtype, device="cpu")
            self._spread[key] = numbers.repeat_interleave(torch.tensor(sizes, device="cpu")).to(
                self._context.device
            )
        return self._spread[key]

    def _now(self, place: Place) -> Tensor:
        tensor: Any = self._buffers.modules[place[0]]._buffers[place[1]]
        return tensor  # type: ignore[no-any-return]

    def _pair(self, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
        return self._flat([pair[0] for pair in pairs] + [pair[1] for pair in pairs]).view(2, -1)

    def _flat(self, tensors: list[Tensor]) -> Tensor:
        flat = torch.cat([tensor if tensor.dim() == 1 else tensor.reshape(-1) for tensor in tensors])
        return flat.detach().to(self._context.device, self._dtype)


def is_running_statistic(key: str, tensor: Tensor | None) -> bool:
    return key.startswith(_AVERAGES) and tensor is not None and tensor.is_floating_point()


def _running(module: nn.Module) -> list[str]:
    return [key for key, tensor in module._buffers.items() if is_running_statistic(key, tensor)]


def _split(flat: Tensor, places: list[Place], like: Mapping[Place, Tensor]) -> dict[Place, Tensor]:
    """Each in the form of its like, after one conversion for all of a kind."""
    sizes, kinds = (
        [like[place].numel() for place in places],
        {(like[p].device, like[p].dtype) for p in places},
    )
    parts = {kind: flat.to(*kind).split(sizes) for kind in kinds}
    found = {}
    for at, place in enumerate(places):
        part = parts[like[place].device, like[place].dtype][at]
        part = part.view(like[place].shape)
        found[place] = (
            part if part.stride() == like[place].stride() else torch.empty_like(like[place]).copy_(part)
        )
    return found


def _values_in_a_channel(inputs: Any) -> int:
    values = inputs[0] if inputs else None
    return values.numel() // max(values.shape[1], 1) if isinstance(values, Tensor) and values.dim() > 1 else 0


def _note_call(calls: list[Any], module: Any, inputs: Any) -> None:
    if module.training and module.running_mean is not None and (count := _values_in_a_channel(inputs)) > 1:
        calls.append((count, (module.running_mean.clone(), module.running_var.clone()) if calls else None))


def _freeze_for_one_value(module: nn.Module, inputs: Any) -> None:
    if module.training and _values_in_a_channel(inputs) == 1:
        vars(module).update(training=False, _samestep_frozen=True)


def _thaw(module: nn.Module, *_: object) -> None:
    if vars(module).pop("_samestep_frozen", False):
        module.training = True
