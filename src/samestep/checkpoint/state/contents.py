"""The objects of a `Checkpoints`: their names, what they save, and how they take it back."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, optim

from samestep.checkpoint.format.beside import Beside, find_beside
from samestep.checkpoint.format.environment import environment
from samestep.checkpoint.format.frozen import Frozen
from samestep.checkpoint.format.manifest import Manifest
from samestep.checkpoint.format.parts import Parts
from samestep.checkpoint.format.per_rank import RankStates
from samestep.checkpoint.format.sharded import StandIns
from samestep.checkpoint.format.values import Encoder, decode
from samestep.checkpoint.state.arguments import keep_the_scripts, numbers_given_to
from samestep.checkpoint.state.comparison import Comparison, Differences
from samestep.checkpoint.state.hyperparameters import START, Hyperparameters
from samestep.checkpoint.state.saved_step import MODEL_FACT, read_step
from samestep.checkpoint.state.unlisted.loaders import UnlistedLoaders
from samestep.checkpoint.state.unlisted.schedulers import UnlistedSchedulers, rates_of
from samestep.checkpoint.state.unlisted.variables import script_objects
from samestep.loading.loader import (
    Loader,
    changed_data,
    epoch_loop_of,
    fingerprints_of,
    identity_of,
    probes_of,
)
from samestep.runtime.rng.streams import global_states, restore_global_states
from samestep.runtime.run import Run, context_of
from samestep.scaler.scaler import Scaler
from samestep.step.optim.configs import plain, with_configs
from samestep.step.optim.hyperparameters import same, shown
from samestep.step.optim.schedulers import is_scheduler
from samestep.step.optim.share import PartialStateDict
from samestep.step.pieces import deal
from samestep.step.sharding.lockstep import has_sharded_a_model
from samestep.step.step import Step, parts_of
from samestep.step.validation import as_list

_CPU = torch.device("cpu")
# No class has this name.
_UNLISTED = "unlisted objects"


@dataclass
class Contribution:
    """One process's contribution to a manifest."""

    # From rank 0 only.
    objects: dict[str, dict[str, Any]]
    unlisted: dict[str, Any]
    # From the others only.
    patches: dict[str, Any]
    # Optimizer state, by Step and then by piece.
    owned: dict[str, dict[str, Any]]
    random: Any
    # The models' tensors, which every process must see alike, since each writes some.
    dealt: list[str]
    beside: Beside | None


class Contents:
    """Objects are named by class, with a number from the second of a class on.

    Attributes:
        beside: Has files that will lie beside the next checkpoint, which then leaves their tensors out.
    """

    beside: Path | None = None

    def __init__(self, run: Run, stateful: Sequence[object], *, save_frozen: bool) -> None:
        self._run = run
        self.objects: dict[str, Any] = {}
        # A Step saves these itself, and its optimizer's own state_dict holds one process's share only.
        seen = {id(part) for step in stateful if isinstance(step, Step) for part in _saved_by(step)}
        counts: Counter[str] = Counter()
        for item in stateful:
            if not all(callable(getattr(item, name, None)) for name in ("state_dict", "load_state_dict")):
                raise TypeError(
                    f"Checkpoints cannot save a {type(item).__name__}. After the folder, list a Step, a "
                    "Loader and any other objects that have state_dict and load_state_dict."
                )
            if id(item) not in seen:
                seen.add(id(item))
                kind = next((k for k in (Step, Loader) if isinstance(item, k)), type(item)).__name__
                counts[kind] += 1
                self.objects[kind if counts[kind] == 1 else f"{kind}-{counts[kind]}"] = item
        if not self.objects:
            raise TypeError("Checkpoints has nothing to save. Write Checkpoints(folder, step, loader, ...).")
        self.steps = {name: item for name, item in self.objects.items() if isinstance(item, Step)}
        self.loaders = {name: item for name, item in self.objects.items() if isinstance(item, Loader)}
        # Training may resize a buffer, and the next run will again compare a model that is new.
        self._buffers_as_built = {name: _buffer_facts(step) for name, step in self.steps.items()}
        # Before anything is loaded or read.
        self._fingerprints = {name: fingerprints_of(loader) for name, loader in self.loaders.items()}
        self._schedulers = {name: item for name, item in self.objects.items() if is_scheduler(item)}
        self._optimizers = [
            optimizer
            for item in self.objects.values()
            for optimizer in (as_list(item.optimizer) if isinstance(item, Step) else [item])
            if isinstance(optimizer, optim.Optimizer)
        ]
        objects = script_objects() if self._optimizers else []
        advanced = [each for step in self.steps.values() for each in as_list(step.scheduler)]
        self.unlisted_schedulers = UnlistedSchedulers(
            self._optimizers, [*advanced, *self._schedulers.values()], objects
        )
        self.unlisted_loaders = UnlistedLoaders(self.loaders.values(), objects if self.steps else [])
        # Those that the loop steps.
        self.schedulers = self.unlisted_schedulers.found | self._schedulers
        others = [name for name in self.objects if name not in self.steps and name not in self.loaders]
        self.ranks = RankStates(others if run.world_size > 1 else [])
        self.environment = environment(run, self.steps.values())
        position = max((loader.step for loader in self.loaders.values()), default=0)
        self._hyperparameters = {
            name: Hyperparameters(item, self._schedulers, self.unlisted_schedulers.found, position)
            for name, item in self.objects.items()
            if isinstance(item, Step | optim.Optimizer | Scaler | torch.amp.GradScaler)
        }
        # Once training has begun, or where nothing tells, they may be the loop's doing.
        starts = [
            *(step.updates for step in self.steps.values()),
            *(each.step for each in self.loaders.values()),
        ]
        self._arguments = {
            name: numbers_given_to(self.objects[name])
            for name in (others if starts and not any(starts) else ())
            if name not in self._hyperparameters and name not in self._schedulers
        }
        self._frozen = {} if save_frozen else {name: Frozen(step) for name, step in self.steps.items()}

    def identity(self, name: str) -> dict[str, object]:
        """What a checkpoint must have in common with this object to be the same run."""
        if name in self.steps:
            return {
                "seed": self._run.seed,
                **parts_of(self.steps[name]).identity(),
                **self._buffers_as_built[name],
            }
        return dict(identity_of(self.loaders[name])) if name in self.loaders else {}

    def states(self, instead: Mapping[str, Any]) -> dict[str, Any]:
        """On every process, since a user's state_dict may be a joint call. `instead` replaces some."""
        states = {
            name: parts_of(item).state.shared() if name in self.steps else _state_of(item)
            for name, item in self.objects.items()
        }
        states.update(instead)
        states.update({name: frozen.leave_out(states[name]) for name, frozen in self._frozen.items()})
        schedulers, loaders = self.unlisted_schedulers, self.unlisted_loaders
        return states | {_UNLISTED: {"schedulers": schedulers.state_dict(), "loaders": loaders.state_dict()}}

    def capture(
        self, states: dict[str, Any], patches: dict[str, Any]
    ) -> tuple[Contribution, dict[str, Tensor]]:
        """This process's contribution, and the live tensors that it must write."""
        rank, encoder = self._run.rank, Encoder()
        stand_ins = StandIns()
        if has_sharded_a_model(context_of(self._run)):
            states = stand_ins.within(states)
        for name in self.steps:
            encoder.encode(states[name]["model"], f"{name}/model")
        encoder.encode(stand_ins.all(), "sharded")  # Other objects' are written by any process too.
        writers = deal({name: t.nbytes for name, t in encoder.tensors.items()}, [0] * self._run.world_size)
        stand_ins.gather(encoder.tensors, writers)
        objects = {
            name: {
                "identity": encoder.encode(self.identity(name), f"{name}/identity"),
                "state": encoder.encode(states[name], name),
                **{key: encoder.encode(value, f"{name}/{key}") for key, value in self._facts(name).items()},
            }
            for name in (self.objects if rank == 0 else ())
        }
        unlisted = encoder.encode(states[_UNLISTED], "unlisted") if rank == 0 else {}
        own = encoder.encode(patches, f"ranks/{rank}")
        owned = {
            name: {
                key: encoder.encode(state, f"{name}/optimizer/{key}")
                for key, state in parts_of(step).state.owned().items()
            }
            for name, step in self.steps.items()
        }
        streams = encoder.encode(global_states(self._run.device), f"random/{rank}")
        tensors = {
            name: tensor for name, tensor in encoder.tensors.items() if writers.get(name, rank) == rank
        }
        weights = {name: tensor for name, tensor in tensors.items() if name in writers}
        beside = None if self.beside is None else find_beside(self.beside, weights)
        for name in beside.tensors if beside else ():
            del tensors[name]
        return Contribution(objects, unlisted, own, owned, streams, list(writers), beside), tensors

    def restore(self, manifest: Manifest, parts: Parts, allowed: Collection[str]) -> Differences:
        """Load what the checkpoint has for each object. The caller has refused or allowed any change in
        identity. Returns the other changes.
        """
        device, read = self._run.device, parts.read
        saved = {name: manifest.objects[name] for name in self.objects if name in manifest.objects}
        unlisted = decode(manifest.unlisted, read, device)
        schedulers = (unlisted["schedulers"]["states"] or {}) | {
            name: decode(saved[name]["state"], read, device) for name in saved.keys() & self._schedulers
        }
        as_built = [list(map(rates_of, optimizer.param_groups)) for optimizer in self._optimizers]
        steps = {
            name: read_step(self.steps[name], saved[name], parts, device)
            for name in saved
            if name in self.steps
        }
        comparisons = {
            name: Comparison(
                self._hyperparameters[name],
                decode(saved[name]["settings"], read, device),
                steps[name].shared if name in steps else None,
                schedulers,
                allowed="schedule" in allowed,
            )
            for name in saved
            if name in self._hyperparameters
        }
        replayed = {id(scheduler) for each in comparisons.values() for scheduler in each.replayed}
        changes, patches = Differences(), {}
        if manifest.ranks and manifest.processes == self._run.world_size:
            patches = decode(manifest.ranks[self._run.rank], read, device)
        elif self.steps:  # A loop with no Step follows the number of processes in any case.
            moved = {name for own in manifest.ranks for name, patch in own.items() if patch["moved"]}
            changes.by_rank = sorted(moved.intersection(saved))
        # First, since a listed object may hold one and know better.
        self.unlisted_schedulers.load(unlisted["schedulers"], replayed)
        changes.of_data += self.unlisted_loaders.load(unlisted["loaders"], allowed)
        for name in saved:
            item = self.objects[name]
            if name in steps:
                parts_of(item).state.load(*steps[name])
            elif id(item) not in replayed:
                _load(item, self.ranks.patched(name, decode(saved[name]["state"], read, device), patches))
        loaders = *self.loaders.values(), *self.unlisted_loaders.restored.values()
        epoch = max((loader.epoch for loader in loaders), default=0)
        for name, comparison in comparisons.items():
            comparison.finish(
                changes, steps[name].fresh if name in steps else (), name if len(steps) > 1 else ""
            )
            comparison.tell_counts(manifest.step, epoch)
        for name in saved.keys() & self._arguments:
            then = decode(saved[name].get("arguments", {}), read, device)
            changes.of_schedule += keep_the_scripts(name, self.objects[name], then, self._arguments[name])
        if unlisted["schedulers"]["states"] is None:
            counts = {*(step.updates for step in self.steps.values()), manifest.step, epoch} - {0}
            changes.unplaced = self.unlisted_schedulers.catch_up(as_built, counts)
        for name in filter(saved.__contains__, self._fingerprints):
            then, probes = (decode(saved[name].get(key, {}), read, device) for key in ("marks", "witness"))
            changes.of_data += [
                f"{part} was {then[part]} and is now {self._fingerprints[name][part]}"
                for part in changed_data(self.loaders[name], then, probes)
            ]
        # A new rank takes the last one's streams: rank 0 is the likeliest to have drawn alone.
        restore_global_states(
            decode(manifest.random[min(self._run.rank, manifest.processes - 1)], read, _CPU), device
        )
        self.unlisted_schedulers.resumed(
            ends_epoch=any(epoch_loop_of(each).unfinished is not None for each in loaders)
        )
        self.unlisted_loaders.resumed(self.stateful())
        return changes

    def stateful(self) -> dict[str, Any]:
        """The listed objects and the unlisted schedulers."""
        return self.unlisted_schedulers.stateful() | self.objects

    def differences_at_start(self, manifest: Manifest) -> Iterator[str]:
        """How a run that has not begun differs from the start of the one that wrote this. No file is read."""
        for name in filter(manifest.objects.__contains__, self.objects):
            own = Encoder().encode({"identity": self.identity(name), **self._facts(name)}, name)
            then, now = _at_start(manifest.objects[name]), _at_start(own)
            for fact in filter(then.__contains__, now):
                if not same(str(then[fact]), str(now[fact])):
                    yield shown(f"{fact} was {then[fact]} and is now {now[fact]}")

    def _facts(self, name: str) -> dict[str, object]:
        """What a resume compares, besides the identity."""
        if name in self._hyperparameters:
            return {"settings": self._hyperparameters[name].record()}
        if self._arguments.get(name):
            return {"arguments": self._arguments[name]}
        if name not in self.loaders:
            return {}
        probes = probes_of(self.loaders[name])
        return {"marks": self._fingerprints[name]} | ({"witness": probes} if probes else {})


def _at_start(entry: Mapping[str, Any]) -> dict[str, Any]:
    openings = entry.get("settings", {}).get("openings", {})
    return {**entry["identity"], **entry.get("marks", {}), **openings.get(START, {})}


def _state_of(item: Any) -> Any:
    state = item.state_dict()
    if type(state) is dict and isinstance(state.get("state"), PartialStateDict):
        state["state"] = state["state"].copy()  # Which refuses: its Step has the rest.
    return plain(state) if isinstance(item, optim.Optimizer) or is_scheduler(item) else state


def _load(item: Any, state: Any) -> None:
    if isinstance(item, optim.Optimizer):
        state = with_configs(state, {"param_groups": item.param_groups})
    item.load_state_dict(with_configs(state, item.state_dict()) if is_scheduler(item) else state)


def _buffer_facts(step: Step) -> dict[str, object]:
    facts = {f"{MODEL_FACT}{name}" for name, _ in step.model.named_buffers()}
    return {fact: value for fact, value in parts_of(step).identity().items() if fact in facts}


def _saved_by(step: Step) -> list[object]:
    return [step.model, step.scaler, *as_list(step.optimizer), *as_list(step.scheduler)]
