"""Tries small copies of an optimizer, to see whether it can update each parameter without the others."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn, optim

from samestep.runtime.rng.streams import Streams
from samestep.step.dtensors import is_sharded, local
from samestep.step.optim.objects import attributes, is_constant
from samestep.step.optim.updater import group_settings, state_of
from samestep.step.pieces import sum_dtype

_STEPS, _SIDE = 24, 6


def coupling(optimizer: optim.Optimizer) -> str | None:
    """Why its parameters cannot have different owners, or None if nothing shows that. A joint call."""
    chosen: list[Tensor] = []
    for group in optimizer.param_groups:
        by_kind: dict[int, list[Tensor]] = {}
        for parameter in filter(lambda p: p.requires_grad and p.numel(), group["params"]):
            by_kind.setdefault(min(parameter.dim(), 3), []).append(parameter)
        chosen += (parameter for alike in by_kind.values() for parameter in alike[:2])
    # With many groups, as for a decay by layer, those at the ends stand for all.
    chosen = chosen if len(chosen) <= 8 else [*chosen[:4], *chosen[-4:]]
    try:
        weights, settings = _trained(optimizer, chosen, range(len(chosen)), seed=0)
        for first in range(2):
            own = range(first, len(chosen), 2)
            alone, own_settings = _trained(optimizer, chosen, own, seed=1 + first)
            if not all(torch.equal(*(each[at].nan_to_num() for each in (alone, weights))) for at in own):
                return "its update of one parameter depends on the others or on chance"
            if own_settings != settings:
                return "it keeps numbers that depend on all parameters"
        if _trained(optimizer, chosen, (), seed=3)[1] != settings:
            return "it keeps numbers that depend on all parameters"
    except Exception as error:
        return f"a copy of it fails on some of the parameters, with {type(error).__name__}: {error!s:.120}"
    return None


def _trained(
    optimizer: optim.Optimizer, chosen: list[Tensor], own: Collection[int], seed: int
) -> tuple[list[Tensor], str]:
    """Stand-ins for the `chosen`, of which it updates its `own`, and the numbers that it keeps beside."""
    random = torch.Generator().manual_seed(0)

    def drawn(like: Tensor) -> Tensor:
        values = torch.randn([min(side, _SIDE) for side in like.shape], generator=random, device="cpu")
        return values.to(like.device, sum_dtype(like.dtype))

    small = [nn.Parameter(drawn(parameter)) for parameter in chosen]
    twin = _copy(optimizer, dict(zip(chosen, small, strict=True)))
    trained = {small[at] for at in own}
    for group in twin.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter in trained]
    with Streams(seed, small[0].device) as streams, torch.no_grad():
        for step in range(_STEPS):
            streams.key("update", step)
            for at, parameter in enumerate(small):  # Above and below any limit on their norm.
                gradient = drawn(parameter) * 10.0 ** ((step + at) % 7 - 4)
                parameter.grad = gradient if parameter in trained else None
            twin.step()
    others = {
        name: value for name, value in attributes(twin).items() if name not in ("state", "param_groups")
    }
    kept = [*map(group_settings, twin.param_groups), others, state_of(twin)]
    numbers = [{k: v for k, v in each.items() if isinstance(k, str) and _is_number(v)} for each in kept]
    return [parameter.detach() for parameter in small], repr(numbers)


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else is_constant(value)


def _copy(optimizer: optim.Optimizer, stand_ins: dict[Tensor, nn.Parameter]) -> Any:
    """It leaves out hooks, and a scheduler's wrapper of `step`, which would reach the real one."""
    twin = object.__new__(type(optimizer))
    memo: dict[int, Any] = {id(optimizer): twin}
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        small = memo[id(parameter)] = stand_ins.get(parameter, nn.Parameter(torch.empty(0)))
        for value in state_of(optimizer).get(parameter, {}).values():
            if is_sharded(value) or (isinstance(value, Tensor) and value.shape == parameter.shape):
                memo[id(value)] = local(value).new_zeros(small.shape, dtype=sum_dtype(value.dtype))
    own = {name: value for name, value in attributes(optimizer).items() if name != "step"}
    twin.__dict__.update(copy.deepcopy(own, memo))
    twin.__dict__.update({name: {} for name in vars(optimizer) if name.endswith("_hooks")})
    return twin
