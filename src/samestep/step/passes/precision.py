"""Autocast, and the weight that each micro-batch's loss gets before backward."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from samestep.arguments import one_of
from samestep.step.losses.loss import Roots, Term, counts_nothing, read_later
from samestep.step.pieces import sum_dtype

_AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name = one_of("precision", name, _AUTOCAST_DTYPES)
        self._device, self.dtype = device, _AUTOCAST_DTYPES[name]

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self.dtype is None else torch.autocast(self._device.type, self.dtype)


def roots_in_meeting(loss: Term, scale: float, samples: int, counted: float | None) -> Roots | None:
    """As `roots_for`, where gradients flow between micro-batches, and so must all be in one unit.

    One that counts nothing still runs backward, for the others. With fp16, `counted` is the batch's count.
    """
    if not (isinstance(loss.value, Tensor) and loss.value.requires_grad):
        return None
    value, unit = loss.value.to(sum_dtype(loss.value.dtype)), samples if loss.is_mean else 1
    weight = scale * (loss.count if loss.is_mean else loss.count > 0) / (counted or unit)
    seed = weight.to(value) if isinstance(weight, Tensor) else torch.full_like(value, weight)
    return Roots([value], [seed], counted / unit if counted else None)


def roots_for(
    loss: Term, scale: float, own_samples: int, samples: int, micro_batches: int, *, narrow: bool
) -> Roots | None:
    """Means are weighted by their count over the batch's `samples`. Totals wait for the global count.

    With `narrow` (fp16), a total, or a mean's weight in tokens, would overflow where a mean would not, so
    backward runs on the mean and the gradients are multiplied back in fp32.
    """
    counts = None
    on_device = isinstance(loss.count, Tensor) and not loss.count.is_cpu
    has_graph = isinstance(loss.value, Tensor) and loss.value.requires_grad
    if on_device and has_graph and not torch.is_anomaly_enabled():  # That would raise at the NaN.
        counts = read_later(loss.count)
    elif counts_nothing(loss):
        return None
    value = loss.value if loss.value.dtype == torch.float32 else loss.value.to(sum_dtype(loss.value.dtype))
    if loss.is_mean and narrow and (on_device or loss.count != own_samples):
        share = torch.as_tensor(loss.count / own_samples, dtype=value.dtype)
        return Roots([value], [torch.full_like(value, scale * own_samples / samples)], share, counts)
    if loss.is_mean and isinstance(loss.count, Tensor):
        return Roots([value], [(scale * loss.count / samples).to(value)], None, counts)
    if loss.is_mean:
        return Roots([value], [torch.full_like(value, scale * loss.count / samples)])
    if not narrow:
        return Roots([value], [torch.full_like(value, scale)], None, counts)
    count = (
        loss.count.detach().to(value.dtype) if isinstance(loss.count, Tensor) else torch.tensor(loss.count)
    )
    multiplier = torch.where(count > 0, count, 1) * micro_batches
    return Roots([value], [torch.full_like(value, scale) / multiplier], multiplier, counts)
