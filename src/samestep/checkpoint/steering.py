"""Compares what steers training with what steered the saved run, and takes the script's on request.

A loop or a scheduler changes hyperparameters as it goes, so the saved values say little about the script.
A checkpoint therefore also keeps them as they were when its `Checkpoints` was built, and those are compared.
"""

import copy
import logging
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn, optim

from samestep.step.checks import as_list
from samestep.step.optim import membership
from samestep.step.optim.settings import (
    CURRENT_LR,
    SCHEDULE,
    Setting,
    optimizer_settings,
    same,
    scaler_settings,
    schedule_setting,
    scheduler_settings,
    shown,
    text_of,
    with_nested,
)
from samestep.step.step import Step, parts_of

_log = logging.getLogger("samestep")
# In place of a value that an older checkpoint could not tell from its loop's doing.
_UNKNOWN = "?"
_MODULE = "the module "
_OF_STEP = ("clip_norm", "precision", "reduction", "loss scaling")
_GROUPS = "the number of parameter groups"
_START = "0"
# The settings at the start and at the latest opening, by how far training had come. They are kept by Step
# or optimizer, which outlives any one `Checkpoints`.
_openings: WeakKeyDictionary[Any, dict[str, dict[str, str]]] = WeakKeyDictionary()


@dataclass
class Changes:
    """Descriptions with both values, by what they are about."""

    # Settings in which the run goes on with the checkpoint's value, and with the script's.
    kept: list[str] = field(default_factory=list)
    applied: list[str] = field(default_factory=list)
    of_model: list[str] = field(default_factory=list)
    of_data: list[str] = field(default_factory=list)


class Steering:
    """Of a Step, or of an optimizer or a scaler that is listed by itself.

    A resume calls `prepare`, loads the objects, and calls `finish`.

    Attributes:
        replayed: The schedulers that `prepare` has brought to the saved step, and that must not be loaded.
    """

    def __init__(self, subject: Any, listed: Mapping[str, Any], position: int) -> None:
        """`listed` has the checkpoint's schedulers that no Step advances, and `position` is the loaders'."""
        self._subject, self._step = subject, subject if isinstance(subject, Step) else None
        is_optimizer = isinstance(subject, optim.Optimizer)
        self._optimizers = as_list(self._step.optimizer if self._step else subject if is_optimizer else None)
        self._schedulers = as_list(self._step.scheduler) if self._step else []
        self._scaler = self._step.scaler if self._step else None if is_optimizer else subject
        own = {id(group) for optimizer in self._optimizers for group in optimizer.param_groups}
        self._listed = {
            name: each
            for name, each in listed.items()
            if own.intersection(map(id, each.optimizer.param_groups))
        }
        self.replayed: list[Any] = []
        if self._step:
            position = self._step.updates
        elif is_optimizer:
            epochs = (getattr(each, "last_epoch", 0) for each in self._listed.values())
            position = max(position, bool(getattr(subject, "state", None)), *epochs)
        self._position = str(int(position))
        self._built = self._settings()
        openings = _openings.setdefault(subject, {})
        for stale in [key for key in openings if key != _START]:
            del openings[stale]
        if self._step and _START not in openings:
            openings[_START] = parts_of(self._step).state.settings_as_built
        openings[self._position] = _texts(self._built)
        self._openings = openings

    def record(self) -> dict[str, Any]:
        first = next(iter(self._openings.values()))
        moved = {label: text for label, text in _texts(self._settings()).items() if text != first.get(label)}
        clipping = {"clip_norm": self._step.clip_norm} if self._step else {}
        return {"openings": self._openings, "moved": moved, **clipping}

    def prepare(
        self,
        record: Mapping[str, Any] | None,
        states: Mapping[str, Any],
        state: Any,
        allowed: Collection[str],
    ) -> None:
        """`states` has the listed schedulers' saved states. `state` is the Step's, and is edited to fit."""
        self._record, self._state = record, state
        self._compared, self._then, self._saved = self._find_opening(record)
        now = self._openings[self._compared or self._position]
        self._changed = {
            label: then
            for label, then in self._then.items()
            if label in now and not same(then, now[label]) and not same(self._saved.get(label), now[label])
        }
        self._now, takes = now, "schedule" in allowed
        takes_all = takes and self._compared is None
        # The saved schedule cannot go on in other schedulers or other groups.
        misfit = False
        if self._step and state["param_groups"] is None:  # The optimizers start afresh.
            self._changed = {label: then for label, then in self._changed.items() if label in _OF_STEP}
            takes_all = takes
        elif self._step:
            takes_all |= self._regroup(state, takes)
            misfit = self._find_misfit(state["schedulers"])
        self._taken = {
            label
            for label, setting in self._built.items()
            if (takes_all and setting.is_argument)
            or (label in self._changed and (takes or (misfit and setting.of_schedule)))
        }
        settings = self._settings()
        self._values = {
            label: copy.deepcopy(setting.holder[setting.key])
            for label, setting in settings.items()
            if label in self._taken and setting.holder is not None
        }
        self._rates: list[tuple[optim.Optimizer, list[dict[str, Any]]]] = []
        if misfit or any(self._built[label].of_schedule for label in self._taken):
            self._replay(state["updates"] - self._step.updates if self._step else 0, states)
            if self._step:
                state["schedulers"] = None

    def finish(self, changes: Changes, fresh: Collection[str], name: str) -> None:
        """Add to `changes`, under the Step's `name` if there is one to tell."""
        state, whose = self._state, name and f"in {name}, "
        self._take_values()
        if self._step and self._record and "clip_norm" not in self._changed and self._compared:
            self._step.clip_norm = self._record["clip_norm"]
        loaded = self._settings()
        if self._compared is None:
            self._compare_with_loaded(loaded)
        for label, then in self._changed.items():
            now = self._now[label]
            applies = label in self._taken or label not in loaded or same(loaded[label].text, now)
            if not applies:
                self._now[label] = then  # For the next resume, the run is still the one that it was.
            if then == _UNKNOWN:
                if not applies:
                    self._tell_unknown(label, loaded[label].text, now)
                continue
            kind = (
                changes.of_model
                if label.startswith(_MODULE)
                else changes.applied
                if applies
                else changes.kept
            )
            kind.append(f"{whose}{label} was {shown(then)} and is now {shown(now)}")
        if self._step and state["param_groups"] is not None and "members" in state:
            optimizers = parts_of(self._step).optimizers
            names = [each for each in optimizers.names.values() if each not in fresh]
            moved = membership.differences(state["members"]["now"], optimizers.members(), names)
            changes.applied += [whose + text for text in moved]

    def _settings(self) -> dict[str, Setting]:
        found = optimizer_settings(self._optimizers)
        schedulers = with_nested([*self._schedulers, *self._listed.values()])
        scheduled = {text_of(rate) for each in schedulers for rate in getattr(each, "_last_lr", ())}
        for label, setting in found.items():
            if label.startswith(CURRENT_LR) and setting.text in scheduled:
                setting.text = "the schedule's"  # So that only a rate set by hand counts as a change.
        if step := self._step:
            parts = parts_of(step)
            found |= schedule_setting(self._schedulers) | scheduler_settings(self._schedulers)
            found["clip_norm"] = Setting(str(None if step.clip_norm is None else float(step.clip_norm)))
            found["precision"] = Setting(parts.precision.name)
            found["reduction"] = Setting("exact" if parts.ddp is None else "ddp")
            found |= {
                f"{_MODULE}{name!r}": Setting(_describe(each)) for name, each in step.model.named_modules()
            }
        found |= scheduler_settings(list(self._listed.values()), "the listed ")
        return found | (scaler_settings(self._scaler) if self._step or self._scaler else {})

    def _find_opening(
        self, record: Mapping[str, Any] | None
    ) -> tuple[str | None, dict[str, str], dict[str, str]]:
        """The position at which both runs noted their settings, the saved run's there, and its last ones."""
        if record is None:
            return None, {}, {}
        openings = record["openings"]
        saved = next(iter(openings.values())) | record["moved"]
        fixed = {
            label: text for label, text in saved.items() if label in _OF_STEP or label.startswith(_MODULE)
        }
        for position in (self._position, _START):
            if position in openings and position in self._openings:
                return position, fixed | openings[position], saved
        return None, fixed, saved

    def _regroup(self, state: dict[str, Any], allowed: bool) -> bool:
        """If the script has another number of groups, give each what its first parameter's group had."""
        assert self._step
        now = parts_of(self._step).optimizers.members()["groups"]
        members = state.get("members")
        if list(map(len, now)) == list(map(len, state["param_groups"])):
            return False
        if (members["as_built"]["groups"] == now) if members else not allowed:
            return False  # The loop added them and loading does so again, or nothing tells.
        for number, groups in enumerate(now):
            saved = state["param_groups"][number]
            before = members["now"]["groups"][number] if members else [[] for _ in saved]
            place = {name: group for names, group in zip(before, saved, strict=True) for name in names}
            state["param_groups"][number] = [place.get(names[0], {}) if names else {} for names in groups]
        then, count = (sum(map(len, each)) for each in (members["now"]["groups"] if members else now, now))
        self._changed[_GROUPS], self._now = str(then), self._now | {_GROUPS: str(count)}
        return True

    def _find_misfit(self, states: Sequence[Any]) -> bool:
        if self._compared is None and not _could_load(self._schedulers, states):
            self._changed[SCHEDULE] = " and ".join(map(_describe_state, states)) or "none"
        return SCHEDULE in self._changed

    def _replay(self, updates: int, states: Mapping[str, Any]) -> None:
        """Run the script's schedulers up to the saved step, and note what they make of the groups."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        before = [
            {key: text_of(value) for key, value in group.items() if key != "params"} for group in groups
        ]
        self.replayed = list(self._schedulers)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*`optimizer.step\\(\\)`")  # torch expects updates in between.
            for _ in range(updates if self._schedulers else 0):
                for scheduler in self._schedulers:
                    scheduler.step()
            for name, scheduler in self._listed.items():
                if not isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
                    self.replayed.append(scheduler)
                    for _ in range(states.get(name, {}).get("last_epoch", 0) - scheduler.last_epoch):
                        scheduler.step()
        earlier = iter(before)
        for optimizer in self._optimizers:
            rates = [
                {
                    key: copy.deepcopy(group[key])
                    for key, text in texts.items()
                    if key in ("lr", "initial_lr") or text != text_of(group[key])
                }
                for group, texts in zip(optimizer.param_groups, earlier, strict=False)
            ]
            self._rates.append((optimizer, rates))

    def _take_values(self) -> None:
        if not self._values and not self._rates:
            return
        scaler = {} if self._scaler is None else self._scaler.state_dict()
        for label, setting in self._settings().items():
            if label not in self._values or (self.replayed and self._is_schedulers(setting)):
                continue
            if label.startswith("the scaler's"):
                scaler[setting.key] = self._values[label]
            elif setting.holder is not None:
                setting.holder[setting.key] = self._values[label]
        for optimizer, rates in self._rates:
            for group, values in zip(optimizer.param_groups, rates, strict=False):
                group.pop("initial_lr", None)
                group.update(values)
        if scaler:
            scale = min(
                max(scaler["scale"], scaler.get("min_scale", 0)), scaler.get("max_scale", float("inf"))
            )
            self._scaler.load_state_dict(scaler | {"scale": scale})
        if self._step:
            parts_of(self._step).optimizers.follow_settings()

    def _is_schedulers(self, setting: Setting) -> bool:
        return any(setting.holder is getattr(each, "__dict__", None) for each in with_nested(self.replayed))

    def _compare_with_loaded(self, loaded: Mapping[str, Setting]) -> None:
        """Without the script's values of then, only those can be compared that nothing else changes."""
        schedulers = list(with_nested([*self._schedulers, *self._listed.values()]))
        cycles = any(getattr(each, "cycle_momentum", False) for each in schedulers)
        for label, setting in loaded.items():
            if label in self._now and setting.is_argument and not same(setting.text, self._now[label]):
                if cycles and setting.key in ("momentum", "betas"):
                    continue
                self._changed.setdefault(label, setting.text if setting.is_trusted else _UNKNOWN)

    def _tell_unknown(self, label: str, loaded: str, now: str) -> None:
        if not self._step or parts_of(self._step).context.group.rank == 0:
            _log.warning(
                "samestep: %s is %s in the checkpoint, which stays, and %s in the script. If you changed it "
                'on purpose, pass allow_changes=["schedule"].',
                *(label, shown(loaded), shown(now)),
            )


def _texts(settings: Mapping[str, Setting]) -> dict[str, str]:
    return {label: setting.text for label, setting in settings.items()}


def _describe(module: nn.Module) -> str:
    """Its class and, for torch's own, the arguments that no tensor shows, such as a dropout's rate."""
    names = getattr(module, "__constants__", ()) if type(module).__module__.startswith("torch.nn.") else ()
    texts = {name: text_of(vars(module).get(name)) for name in names if name != "inplace"}
    return f"{type(module).__name__}({', '.join(f'{name}={text}' for name, text in texts.items())})"


def _could_load(schedulers: Sequence[Any], states: Sequence[Any]) -> bool:
    """Older checkpoints do not name their schedulers, but torch's differ in the entries of their states."""
    if len(schedulers) != len(states):
        return False
    for scheduler, state in zip(schedulers, states, strict=True):
        if type(scheduler).__module__ == optim.lr_scheduler.__name__:
            if _public(scheduler.state_dict()) != _public(state):
                return False
            with suppress(AttributeError):
                if not _could_load(scheduler._schedulers, state.get("_schedulers", ())):
                    return False
    return True


def _public(state: Mapping[str, Any]) -> set[str]:
    return {key for key in state if not key.startswith("_")} - {"base_lrs", "last_epoch"}


def _describe_state(state: Mapping[str, Any]) -> str:
    if inner := state.get("_schedulers"):
        return f"a chain of {' and '.join(map(_describe_state, inner))}"
    return f"one with {', '.join(f'{key}={text_of(state[key])}' for key in sorted(_public(state)))}"
