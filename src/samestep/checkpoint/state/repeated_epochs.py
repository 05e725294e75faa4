"""Takes back what a resumed script does in epochs that the run has behind it, such as `scheduler.step()`."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, optim

from samestep.loading.fetch.digests import digest_of
from samestep.loading.loader import Loader, changes_of, epoch_loop_of
from samestep.loading.resume.epoch_loop import Reentry
from samestep.nested import map_tensors
from samestep.runtime.rng.streams import global_states, restore_global_states
from samestep.runtime.run import require_context
from samestep.step.step import Step
from samestep.step.validation import as_list

# A larger state is only compared.
_MOST_BYTES = 16 * 2**20


class _Kept(NamedTuple):
    read: Callable[[], Any]
    load: Callable[[Any], None]
    state: Any
    # A script may work it out from the epoch, which does no harm twice.
    is_assigned: bool = False

    def has_changed(self) -> bool:
        return digest_of(self.read()) != digest_of(self.state)

    def put_back(self) -> None:
        if self.has_changed():
            self.load(copy.deepcopy(self.state))


class RepeatedEpochs:
    """Built right after a resume. Where the script is back at its checkpoint, so are the objects."""

    def __init__(self, loaders: Iterable[Loader], objects: Mapping[str, Any]) -> None:
        self._context = context = require_context("Checkpoints")
        self._loops = [epoch_loop_of(loader) for loader in loaders]
        steps = {name: item for name, item in objects.items() if isinstance(item, Step)}
        listed = {name: item for name, item in objects.items() if not isinstance(item, Step | Loader)}
        optimizers = [each for step in steps.values() for each in as_list(step.optimizer)]
        optimizers += [item for item in listed.values() if isinstance(item, optim.Optimizer)]
        schedulers = [each for step in steps.values() for each in as_list(step.scheduler)]
        schedulers += [
            item for item in listed.values() if hasattr(item, "optimizer") and hasattr(item, "step")
        ]
        self._steps, self._updates = list(steps.values()), [step.updates for step in steps.values()]
        self._optimizers: list[Any] = optimizers
        self._schedules = [_keep(each.state_dict, each.load_state_dict) for each in schedulers]
        self._rates = [
            _keep(partial(_rates, each), partial(_put_rates, each), is_assigned=not schedulers)
            for each in optimizers
        ]
        self._settings = [
            _keep(changes.values, changes.put_back, is_assigned=True) for changes in map(changes_of, loaders)
        ]
        streams = (
            partial(global_states, context.device),
            partial(restore_global_states, device=context.device),
        )
        self._streams = _keep(*streams)
        self._kept = [*self._schedules, *self._rates, *self._settings, self._streams]
        self._large: dict[str, Callable[[], Any]] = {
            f"the model of {name}": partial(_parameters, step) for name, step in steps.items()
        }
        for name, item in listed.items():
            if any(item is other for other in (*optimizers, *schedulers)):
                continue
            if _bytes_in(item.state_dict()) <= _MOST_BYTES:
                self._kept.append(_keep(item.state_dict, item.load_state_dict))
            else:
                self._large[name] = item.state_dict
        # As of the first empty epoch: the large states' digests, and what the script had changed by then.
        self._digests: dict[str, str] | None = None
        self._early: list[_Kept] = []
        self._is_last = False
        for loop in self._loops:
            loop.listener = self._on_return

    def on_save(self) -> None:
        """A checkpoint from outside the loop over batches was taken here, in the last empty epoch."""
        if self._digests is not None and self._is_waiting():
            self._put_back(self._kept, is_final=self._is_last)

    def _on_return(self, turn: Reentry) -> None:
        if not self._is_waiting():
            return
        if turn.empty:
            for optimizer in self._optimizers:
                optimizer._opt_called = True  # Or a scheduler warns that it steps first.
        if not turn.starts_over or (self._digests is None and not turn.empty):
            # What the script changes on purpose after a resume stays.
            if turn.is_saved_one:
                stepped = any(each.has_changed() for each in self._schedules)
                rates = (self._schedules + self._rates) * (stepped or turn.has_set_rate)
                self._put_back([self._streams, *self._settings, *rates], is_final=True)
            return
        if self._digests is None:
            self._digests = self._digest()
            self._early = [each for each in self._kept if each.has_changed()]
        self._is_last = turn.empty == 1
        if turn.is_saved_one:
            self._put_back(self._kept, is_final=True)
        elif self._is_last:
            # The checkpoint lies between this loop and the next. What a turn changes before its loop is now
            # as it was then.
            self._put_back(self._early, is_final=False)
            self._early += [each for each in self._kept if each.is_assigned and not each.has_changed()]
        elif not turn.empty:
            late = [each for each in self._kept if all(each is not other for other in self._early)]
            self._put_back(late, is_final=True)

    def _is_waiting(self) -> bool:
        """Training may also go on with another loader's batches."""
        if [step.updates for step in self._steps] != self._updates:
            self._kept = []
        return bool(self._kept)

    def _put_back(self, kept: list[_Kept], *, is_final: bool) -> None:
        for each in kept:
            each.put_back()
        if not is_final:
            return
        self._kept = []
        now = {} if self._digests is None else self._digest()
        if changed := [name for name, digest in (self._digests or {}).items() if now[name] != digest]:
            self._context.promise.note(
                "epoch-loop",
                f"The script's loop over epochs started over after the resume, and changed {changed[0]} "
                "again in an epoch that the run has behind it. Write `for epoch in range(loader.epoch, N)`.",
            )

    def _digest(self) -> dict[str, str]:
        return {name: digest_of(read()) for name, read in self._large.items()}


def _keep(read: Callable[[], Any], load: Callable[[Any], None], *, is_assigned: bool = False) -> _Kept:
    return _Kept(read, load, copy.deepcopy(read()), is_assigned)


def _parameters(step: Step) -> list[Tensor]:
    return list(step.model.parameters())


def _rates(optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return [{key: value for key, value in group.items() if not key.startswith("param")} for group in groups]


def _put_rates(optimizer: optim.Optimizer, rates: list[dict[str, Any]]) -> None:
    for group, values in zip(optimizer.param_groups, rates, strict=False):
        group.update(values)


def _bytes_in(state: Any) -> int:
    sizes: list[int] = []
    map_tensors(
        state, lambda leaf: sizes.append(leaf.nbytes if isinstance(leaf, Tensor) else _MOST_BYTES + 1)
    )
    return sum(sizes)
