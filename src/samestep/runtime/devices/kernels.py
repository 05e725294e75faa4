"""Deterministic forms of the GPU kernels that PyTorch refuses in its deterministic mode.

They are registered below autograd, so graphs, autocast and activation checkpoints are as before.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_NONE, _MEAN = 0, 1
_aten = torch.ops.aten


class _Taps(NamedTuple):
    """A linear map along one axis: each of the `outputs` takes one of the `inputs`, times its weight."""

    outputs: Tensor
    inputs: Tensor
    weights: Tensor


@contextmanager
def deterministic_kernels(key: str) -> Iterator[None]:
    """`key` is a device's name in the dispatcher, such as "CUDA"."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, form in _FORMS.items():
            kernel = partial(_choose, form, torch.library.get_kernel(f"aten::{name}", key))
            library.impl(name, kernel, key, with_keyset=True)
    try:
        yield
    finally:
        del library  # Which puts PyTorch's back.


def _choose(form: Callable[..., Any], stock: Any, keys: Any, *arguments: Any) -> Any:
    result = form(*arguments) if torch.are_deterministic_algorithms_enabled() else None
    return stock.call_boxed(keys, *arguments) if result is None else result


def _pixel_loss(
    scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor] | None:
    """Only the sum over the pixels is at fault."""
    if reduction == _NONE:
        return None
    wide, kept = _wide(scores), target != ignored
    total = _aten.nll_loss2d_forward(scores, target, weight, _NONE, ignored)[0].sum(dtype=wide)
    count = (kept if weight is None else weight[target * kept].where(kept, 0)).sum().to(wide)
    return (total / count if reduction == _MEAN else total).to(scores.dtype), count.to(scores.dtype)


def _max_pool_backward(axes: int, gradient: Tensor, inputs: Tensor, places: Tensor) -> Tensor:
    total = torch.zeros(inputs.shape, dtype=_wide(inputs), device=inputs.device)
    total.flatten(-axes).scatter_add_(-1, places.flatten(-axes), gradient.flatten(-axes).to(total.dtype))
    return _laid_out_like(inputs, total)


def _average_pool_backward(axes: int, gradient: Tensor, inputs: Tensor) -> Tensor:
    return _laid_out_like(inputs, _spread(gradient, inputs.shape, _averaging, [()] * axes))


def _reflection_backward(gradient: Tensor, inputs: Tensor, padding: Sequence[int]) -> Tensor:
    before = [(amount,) for amount in padding[-2::-2]]
    return _laid_out_like(inputs, _spread(gradient, inputs.shape, _reflecting, before))


def _resize_backward(
    resize: Any, gradient: Tensor, _: object, shape: Sequence[int], aligned: bool, *scales: float | None
) -> Tensor:
    across = 1 if gradient.shape[-2:] == tuple(shape[-2:]) else 2
    options = [(resize, aligned, scale, across, gradient.device) for scale in (*scales, None, None)[:2]]
    return _spread(gradient, shape, _resizing, options).to(gradient.dtype)


def _spread(
    gradient: Tensor, shape: Sequence[int], make: Callable[..., _Taps], options: Sequence[tuple[Any, ...]]
) -> Tensor:
    """The backward of a map that acts on each of the last axes by itself, with those `options`."""
    total = gradient.to(_wide(gradient))
    for axis, own in enumerate(options, total.dim() - len(options)):
        taps = _on_device(total.device, total.dtype, make, shape[axis], total.shape[axis], *own)
        parts = total.index_select(axis, taps.outputs)
        parts *= taps.weights.view(-1, *[1] * (total.dim() - 1 - axis))
        total = total.new_zeros(*total.shape[:axis], shape[axis], *total.shape[axis + 1 :])
        total.index_add_(axis, taps.inputs, parts)
    return total


@lru_cache(256)
def _on_device(device: torch.device, dtype: torch.dtype, make: Callable[..., _Taps], *options: Any) -> _Taps:
    with torch.device("cpu"):
        outputs, inputs, weights = make(*options)
    return _Taps(outputs.to(device), inputs.to(device), weights.to(device, dtype))


def _averaging(size: int, new_size: int) -> _Taps:
    starts = torch.arange(new_size) * size // new_size
    widths = -(-torch.arange(1, new_size + 1) * size // new_size) - starts
    outputs = torch.repeat_interleave(widths)
    inputs = torch.arange(len(outputs)) + (starts + widths - widths.cumsum(0))[outputs]
    return _Taps(outputs, inputs, 1 / widths[outputs].double())


def _reflecting(size: int, new_size: int, before: int) -> _Taps:
    places = torch.arange(size, dtype=torch.float64)[None]
    inputs = functional.pad(places, (before, new_size - size - before), "reflect")[0].long()
    return _Taps(torch.arange(new_size), inputs, torch.ones(new_size))


def _resizing(
    size: int,
    new_size: int,
    resize: Any,
    aligned: bool,
    scale: float | None,
    across: int,
    device: torch.device,
) -> _Taps:
    """Read off the device's forward kernel, from one impulse for each input.

    Some kernels only copy where no size changes, so the other axis grows `across` if the real call resizes.
    """
    impulses = torch.eye(size, dtype=torch.float64, device=device).view(1, size, 1, size)
    responses = resize(impulses, [across, new_size], aligned, None, scale)[0, :, 0]
    inputs, outputs = responses.nonzero(as_tuple=True)
    return _Taps(outputs, inputs, responses[inputs, outputs])


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _laid_out_like(inputs: Tensor, gradient: Tensor) -> Tensor:
    """As PyTorch's is, which compiled code relies on."""
    is_last = inputs.is_contiguous(memory_format=torch.channels_last) and not inputs.is_contiguous()
    return gradient.to(
        inputs.dtype, memory_format=torch.channels_last if is_last else torch.contiguous_format
    )


_FORMS: dict[str, Callable[..., Any]] = {
    "nll_loss2d_forward": _pixel_loss,
    **{f"adaptive_max_pool{axes}d_backward": partial(_max_pool_backward, axes) for axes in (2, 3)},
    **{f"_adaptive_avg_pool{axes}d_backward": partial(_average_pool_backward, axes) for axes in (2, 3)},
    **{f"reflection_pad{axes}d_backward": _reflection_backward for axes in (1, 3)},
    **{
        f"{name}_backward": partial(_resize_backward, getattr(_aten, name))
        for name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa")
    },
}
