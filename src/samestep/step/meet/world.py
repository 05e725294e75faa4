"""Puts the micro-batches' group in the default group's place, while a pass runs.

Scripts and libraries keep the real group from before the pass, as in `group=dist.group.WORLD`. So it stays
the default, and its methods lead here. Only where there is none does the other stand in.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d

from samestep.overrides import overriding
from samestep.runtime.comm.collectives import moving_methods
from samestep.runtime.promise import PromiseError
from samestep.runtime.run import Context
from samestep.step.meet.batch_norm import synchronised_forward
from samestep.step.meet.calls import site
from samestep.step.meet.process_group import NAME, MicroBatchGroup

_OF_THE_GROUP = ("rank", "size", "barrier", "monitored_barrier")
_world: Any = c10d._world
_UNSUPPORTED = (
    "A pass {}. In a pass each micro-batch is a rank of the default group, which takes all_reduce, "
    "all_gather, broadcast, reduce, reduce_scatter, gather, scatter, all_to_all and barrier."
)
_SUBGROUP = (
    "A pass calls a collective on another group than the default one, {}. That group is of processes, so the "
    "weights would follow their number. Use the default group, in which each micro-batch is a rank."
)
_of_runs: dict[int, "World"] = {}


class World:
    """One for a run. In its `with` block, `group.view` decides what `torch.distributed` shows."""

    def __init__(self, context: Context) -> None:
        self._context, self.group = context, MicroBatchGroup(_refuse)
        self._backend, self._store = dist.get_default_backend_for_device(context.device), dist.HashStore()
        self._earlier: list[tuple[Any, tuple[Any, ...]]] = []
        self._config = f"{context.device.type}:{self._backend}"
        self._tables: list[Any] = [
            getattr(_world, name) for name in ("pg_map", "pg_backend_config", "pg_group_ranks")
        ]
        stock = vars(dist.ProcessGroup)
        methods = {name: self._redirected(name) for name in (*_OF_THE_GROUP, *moving_methods())}
        methods["group_name"] = property(self._name_of(stock["group_name"].fget))  # type: ignore[assignment]
        for name, method in methods.items():
            context.cleanup.callback(setattr, dist.ProcessGroup, name, stock[name])
            setattr(dist.ProcessGroup, name, method)
        forward = synchronised_forward(self.group, nn.SyncBatchNorm.forward, self.check_group)
        context.cleanup.enter_context(overriding(nn.SyncBatchNorm, forward=forward))
        # Functional collectives, and so compiled ones, find a group by its name.
        c10d._unregister_process_group(NAME)
        c10d._register_process_group(NAME, self.group)
        context.cleanup.callback(c10d._unregister_process_group, NAME)

    @staticmethod
    def of(context: Context) -> "World":
        if id(context) not in _of_runs:
            _of_runs[id(context)] = World(context)
            context.cleanup.callback(_of_runs.pop, id(context))
        return _of_runs[id(context)]

    @staticmethod
    def shows_a_pass(context: Context) -> bool:
        return id(context) in _of_runs and _of_runs[id(context)].group.view is not None

    def show(self, size: int) -> None:
        """Until `hide`. The backend's name is the device's under any launcher, since code branches on it."""
        real = _world.default_pg
        shown = _world.default_pg = self.group if real is None else real
        backends, configs, ranks = self._tables
        before = backends.get(shown), configs.get(shown), ranks.get(shown)
        self._earlier.append((real, before))
        backends[shown] = self._backend, self._store if before[0] is None else before[0][1]
        configs[shown], ranks[shown] = self._config, _ranks(size)

    def hide(self) -> None:
        (real, before), (backends, configs, ranks) = self._earlier.pop(), self._tables
        if real is None:
            _world.default_pg = None
            del backends[self.group], configs[self.group], ranks[self.group]
        elif real in backends:  # Unless the script has destroyed it.
            backends[real], configs[real], ranks[real] = before

    def check_group(self, group: Any) -> None:
        """In a pass."""
        if group is not dist.group.WORLD and not self._context.group.backends.has(group):
            self._context.promise.refuse("collective", _SUBGROUP.format(site()))

    def _redirected(self, name: str) -> Callable[..., Any]:
        stock, group = getattr(dist.ProcessGroup, name), self.group
        ours = getattr(group, name) if name in vars(MicroBatchGroup) else None

        def call(real: Any, *arguments: Any, **options: Any) -> Any:
            if group.view is not None:
                if real is dist.group.WORLD:
                    return ours(*arguments, **options) if ours else _refuse(f"calls {name} {site()}")
                if name not in ("rank", "size"):
                    self.check_group(real)
            return stock(real, *arguments, **options)

        return torch.compiler.disable(call)  # type: ignore[no-any-return]

    def _name_of(self, stock: Callable[[Any], str]) -> Callable[[Any], str]:
        return lambda real: NAME if self.group.view is not None and real is dist.group.WORLD else stock(real)


@cache
def _ranks(size: int) -> dict[int, int]:
    return {rank: rank for rank in range(size)}


def _refuse(what: str) -> NoReturn:
    """No waiver could make it work."""
    refusal = PromiseError(f"[collective] {_UNSUPPORTED.format(what)}")
    refusal.causes = ("collective",)
    raise refusal
