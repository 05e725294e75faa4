"""`nn.SyncBatchNorm` over all of a batch's micro-batches, on any device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from samestep.step.meet.calls import Call, Meeting
from samestep.step.meet.process_group import MicroBatchGroup


class _Moments(NamedTuple):
    """Of the whole batch, by channel."""

    values: int
    mean: Tensor
    variance: Tensor


def synchronised_forward(
    group: MicroBatchGroup, stock: Callable[..., Tensor], check_group: Callable[[Any], None]
) -> Callable[..., Tensor]:
    """torch's own takes no CPU tensor, and waits for a GPU in every layer."""

    def synchronised(layer: nn.SyncBatchNorm, inputs: Tensor) -> Tensor:
        if group.view is None:
            return stock(layer, inputs)
        if layer.process_group is not None:
            check_group(layer.process_group)
        return _normalise(group, layer, inputs)

    uncompiled: Callable[..., Tensor] = torch.compiler.disable(synchronised)

    def forward(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        return uncompiled(layer, input) if layer.training else stock(layer, input)

    return forward


def _normalise(group: MicroBatchGroup, layer: nn.SyncBatchNorm, inputs: Tensor) -> Tensor:
    assert group.view is not None
    layer._check_input_dim(inputs)
    wide, channels = torch.promote_types(inputs.dtype, torch.float32), inputs.shape[1]
    with torch.no_grad():
        if values := inputs.numel() // channels:
            own = torch.stack(torch.batch_norm_update_stats(inputs.to(wide), None, None, 0))
        else:
            own = inputs.new_zeros(2, channels, dtype=wide)
        met = group.view.meet(Call("SyncBatchNorm", (f"{channels} channels",), [own], values))
        whole: _Moments = met.once("moments", lambda: _whole(met))
        if whole.values > 1 and group.view.is_first and layer.track_running_stats:
            _track(layer, whole)
    if whole.values > 1 or layer.running_mean is None:
        output: Tensor = _Normalise.apply(inputs, layer.weight, layer.bias, whole, layer.eps, group)
        return output
    # An epoch's last batch may be one sample, which has no variance.
    running = layer.running_mean, layer.running_var
    return functional.batch_norm(inputs, *running, layer.weight, layer.bias, eps=layer.eps)


def _whole(met: Meeting) -> _Moments:
    counts, parts = [call.value for call in met.calls], torch.stack(met.tensors())
    total = sum(counts)

    def mean(rows: Tensor) -> Tensor:
        if len(set(counts)) == 1:
            return rows.mean(0)
        return torch.stack([row * (count / total) for row, count in zip(rows, counts, strict=True)]).sum(0)

    centre = mean(parts[:, 0])
    return _Moments(total, centre, mean(parts[:, 1] + (parts[:, 0] - centre).square()))


def _track(layer: Any, whole: _Moments) -> None:
    """Unseen by autograd, as in torch's kernel."""
    layer.num_batches_tracked.add_(1)
    momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    unbiased = whole.variance * (whole.values / (whole.values - 1))
    for running, new in (layer.running_mean, whole.mean), (layer.running_var, unbiased):
        running.data.lerp_(new.to(running.dtype), momentum)


class _Normalise(torch.autograd.Function):
    """Both directions use the kernels for fixed statistics. Backward then adds what flows through those."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Any, bias: Any, whole: _Moments, eps: float, group: Any
    ) -> Tensor:
        wide = whole.mean.dtype
        weight = torch.ones_like(whole.mean) if weight is None else weight.to(wide)
        context.save_for_backward(inputs, weight)
        context.whole, context.eps, context.group = whole, eps, group
        bias = None if bias is None else bias.to(wide)
        return torch.native_batch_norm(inputs, weight, bias, whole.mean, whole.variance, False, 0, eps)[0]

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (values, mean, variance) = context.saved_tensors, context.whole
        needs, inverse = context.needs_input_grad, (variance + context.eps).rsqrt()
        if inputs.numel():
            direct, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                *(gradient, inputs, weight, mean, variance, mean, inverse),
                *(False, context.eps, [needs[0], True, True]),
            )
        else:
            direct, of_weight, of_bias = gradient.clone(), torch.zeros_like(mean), torch.zeros_like(mean)
        if needs[0]:
            call = Call(
                "SyncBatchNorm's backward", (f"{len(mean)} channels",), [torch.stack([of_weight, of_bias])]
            )
            slope, offset = context.group.view.meet(call).reduced("SUM") * (weight * inverse / -values)
            # Through the statistics, each value gets slope * its normalised value + offset.
            direct += torch.native_batch_norm(inputs, slope, offset, mean, variance, False, 0, context.eps)[0]
        return (
            direct if needs[0] else None,
            of_weight if needs[1] else None,
            of_bias if needs[2] else None,
            *[None] * 3,
        )
