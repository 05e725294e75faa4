"""Compares the script's hyperparameters with the saved run's, and takes the script's on request."""

import copy
import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from samestep import migrations
from samestep.checkpoint.state.hyperparameters import MODULE, OF_STEP, START, Hyperparameters, arguments_of
from samestep.runtime.run import require_context
from samestep.step.optim import membership
from samestep.step.optim.hyperparameters import (
    SCALER,
    SCHEDULE,
    Hyperparameter,
    can_replay,
    same,
    shown,
    text_of,
    with_nested,
)
from samestep.step.optim.schedulers import after_update, counts_epochs, stepping_alone, takes_count
from samestep.step.step import parts_of

_log = logging.getLogger("samestep")
# In place of a value of the script's that cannot be told from its loop's doing.
_UNKNOWN = "?"
_GROUPS = "the number of parameter groups"


@dataclass
class Differences:
    """Descriptions with both values, by what they are about."""

    of_schedule: list[str] = field(default_factory=list)
    of_model: list[str] = field(default_factory=list)
    of_data: list[str] = field(default_factory=list)
    # Listed objects in which the saved run's ranks had come to differ, and schedulers that start afresh.
    by_rank: list[str] = field(default_factory=list)
    unplaced: list[str] = field(default_factory=list)


class Comparison:
    """Build it, load the objects, and call `finish`.

    Attributes:
        replayed: The schedulers that it has brought to the saved step, which must not be loaded.
    """

    def __init__(
        self,
        hyperparameters: Hyperparameters,
        record: Mapping[str, Any],
        state: Any,
        listed: Mapping[str, Any],
        *,
        allowed: bool,
    ) -> None:
        """
        Args:
            record: The saved run's `Hyperparameters.record`.
            state: The Step's saved state, if there is a Step. It is edited to fit.
            listed: The saved states of the schedulers that the loop steps.
            allowed: Whether to take the script's settings.
        """
        self._hyperparameters, self._step, self._record, self._state = (
            hyperparameters,
            hyperparameters.step,
            record,
            state,
        )
        openings = record["openings"]
        # A position at which both runs noted their settings.
        shared = next(
            (
                at
                for at in (hyperparameters.position, START)
                if at in openings.keys() & hyperparameters.openings
            ),
            None,
        )
        self._has_opening = shared is not None
        self._now = hyperparameters.openings[shared or hyperparameters.position]
        last = next(iter(openings.values()), {}) | record["moved"]
        then = {label: text for label, text in last.items() if label.startswith((*OF_STEP, MODULE))}
        # A script may also build what the loop had arrived at.
        self._changed: dict[str, str] = {
            label: text
            for label, text in (then | openings.get(shared, {})).items()
            if label in self._now
            and not any(same(each, self._now[label]) for each in (text, last.get(label)))
        }
        takes_all = allowed and not self._has_opening
        if self._step and state["param_groups"] is None:  # The optimizers start afresh.
            others = (*OF_STEP, MODULE, SCALER)
            self._changed = {label: text for label, text in self._changed.items() if label.startswith(others)}
            takes_all = allowed
        elif self._step:
            takes_all |= self._regroup(allowed)
            if not openings and (
                other := migrations.other_schedule(hyperparameters.schedulers, state["schedulers"])
            ):
                self._changed[SCHEDULE] = other
        misfit = SCHEDULE in self._changed  # The saved schedule cannot go on in other schedulers.
        self._taken = {
            label: setting
            for label, setting in hyperparameters.settings().items()
            if (takes_all and setting.is_argument)
            or (label in self._changed and (allowed or (misfit and setting.of_schedule)))
        }
        self._values = {
            label: copy.deepcopy(setting.holder[setting.key])
            for label, setting in self._taken.items()
            if setting.holder is not None
        }
        self.replayed: list[Any] = []
        self._rates: list[list[dict[str, Any]]] = []
        if any(setting.of_schedule for setting in self._taken.values()):
            self._replay(listed)

    def finish(self, changes: Differences, fresh: Collection[str], name: str) -> None:
        """Add to `changes`, under the Step's `name` if one is needed. `fresh` has the model's new tensors."""
        self._repeat_the_loops_edits()
        if self._taken:
            self._take_the_scripts()
        loaded, whose = self._hyperparameters.settings(), name and f"in {name}, "
        if not self._has_opening:
            self._compare_with_loaded(loaded)
        for label, then in self._changed.items():
            now = self._now[label]
            applies = label in self._taken or label not in loaded or same(loaded[label].text, now)
            if not applies:
                self._now[label] = then  # For the next resume, the run is still the one that it was.
            if then != _UNKNOWN:
                kind = changes.of_model if label.startswith(MODULE) else changes.of_schedule
                kind.append(f"{whose}{label} was {shown(then)} and is now {shown(now)}")
            elif not applies and require_context("Checkpoints").run.is_main:
                _log.warning(
                    "samestep: %s is %s in the checkpoint, which stays, and %s in the script. If you changed "
                    'it on purpose, pass allow_changes=["schedule"].',
                    *(label, shown(loaded[label].text), shown(now)),
                )
        if self._step and self._state["param_groups"] is not None and self._state["members"]:
            optimizers = parts_of(self._step).optimizers
            names = [each for each in optimizers.names.values() if each not in fresh]
            moved = membership.differences(self._state["members"]["now"], optimizers.members(), names)
            changes.of_schedule += [whose + text for text in moved]

    def tell_counts(self, updates: int, epoch: int) -> None:
        """After `finish`, for the loop's replayed schedulers that keep no count of their own, as timm's."""
        for scheduler in self.replayed:
            if takes_count(scheduler) and all(
                scheduler is not each for each in self._hyperparameters.schedulers
            ):
                if counts_epochs(scheduler):
                    scheduler.step(epoch)
                else:
                    after_update(scheduler, self._step.updates if self._step else updates)

    def _regroup(self, allowed: bool) -> bool:
        """If the script has another number of groups, give each what its first parameter's group had."""
        assert self._step
        now = parts_of(self._step).optimizers.members()["groups"]
        saved, members = self._state["param_groups"], self._state["members"]
        if list(map(len, now)) == list(map(len, saved)):
            return False
        if (members["as_built"]["groups"] == now) if members else not allowed:
            return False  # The loop added them and loading does so again, or nothing tells.
        self._changed[_GROUPS] = str(sum(map(len, saved)))
        self._now = self._now | {_GROUPS: str(sum(map(len, now)))}
        for number, groups in enumerate(now):
            before = members["now"]["groups"][number] if members else groups
            place = {
                name: group for names, group in zip(before, saved[number], strict=False) for name in names
            }
            saved[number] = [place.get(names[0], {}) if names else {} for names in groups]
        return True

    def _replay(self, listed: Mapping[str, Any]) -> None:
        """Run the script's schedulers up to the saved step, and note what they make of the groups."""
        hyperparameters = self._hyperparameters
        before = [
            [{key: text_of(group[key]) for key in group.keys() - {"params"}} for group in each.param_groups]
            for each in hyperparameters.optimizers
        ]
        self.replayed += hyperparameters.schedulers
        with stepping_alone():
            if self._step:
                self._state["schedulers"] = None
                for done in range(
                    self._step.updates, self._state["updates"] if hyperparameters.schedulers else 0
                ):
                    for scheduler in hyperparameters.schedulers:
                        after_update(scheduler, done + 1)
            for name, scheduler in (hyperparameters.listed | hyperparameters.unlisted).items():
                if can_replay(scheduler):
                    self.replayed.append(scheduler)
                    epoch = listed.get(name, {}).get("last_epoch", self._record["epoch"])
                    for _ in range(0 if takes_count(scheduler) else epoch - scheduler.last_epoch):
                        scheduler.step()
        self._rates = [
            [
                {
                    key: copy.deepcopy(group[key])
                    for key, text in texts.items()
                    if key in ("lr", "initial_lr") or text != text_of(group[key])
                }
                for group, texts in zip(optimizer.param_groups, groups, strict=True)
            ]
            for optimizer, groups in zip(hyperparameters.optimizers, before, strict=True)
        ]

    def _repeat_the_loops_edits(self) -> None:
        """Of what no `state_dict` has."""
        if self._step is None or not self._has_opening:
            return
        if "clip_norm" not in self._changed:
            self._step.clip_norm = self._record["clip_norm"]
        for name, module in self._step.model.named_modules():
            if f"{MODULE}{name!r}" not in self._changed:
                edits = self._record["modules"].get(name, {})
                vars(module).update({key: edits[key] for key in edits.keys() & arguments_of(module).keys()})

    def _take_the_scripts(self) -> None:
        hyperparameters = self._hyperparameters
        scaler = {} if hyperparameters.scaler is None else hyperparameters.scaler.state_dict()
        replayed = [getattr(each, "__dict__", None) for each in with_nested(self.replayed)]
        for label, setting in hyperparameters.settings().items():
            holder = scaler if label.startswith(SCALER) else setting.holder
            if label in self._values and holder is not None and all(holder is not each for each in replayed):
                holder[setting.key] = self._values[label]
        for optimizer, rates in zip(hyperparameters.optimizers, self._rates, strict=False):
            # The loop may have added groups.
            for group, values in zip(optimizer.param_groups, rates, strict=False):
                group.pop("initial_lr", None)
                group.update(values)
        if hyperparameters.scaler is not None and scaler:
            scale = min(max(scaler["scale"], scaler.get("min_scale", 0)), scaler.get("max_scale", math.inf))
            hyperparameters.scaler.load_state_dict(scaler | {"scale": scale})
        if self._step:
            parts_of(self._step).optimizers.follow_settings()

    def _compare_with_loaded(self, loaded: Mapping[str, Hyperparameter]) -> None:
        """Without the script's values of then, only those can be compared that nothing else changes."""
        schedulers = with_nested([*self._hyperparameters.schedulers, *self._hyperparameters.listed.values()])
        cycled = ("momentum", "betas") if any(getattr(s, "cycle_momentum", False) for s in schedulers) else ()
        for label, setting in loaded.items():
            differs = label in self._now and not same(setting.text, self._now[label])
            if differs and setting.is_argument and setting.key not in cycled:
                self._changed.setdefault(label, setting.text if setting.is_trusted else _UNKNOWN)
