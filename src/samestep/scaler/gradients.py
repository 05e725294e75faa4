"""Unscales the gradients that this process holds, and looks for inf and NaN in the same pass."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


@torch.no_grad()
def unscale(parameters: Iterable[Tensor], scale: float) -> list[Tensor]:
    """Returns a flag for each device and dtype, non-zero after an overflow. It waits for no device."""
    by_kind: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        name = "main_grad"
        if (gradient := getattr(parameter, name, None)) is None:
            name, gradient = "grad", parameter.grad
            if gradient is None:
                continue
        if type(gradient) is not Tensor or gradient.is_sparse:
            gradient = _local_values(parameter, name)
        by_kind[gradient.device, gradient.dtype].append(gradient)

    flags = []
    for (device, dtype), gradients in by_kind.items():
        if dtype.is_complex:
            gradients = [torch.view_as_real(gradient) for gradient in gradients]
        flags.append(_multiply_and_check(gradients, 1 / scale, device))
        if scale < 1:
            # The kernel checks before it multiplies, and here multiplying can overflow.
            flags.append(_multiply_and_check(gradients, 1.0, device))
    return flags


def _multiply_and_check(gradients: list[Tensor], factor: float, device: torch.device) -> Tensor:
    if gradients[0].dtype == torch.bfloat16 and device.type != "cpu":
        return _multiply_and_check_apart(gradients, factor)
    flag = torch.zeros((), dtype=torch.float32, device=device)
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, flag, torch.full_like(flag, factor))
    return flag


def _multiply_and_check_apart(gradients: list[Tensor], factor: float) -> Tensor:
    """For bf16, which CUDA's fused kernel does not take."""
    torch._foreach_mul_(gradients, factor)
    filled = [gradient for gradient in gradients if gradient.numel()] or [gradients[0].new_zeros(1)]
    return ~torch.stack(torch._foreach_norm(filled, float("inf"))).isfinite().all()


def _local_values(parameter: Tensor, name: str) -> Tensor:
    """This process's part of a gradient, as a plain tensor. Sums come first, since a sum can overflow."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.tensor import DTensor, Replicate

    gradient: Tensor = getattr(parameter, name)
    if gradient.is_sparse:
        setattr(parameter, name, gradient := gradient.coalesce())
        return gradient._values()
    if isinstance(gradient, DTensor):
        if any(placement.is_partial() for placement in gradient.placements):
            summed = [Replicate() if p.is_partial() else p for p in gradient.placements]
            setattr(parameter, name, gradient := gradient.redistribute(placements=summed))
        gradient = gradient.to_local()
    return gradient.wait() if isinstance(gradient, AsyncCollectiveTensor) else gradient
