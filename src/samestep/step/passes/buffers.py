"""Buffers, such as BatchNorm's statistics, across a step's micro-batches."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.loading.transfer import map_tensors
from samestep.runtime.group import Group
from samestep.step.exchange.broadcast import broadcast, copy_all, is_writable

Place = tuple[str, str]  # A module's name, and the buffer's name in it.
Attributes = dict[str, dict[str, Any]]  # By module.
_ABSENT: Any = object()
_of_steps: "weakref.WeakSet[Buffers]" = weakref.WeakSet()


@dataclass(slots=True)
class Snapshot:
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    values: dict[Place, Tensor] = field(default_factory=dict)
    # Only of modules that are not torch's own, and so may keep notes about their buffers.
    attributes: Attributes = field(default_factory=dict)
    versions: dict[str, list[int]] = field(default_factory=dict)
    applied: set[str] = field(default_factory=set)


class Changes(NamedTuple):
    """The buffers as a pass left them."""

    values: dict[Place, Tensor]
    replaced: frozenset[Place]
    attributes: Attributes


NO_CHANGES = Changes({}, frozenset(), {})


class News(NamedTuple):
    """What the other processes must learn before they can receive rank 0's `Changes`."""

    # Each tensor's type, shape and strides, and whether it is on the CPU.
    forms: dict[Place, tuple[torch.dtype, tuple[int, ...], tuple[int, ...], bool]]
    replaced: frozenset[Place]
    attributes: Attributes


class Buffers:
    """Reads and rewrites buffers where they stand, since a module may replace or resize its own.

    A non-persistent buffer that appears or changes shape is a cache, and is left alone. But a pass that
    changes both a module's plain attributes and another of its buffers *entangles* them, as in a rotary
    embedding with its cached length. All of that module's state then goes back, and is kept, together.

    Attributes:
        modules: By name. Each pass starts from their buffers.
        shared: The names of those whose changes are kept. The others' are dropped.
        noted: By module, the attributes that have been kept with its buffers.
    """

    def __init__(self, model: nn.Module) -> None:
        self.own = dict(model.named_modules())
        self.modules, self.shared = dict(self.own), set(self.own)
        self.noted: dict[str, set[str]] = {}
        self._news = News({}, frozenset(), {})
        self._index()

    def join_other_steps(self) -> None:
        """A GAN's generator runs the discriminator too, whose buffers would then follow the process count."""
        for other in _of_steps:
            self.include_others(other.own.values())
            other.include_others(self.own.values())
        _of_steps.add(self)

    def include_training_state(self) -> None:
        """For an evaluation, which must leave whatever a Step keeps as it was."""
        for other in _of_steps:
            self.include_others(other.modules[name] for name in other.shared)

    def include_others(self, modules: Iterable[nn.Module]) -> None:
        self.include({f"other {id(module)}": module for module in modules})

    def include(self, modules: Mapping[str, nn.Module]) -> list[str]:
        """Returns the names of those that have buffers and are new."""
        known = set(map(id, self.modules.values()))
        new = {
            name: module
            for name, module in modules.items()
            if id(module) not in known and isinstance(module._buffers, dict) and module._buffers
        }
        self.modules |= new
        self._index()
        return list(new)

    def exclude(self, names: Iterable[str]) -> None:
        for name in names:
            del self.modules[name]
        self._index()

    def snapshot(self) -> Snapshot:
        start = Snapshot()
        if not any(self._tables.values()):
            return start
        start.tables = {name: dict(table.items()) for name, table in self._tables.items() if table}
        start.values = _copies(dict(self.present()))
        for name in self._foreign.intersection(start.tables):
            start.attributes[name], start.versions[name] = (
                dict(vars(self.modules[name])),
                self._versions(name),
            )
        return start

    def restore(self, start: Snapshot) -> None:
        if not start.tables and not any(self._tables.values()):
            return
        entangled = self._entangled(start)
        for name, changed in entangled.items():
            _set_attributes(
                self.modules[name], {key: start.attributes[name].get(key, _ABSENT) for key in changed}
            )
        targets, sources = [], []
        for name, table in self._tables.items():
            for key, now in list(table.items()) if table else ():
                then, saved = start.tables.get(name, {}).get(key, _ABSENT), start.values.get((name, key))
                if now is not then or (saved is not None and not _fits(now, saved)):
                    if name not in entangled and self._is_cache((name, key), now, saved):
                        continue
                    if then is _ABSENT:
                        del table[key]
                        continue
                    if saved is not None and not _fits(then, saved):  # It was resized in place.
                        then = start.tables[name][key] = saved.clone()
                    table[key] = then
                if saved is not None:
                    if then.grad_fn is not None:
                        then = table[key] = start.tables[name][key] = then.detach()
                    targets.append(then.data)
                    sources.append(saved)
        copy_all(targets, sources)
        start.versions = {name: self._versions(name) for name in start.versions}
        start.applied.clear()

    def changes(self, start: Snapshot) -> Changes:
        if not start.tables and not any(self._tables.values()):
            return NO_CHANGES
        entangled = {name: keys for name, keys in self._entangled(start).items() if name in self.shared}
        kept = {
            place: tensor
            for place, tensor in self.present()
            if place[0] in self.shared
            and (place[0] in entangled or not self._is_cache(place, tensor, start.values.get(place)))
        }
        replaced = [p for p, tensor in kept.items() if tensor is not start.tables.get(p[0], {}).get(p[1])]
        replaced += [p for p in start.values.keys() - kept.keys() if p[0] in self.shared and self.persists(p)]
        attributes = {
            name: {key: own[key] for key in sorted({*keys, *self.noted.get(name, ())}) if key in own}
            for name, keys in entangled.items()
            for own in [vars(self.modules[name])]
        }
        return Changes(_copies(kept), frozenset(replaced), attributes)

    def apply(self, changes: Changes, start: Snapshot | None = None) -> None:
        """With `start`, a later `restore` to it undoes this."""
        for name, values in changes.attributes.items():
            if name in self.modules:
                _set_attributes(self.modules[name], values)
                self.noted.setdefault(name, set()).update(values)
        targets, sources = [], []
        for (name, key), value in changes.values.items():
            if (table := self._tables.get(name)) is None:
                continue
            self.shared.add(name)
            if _fits(table.get(key), value) and (name, key) not in changes.replaced:
                targets.append(table[key].data)
                sources.append(value)
            elif name in changes.attributes or not self._is_cache((name, key), table.get(key), value):
                table[key] = value.clone()
        copy_all(targets, sources)
        for name, key in changes.replaced.difference(changes.values):
            self._tables.get(name, {})[key] = None
        if start is not None:
            start.applied.update(changes.attributes)

    def news(self, kept: Changes) -> News | None:
        """On rank 0. None if the others know it already."""
        forms = {place: (t.dtype, tuple(t.shape), t.stride(), t.is_cpu) for place, t in kept.values.items()}
        if not kept.attributes and not self._news.attributes and (forms, kept.replaced) == self._news[:2]:
            return None
        return News(forms, kept.replaced, map_tensors(kept.attributes, _Travelling.of))

    def learn(self, news: News | None) -> None:
        if news is not None:
            self._news = news

    def adopt(self, group: Group, device: torch.device, kept: Changes, start: Snapshot | None = None) -> None:
        """Every process takes rank 0's `kept`."""
        if group.rank != 0:
            values = {
                place: torch.empty_strided(shape, strides, dtype=kind, device="cpu" if on_cpu else device)
                for place, (kind, shape, strides, on_cpu) in self._news.forms.items()
            }
            attributes = map_tensors(self._news.attributes, lambda leaf: leaf.to(device))
            kept = Changes(values, self._news.replaced, attributes)
        if kept.values or kept.replaced:
            broadcast(group, "buffers", kept.values.values())
            self.apply(kept, start)

    def present(self) -> Iterator[tuple[Place, Tensor]]:
        for name, table in self._tables.items():
            for key, tensor in table.items():
                if tensor is not None and is_writable(tensor):
                    yield (name, key), tensor

    def persists(self, place: Place) -> bool:
        return place[1] not in self.modules[place[0]]._non_persistent_buffers_set

    def _index(self) -> None:
        self._tables: dict[str, dict[str, Any]] = {name: m._buffers for name, m in self.modules.items()}
        self._foreign = {name for name, module in self.modules.items() if not is_torchs(module)}

    def _is_cache(self, place: Place, now: Tensor | None, saved: Tensor | None) -> bool:
        return not self.persists(place) and (saved is None or not _fits(now, saved))

    def _versions(self, name: str) -> list[int]:
        tensors = self._tables[name].values()
        return [0 if tensor is None or tensor.is_inference() else tensor._version for tensor in tensors]

    def _entangled(self, start: Snapshot) -> dict[str, list[str]]:
        """Each such module's changed attributes."""
        found = {}
        for name, then in start.attributes.items():
            now = vars(self.modules[name])
            changed = [
                key
                for key, value in now.items()
                if then.get(key, _ABSENT) is not value and _can_travel(value)
            ]
            if changed and (name in start.applied or self._was_written(name, start)):
                found[name] = changed
        return found

    def _was_written(self, name: str, start: Snapshot) -> bool:
        versions = dict(zip(start.tables[name], start.versions[name], strict=False))
        for (key, now), version in zip(self._tables[name].items(), self._versions(name), strict=True):
            is_same = now is start.tables[name].get(key) and version == versions.get(key)
            if not is_same and not self._is_cache((name, key), now, start.values.get((name, key))):
                return True
        return False


@dataclass
class _Travelling:
    """A tensor on its way to another process. `to` puts it where it belongs there."""

    tensor: Tensor
    was_on_cpu: bool

    @staticmethod
    def of(tensor: Tensor) -> "_Travelling":
        return _Travelling(tensor.detach().to("cpu", copy=True), tensor.is_cpu)

    def to(self, device: torch.device) -> Tensor:
        return self.tensor if self.was_on_cpu else self.tensor.to(device)


def modules_of_steps() -> set[int]:
    """Their ids."""
    return {id(module) for buffers in _of_steps for module in buffers.own.values()}


def is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _copies(tensors: dict[Place, Tensor]) -> dict[Place, Tensor]:
    copies = [torch.empty_like(tensor) for tensor in tensors.values()]
    copy_all(copies, [tensor.detach() for tensor in tensors.values()])
    return dict(zip(tensors, copies, strict=True))


def _fits(tensor: Tensor | None, saved: Tensor) -> bool:
    return tensor is not None and tensor.shape == saved.shape and tensor.dtype == saved.dtype


def _can_travel(value: object) -> bool:
    """To another process, and into a checkpoint."""
    if type(value) in (tuple, torch.Size):
        return all(map(_can_travel, value))  # type: ignore[call-overload]
    if type(value) is Tensor:
        return not value.requires_grad and value.layout == torch.strided
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def _set_attributes(module: nn.Module, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if value is _ABSENT:
            del vars(module)[key]
        else:
            vars(module)[key] = value
