"""`Scaler`: loss scaling in which all processes skip the same steps and keep one scale."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from samestep.runtime.comm.errors import JobError
from samestep.runtime.run import active_context
from samestep.scaler.gradients import unscale
from samestep.scaler.rule import LARGEST_SCALE, SMALLEST_SCALE, ScaleRule

_VERSION = 1
# `_growth_tracker` is GradScaler's name, so that either scaler loads the other's state.
_SAVED_AS = {"clean": "_growth_tracker", "overflowed": "_backoff_tracker"}
_REQUIRED = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")
_ORDER = "Each iteration goes: scale(loss).backward(), unscale_ if you clip, step, update."


@dataclass
class _Check:
    """One optimizer's progress since the last update."""

    flags: list[Tensor]
    overflowed: bool | None = None  # Known once the processes have agreed.
    stepped: bool = False


class Scaler:
    """`torch.amp.GradScaler` for processes that hold different gradients.

    Pass it to `Step`, or call it in your own loop. There, every process calls `step` and `update`, for
    the same number of optimizers in the same order.

    Args:
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` clean steps in a row.
        backoff_factor: Multiplies the scale after `backoff_after` overflows in a row.
        growth_interval: See `growth_factor`.
        backoff_after: See `backoff_factor`.
        dynamic: False keeps the scale fixed. Overflows are still skipped.
        min_scale: The scale's floor.
        max_scale: The scale's ceiling.
        enabled: False makes every method pass through.
        group: The processes that agree on overflows in your own loop. The default is all.
    """

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        backoff_after: int = 1,
        *,
        dynamic: bool = True,
        min_scale: float | None = None,
        max_scale: float | None = None,
        enabled: bool = True,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if isinstance(init_scale, str | torch.device):
            raise TypeError(f"Scaler takes no device: it follows the gradients. Drop {str(init_scale)!r}.")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group must be a process group that this process is in, not {group!r}. "
                "From a device mesh, take mesh.get_group(name)."
            )
        self._rule = ScaleRule(
            init_scale,
            growth_factor,
            backoff_factor,
            growth_interval,
            backoff_after,
            dynamic,
            SMALLEST_SCALE if min_scale is None else min_scale,
            LARGEST_SCALE if max_scale is None else max_scale,
        )
        self._enabled, self._group = enabled, group
        self._has_scaled = False
        self._checks: dict[Optimizer, _Check] = {}
        self._unscaled: dict[int, Tensor] = {}
        self._in_flight: list[Any] = []

    def scale(self, outputs: Any) -> Any:
        """Multiply a tensor, or each tensor of an iterable, by the scale."""
        if not self._enabled:
            return outputs
        self._has_scaled = True
        self._unscaled = {}  # A backward pass follows, and brings scaled gradients again.
        if isinstance(outputs, Tensor):
            return outputs * torch.tensor(self._rule.scale, dtype=torch.float32, device="cpu")
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise TypeError(f"scale() takes a tensor or an iterable of them, not {type(outputs).__name__}.")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def wait_for(self, reduction: Any) -> None:
        """Have the next `unscale_` or `step` finish a gradient reduction first.

        Args:
            reduction: What a collective with `async_op=True` returned, a future, or a function to call.
        """
        finish = getattr(reduction, "wait", reduction)
        if not callable(finish):
            raise TypeError(
                f"wait_for takes something with wait(), or a function, not {type(reduction).__name__}. "
                "Start the collective with async_op=True."
            )
        self._in_flight.append(finish)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, in place, so that you can clip them."""
        in_flight, self._in_flight = self._in_flight, []
        for finish in in_flight:
            finish()
        if not self._enabled:
            return
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"The scaler needs an optimizer, not {type(optimizer).__name__}.")
        if optimizer in self._checks:
            earlier = "step()" if self._checks[optimizer].stepped else "unscale_()"
            raise RuntimeError(
                f"{earlier} has already been called on this optimizer since update(). {_ORDER}"
            )
        if not dist.is_initialized():
            _require_scaling(self._has_scaled)
        parameters = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        # What an earlier optimizer has too is only checked.
        shared = [parameters.pop(key) for key in parameters.keys() & self._unscaled.keys()]
        flags = unscale(parameters.values(), self._rule.scale) + unscale(shared, 1.0)
        self._unscaled.update(parameters)
        self._checks[optimizer] = _Check(flags)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale, unless that is done, and step the optimizer, unless it overflowed on any process."""
        if self._enabled and ("closure" in kwargs or any(map(callable, args))):
            raise RuntimeError("The scaler cannot step with a closure, whose gradients it would not see.")
        if optimizer not in self._checks or self._checks[optimizer].stepped:
            self.unscale_(optimizer)
        if self._enabled:
            check = self._checks[optimizer]
            check.stepped = True
            if self._overflowed(check):
                return None
        return optimizer.step(*args, **kwargs)

    def overflowed(self, optimizer: Optimizer) -> bool:
        """Whether any process found inf or NaN. Every process asks, after `unscale_` or `step`."""
        if self._enabled and optimizer not in self._checks:
            raise RuntimeError("overflowed() belongs after unscale_() or step(), and before update().")
        return self._enabled and self._overflowed(self._checks[optimizer])

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the iteration. An overflow in any optimizer counts. `new_scale` sets the scale instead."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._rule = replace(self._rule, scale=float(new_scale))
        elif not self._checks:
            raise RuntimeError(f"update() has no step() before it. {_ORDER}")
        else:
            # A list, since each answer may be a joint call.
            self._rule = self._rule.after(any([self._overflowed(check) for check in self._checks.values()]))  # noqa: C419
        self._checks, self._unscaled = {}, {}

    def get_scale(self) -> float:
        """The current scale, or 1 if disabled. It does not wait for the device."""
        return self._rule.scale if self._enabled else 1.0

    def is_enabled(self) -> bool:
        return self._enabled

    def get_growth_factor(self) -> float:
        return self._rule.growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._rule = replace(self._rule, growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        return self._rule.backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._rule = replace(self._rule, backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        return self._rule.growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._rule = replace(self._rule, growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and both counters. Empty if disabled."""
        state = {_SAVED_AS.get(name, name): value for name, value in asdict(self._rule).items()}
        return {"version": _VERSION, **state} if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from this class's state, or from `GradScaler`'s, which leaves our extra settings alone."""
        if not self._enabled:
            return
        if missing := [name for name in _REQUIRED if name not in state_dict]:
            raise ValueError(
                f"The scaler's state lacks {', '.join(missing)}. It must come from an enabled Scaler or "
                "GradScaler."
            )
        if state_dict.get("version", _VERSION) != _VERSION:
            raise ValueError(f"The scaler's state has version {state_dict['version']!r}. Upgrade samestep.")
        current = asdict(replace(self._rule, overflowed=0))
        self._rule = ScaleRule(
            **{name: state_dict.get(_SAVED_AS.get(name, name), value) for name, value in current.items()}
        )

    def _overflowed(self, check: _Check) -> bool:
        if check.overflowed is None:
            scale = self._rule.scale
            own = [any(check.flags), self._has_scaled, scale, -scale]
            overflowed, has_scaled, highest, negated_lowest = self._largest_everywhere(own)
            _require_scaling(bool(has_scaled))  # In a pipeline, only the last stage has a loss to scale.
            if highest != -negated_lowest:
                raise JobError(
                    f"The processes' scales differ, from {-negated_lowest:g} to {highest:g}. Build the same "
                    "Scaler on every process, load its state on all, and call update() on all."
                )
            check.overflowed = bool(overflowed)
        return check.overflowed

    def _largest_everywhere(self, values: list[float]) -> list[float]:
        if self._group is None and (context := active_context()) is not None:
            return [
                max(column) for column in zip(*context.group.gather("scaler.step()", values), strict=True)
            ]
        if not dist.is_initialized():
            return values
        on_cpu = "cpu:" in dist.get_backend_config(self._group)
        device = "cpu" if on_cpu else torch.accelerator.current_accelerator()
        largest = torch.tensor(values, dtype=torch.float32, device=device)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self._group)
        return largest.tolist()


def _require_scaling(has_scaled: bool) -> None:
    if not has_scaled:
        raise RuntimeError(f"No loss has been scaled, so the gradients must not be unscaled. {_ORDER}")


def advance(scaler: Scaler, *, overflowed: bool) -> None:
    """`update` for a `Step`, which decides on summed gradients, so that its processes already agree."""
    scaler._rule = scaler._rule.after(overflowed)
