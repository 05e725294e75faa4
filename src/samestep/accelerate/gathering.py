"""`gather` in a training loop, where a process has its own number of micro-batches in each step.

Before its last one, a process gets back what it gave. At the last, it also gets what the others gave in the
whole step. So over a step's calls, every process sees each sample once.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from samestep.frameworks.gather import gather_nested
from samestep.nested import children, is_container, map_leaves, map_tensors, tensors_in, with_children
from samestep.runtime.run import Context

_IN_THE_LOSS = (
    "A pass trains on what accelerator.gather gave it. A process runs its micro-batches one after another, "
    "so that is not the whole batch's, and the weights would follow the number of processes. Start as many "
    "processes as micro_batches, or write the loss for samestep.Step, where micro-batches meet."
)
_DIVISIONS = (Tensor.__truediv__, Tensor.div, torch.div)


class Padding(NamedTuple):
    dim: int
    value: int
    comes_first: bool

    def alike(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not -tensors[0].dim() <= self.dim < tensors[0].dim():
            return tensors
        longest = max(tensor.shape[self.dim] for tensor in tensors)
        return [self._to(longest, tensor.movedim(self.dim, -1)).movedim(-1, self.dim) for tensor in tensors]

    def _to(self, length: int, tensor: Tensor) -> Tensor:
        lacking = length - tensor.shape[-1]
        return functional.pad(tensor, (lacking, 0) if self.comes_first else (0, lacking), value=self.value)


class StepGathers:
    """Lives for one step.

    Attributes:
        losses: Of this process's micro-batches so far.
    """

    def __init__(self, context: Context, micro_batches: int, accumulation: int, divisor: float) -> None:
        """The step's loss is the sum of its micro-batches' over `divisor`."""
        self._context, self._micro_batches = context, micro_batches
        self._accumulation, self._divisor = accumulation, divisor
        self._earlier: dict[Hashable, list[tuple[int, Any]]] = defaultdict(list)
        self._calls: Counter[Hashable] = Counter()
        self._paddings: dict[int, Padding] = {}
        self._latest_padding: Padding | None = None
        self.losses: dict[int | None, Tensor] = {}

    def parts(self, site: Hashable, number: int | None, data: Any, *, is_last: bool) -> list[Any]:
        """What the call at `site` gets, in the micro-batches' order. A filler has no `number`."""
        self._calls[site, number] += 1
        key, own = (site, self._calls[site, number]), [] if number is None else [(number, detached(data))]
        if not is_last:
            self._earlier[key] += [(n, map_tensors(part, _copied)) for n, part in own]
            return [part for _, part in own]
        if key not in self._earlier and self._is_the_loss(number, data):  # As under `if sync_gradients`.
            own = [(n, loss.expand_as(data)) for n, loss in self.losses.items() if n is not None]
        everyone = gather_nested(self._context, "accelerator.gather()", [*self._earlier.pop(key, ()), *own])
        others = [
            each
            for rank, theirs in enumerate(everyone)
            if rank != self._context.group.rank
            for each in theirs
        ]
        return [part for _, part in sorted([*own, *others], key=lambda each: each[0])]

    def pad_later(self, data: Any, padding: Padding) -> None:
        self._paddings |= dict.fromkeys(map(id, tensors_in(data)), padding)
        self._latest_padding = padding

    def padded(self, parts: list[Any], own: Any) -> list[Any]:
        """As the script has asked for the tensors of `own`, or else for the latest ones."""
        if (latest := self._latest_padding) is None:
            return parts

        def alike(column: Sequence[Tensor]) -> Any:
            padding = self._paddings.get(id(column[0]), None if column[0].dim() < 2 else latest)
            return iter(column[1:] if padding is None else padding.alike(column[1:]))

        columns = combined([own, *parts], alike)
        return [map_leaves(columns, next, lambda leaf: isinstance(leaf, Iterator)) for _ in parts]

    def marked(self, data: Any, count: int) -> Any:
        """`data` stands for so many of the step's micro-batches."""
        is_whole = self._micro_batches == self._context.group.size
        if is_whole and self._accumulation == 1:
            return data
        mark = _Mark(self._accumulation, self._divisor / count, None if is_whole else self._refuse)
        return map_leaves(data, mark.on, lambda leaf: type(leaf) is Tensor)

    def _is_the_loss(self, number: int | None, data: Any) -> bool:
        """Or so many copies of it."""
        loss = self.losses.get(number) if len(self.losses) > 1 else None
        if loss is None or type(data) is not Tensor or (data.device, data.dtype) != (loss.device, loss.dtype):
            return False
        return loss.dim() == 0 and bool((data == loss).all())

    def _refuse(self) -> None:
        self._context.promise.note("collective", _IN_THE_LOSS)


class _Mark:
    """A running loss divides by the accumulation, to add up that many calls. Here it divides by the share."""

    def __init__(self, accumulation: int, divisor: float, on_training: Callable[[], None] | None) -> None:
        self._accumulation, self._divisor, self.on_training = accumulation, divisor, on_training

    def on(self, value: Any) -> Any:
        if type(value) not in (Tensor, float) or getattr(value, "requires_grad", False):
            return value
        marked: Any = _Number(value) if type(value) is float else value.as_subclass(_Gathered)
        marked.mark = self
        return marked

    def divisor(self, given: Any) -> float | None:
        return self._divisor if type(given) is int and given == self._accumulation else None


class _Number(float):
    mark: _Mark

    def __truediv__(self, other: Any) -> Any:
        return float(self) / (self.mark.divisor(other) or other)

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


class _Gathered(Tensor):
    mark: _Mark

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(tensors_in((args, kwargs)))
        mark = next(tensor.mark for tensor in given if isinstance(tensor, cls))
        if function in _DIVISIONS and isinstance(args[0], cls) and (divisor := mark.divisor(args[1])):
            return _plain(args[0]) / divisor
        args, kwargs = map_leaves((args, kwargs or {}), _plain, lambda leaf: isinstance(leaf, cls))
        result = function(*args, **kwargs)
        if mark.on_training is not None and getattr(result, "grad_fn", None) is not None:
            mark.on_training()
        return map_leaves(result, mark.on, lambda leaf: type(leaf) in (Tensor, float))


def concatenated(parts: Sequence[Any]) -> Any:
    """Tensors row after row, and a single number as one row."""
    return combined(parts, lambda tensors: torch.cat([torch.atleast_1d(tensor) for tensor in tensors]))


def combined(parts: Sequence[Any], combine: Callable[[Sequence[Tensor]], Tensor]) -> Any:
    first = parts[0]
    if isinstance(first, Tensor):
        return combine(parts)
    if not is_container(first):
        raise TypeError(
            f"Only tensors can be gathered, in lists, tuples or dicts, and not a {type(first).__name__}."
        )
    columns = zip(*map(children, parts), strict=True)
    return with_children(first, [combined(column, combine) for column in columns])


def has_only_tensors(data: Any) -> bool:
    if isinstance(data, list | tuple | Mapping):
        return all(map(has_only_tensors, children(data)))
    return isinstance(data, Tensor)


def detached(data: Any) -> Any:
    return map_leaves(data, lambda tensor: _plain(tensor).detach(), lambda leaf: isinstance(leaf, Tensor))


def _copied(tensor: Any) -> Any:
    return tensor.clone() if isinstance(tensor, Tensor) else tensor


def _plain(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor) if isinstance(tensor, _Gathered) else tensor
