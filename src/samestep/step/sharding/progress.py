"""Where FSDP2 holds a pass to be. It expects one pass at a time, and has no public way to put one aside."""

from collections.abc import Callable, Iterable
from typing import Any

from samestep.step.sharding.lockstep import Unit

_USES_WEIGHTS = "FORWARD", "PRE_BACKWARD"


def set_progress_aside(units: Iterable[Unit]) -> Callable[[], None]:
    """Returns what puts it back, and gathers again what other passes have freed since."""
    held: list[tuple[Any, str, Any]] = []
    in_use: list[Unit] = []

    def swap(holder: Any, name: str, idle: Any) -> None:
        if (now := getattr(holder, name)) is not idle:
            held.append((holder, name, now))
            setattr(holder, name, idle)

    for unit in units:
        state = unit.module._get_fsdp_state()
        idle = type(state._training_state).IDLE
        swap(state._state_ctx, "iter_forward_root", None)
        swap(state._state_ctx, "post_backward_final_callback_queued", False)
        swap(state, "_training_state", idle)
        if (weights := state._fsdp_param_group) is not None:
            if weights._training_state in (type(idle)[name] for name in _USES_WEIGHTS):
                in_use.append(unit)
            swap(weights, "_training_state", idle)

    def put_back() -> None:
        for unit in in_use:
            unit.module.unshard()
        for each in held:
            setattr(*each)

    return put_back


def forget_progress(units: Iterable[Unit]) -> None:
    """After an error in a pass. Only later versions of torch have `reset_iter_state` for this."""
    set_progress_aside(units := list(units))
    for unit in units:
        weights = unit.module._get_fsdp_state()._fsdp_param_group
        if weights is not None and weights._all_gather_result is not None:  # A prefetch.
            weights.finalize_backward()
        unit.module.reshard()
