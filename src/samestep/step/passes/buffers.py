"""Buffers, such as BatchNorm's statistics, across a step's micro-batches."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.nested import map_tensors
from samestep.runtime.comm.broadcast import broadcast, copy_all, is_writable
from samestep.runtime.comm.group import Group
from samestep.step.passes.attributes import Attributes, AttributeSnapshot, Values

Place = tuple[str, str]  # A module's name, and the buffer's name in it.
_ABSENT: Any = object()
_of_steps: "weakref.WeakSet[Buffers]" = weakref.WeakSet()


@dataclass(slots=True)
class BufferSnapshot:
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    values: dict[Place, Tensor] = field(default_factory=dict)
    attributes: AttributeSnapshot = field(default_factory=AttributeSnapshot)
    # Only of modules that are not torch's own, and so may keep notes about their buffers.
    versions: dict[str, list[int]] = field(default_factory=dict)
    applied: set[str] = field(default_factory=set)


class BufferChanges(NamedTuple):
    """The buffers as a pass left them."""

    values: dict[Place, Tensor]
    replaced: frozenset[Place]
    attributes: Values


NO_CHANGES = BufferChanges({}, frozenset(), {})


class BufferLayout(NamedTuple):
    """What the other processes must learn before they can receive rank 0's `BufferChanges`."""

    # Each tensor's type, shape and strides, and whether it is on the CPU.
    forms: dict[Place, tuple[torch.dtype, tuple[int, ...], tuple[int, ...], bool]]
    replaced: frozenset[Place]
    attributes: Values


class Buffers:
    """Reads and rewrites buffers where they stand, since a module may replace or resize its own.

    A non-persistent buffer that appears or changes shape is a cache, and is left alone. But where a pass
    changes a module's plain attributes, such as a count of calls or the length of that cache, all of the
    module's state goes back, and is kept, together.

    Attributes:
        modules: By name. Each pass starts from their buffers.
        shared: The names of those whose changes are kept. The others' are dropped.
        others: The names of those that belong to another Step.
        noted: By module, the attributes that have been kept with its buffers.
    """

    def __init__(self, model: nn.Module) -> None:
        self.own = dict(model.named_modules())
        self.modules, self.shared = dict(self.own), set(self.own)
        self.noted: dict[str, set[str]] = {}
        self.others: set[str] = set()
        self._layout = BufferLayout({}, frozenset(), {})
        self._attributes, self._is_trial = Attributes(), True
        self._index()

    def join_other_steps(self) -> None:
        """A GAN's generator runs the discriminator too, whose buffers would then follow the process count."""
        for other in _of_steps:
            self.include_others(other.own.values())
            other.include_others(self.own.values())
        _of_steps.add(self)

    def leave_other_steps(self) -> None:
        """Later ones will not hold its modules."""
        _of_steps.discard(self)

    def include_training_state(self) -> None:
        """For an evaluation, which must leave whatever a Step keeps as it was."""
        for other in _of_steps:
            self.include_others(other.modules[name] for name in other.shared)

    def include_others(self, modules: Iterable[nn.Module]) -> None:
        self.others.update(self.include({f"other {id(module)}": module for module in modules}))

    def include(self, modules: Mapping[str, nn.Module]) -> list[str]:
        """Returns the names of those that are new."""
        known = set(map(id, self.modules.values()))
        new = {
            name: module
            for name, module in modules.items()
            if id(module) not in known and isinstance(module._buffers, dict)
        }
        self.modules = self.modules | new if new else self.modules
        self._index()
        return list(new)

    def put_on_trial(self, modules: Mapping[str, nn.Module]) -> None:
        """Have passes start from their state too, before it is known whether they change any."""
        self._is_trial = True
        self.include(modules)

    def share_changed(self, start: BufferSnapshot) -> frozenset[str]:
        """The modules on trial that the pass has changed, whose changes are kept from now on."""
        names = set(self.modules) - self.shared - self.others
        changed = names.intersection(self._ruled(start)) if names else set()
        for name, key in start.values if names else ():
            if name in names and name not in changed:
                now, then = self._tables[name].get(key), start.values[name, key]
                if not (_fits(now, then) and torch.equal(*map(_as_bytes, (now, then)))):
                    changed.add(name)
        self.shared |= changed
        return frozenset(changed)

    def end_trial(self) -> None:
        """From now on, only what is known to change is followed, which costs less."""
        if self._is_trial:
            kept, self._is_trial = self.shared | self.others, False
            self.modules = {name: module for name, module in self.modules.items() if name in kept}
            self._index()

    def snapshot(self) -> BufferSnapshot:
        start = BufferSnapshot(attributes=self._attributes.snapshot())
        if not any(self._tables.values()):
            return start
        start.tables = {name: dict(table.items()) for name, table in self._tables.items() if table}
        start.values = _copies(dict(self.present()))
        start.versions = {name: self._versions(name) for name in self._foreign.intersection(start.tables)}
        return start

    def restore(self, start: BufferSnapshot) -> None:
        ruled = self._ruled(start)
        for name, keys in ruled.items():
            self._attributes.put_back(name, keys, start.attributes)
        start.applied.clear()
        if not start.tables and not any(self._tables.values()):
            return
        targets, sources = [], []
        for name, table in self._tables.items():
            for key, now in list(table.items()) if table else ():
                then, saved = start.tables.get(name, {}).get(key, _ABSENT), start.values.get((name, key))
                if now is not then or (saved is not None and not _fits(now, saved)):
                    if name not in ruled and self._is_cache((name, key), now, saved):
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

    def rewind(self, start: BufferSnapshot) -> None:
        """As `restore`, in the middle of a pass that will go on. It learns nothing from what it finds."""
        exempt, attributes = set(self._attributes.exempt), start.attributes
        self.restore(
            replace(
                start,
                tables={name: dict(table) for name, table in start.tables.items()},
                attributes=replace(attributes, tensors=dict(attributes.tensors)),
                applied=set(start.applied),
            )
        )
        self._attributes.exempt = exempt

    def changed_by_passes(self) -> set[str]:
        """The modules in which they have changed plain attributes."""
        return {*self.noted, *self._attributes.exempt}.intersection(self.modules)

    def ignore(self, keys: Mapping[int, Collection[str]]) -> None:
        """By the id of a module's attributes."""
        self._attributes.ignored = keys

    def changes(self, start: BufferSnapshot) -> BufferChanges:
        ruled = {name: keys for name, keys in self._ruled(start).items() if name in self.shared}
        if not (ruled or start.tables or any(self._tables.values())):
            return NO_CHANGES
        kept = {
            place: tensor
            for place, tensor in self.present()
            if place[0] in self.shared
            and (place[0] in ruled or not self._is_cache(place, tensor, start.values.get(place)))
        }
        replaced = [p for p, tensor in kept.items() if tensor is not start.tables.get(p[0], {}).get(p[1])]
        replaced += [p for p in start.values.keys() - kept.keys() if p[0] in self.shared and self.persists(p)]
        attributes = {
            name: self._attributes.read(name, {*keys, *self.noted.get(name, ())}, start.attributes)
            for name, keys in ruled.items()
        }
        return BufferChanges(_copies(kept), frozenset(replaced), attributes)

    def apply(self, changes: BufferChanges, start: BufferSnapshot | None = None) -> None:
        """With `start`, a later `restore` to it undoes this."""
        for name, values in changes.attributes.items():
            if name in self.modules:
                self._attributes.write(self.modules[name], name, values)
                self.shared.add(name)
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

    def new_layout(self, kept: BufferChanges) -> BufferLayout | None:
        """On rank 0. None if the others know it already."""
        forms = {place: (t.dtype, tuple(t.shape), t.stride(), t.is_cpu) for place, t in kept.values.items()}
        if not kept.attributes and not self._layout.attributes and (forms, kept.replaced) == self._layout[:2]:
            return None
        return BufferLayout(forms, kept.replaced, map_tensors(kept.attributes, _Travelling.of))

    def learn(self, layout: BufferLayout | None) -> None:
        if layout is not None:
            self._layout = layout

    def adopt(
        self, group: Group, device: torch.device, kept: BufferChanges, start: BufferSnapshot | None = None
    ) -> None:
        """Every process takes rank 0's `kept`."""
        if group.rank != 0:
            values = {
                place: torch.empty_strided(shape, strides, dtype=kind, device="cpu" if on_cpu else device)
                for place, (kind, shape, strides, on_cpu) in self._layout.forms.items()
            }
            attributes = map_tensors(self._layout.attributes, lambda leaf: leaf.to(device))
            kept = BufferChanges(values, self._layout.replaced, attributes)
        if any(kept):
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
        followed = self.modules.keys() if self._is_trial else self._foreign | self.noted.keys()
        self._attributes.follow(
            {name: m for name, m in self.modules.items() if name in followed}, thorough=self._is_trial
        )

    def _is_cache(self, place: Place, now: Tensor | None, saved: Tensor | None) -> bool:
        return not self.persists(place) and (saved is None or not _fits(now, saved))

    def _versions(self, name: str) -> list[int]:
        tensors = self._tables[name].values()
        return [0 if tensor is None or tensor.is_inference() else tensor._version for tensor in tensors]

    def _ruled(self, start: BufferSnapshot) -> dict[str, list[str]]:
        """The changed attributes of each module that follows the rule with them."""
        attributes, held = self._attributes, start.attributes
        return {
            name: keys
            for name, keys in attributes.changed(held).items()
            if attributes.follows_rule(name, keys, held)
            or name in start.applied
            or self._was_written(name, start)
        }

    def _was_written(self, name: str, start: BufferSnapshot) -> bool:
        if name not in start.versions:
            return False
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


def is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _copies(tensors: dict[Place, Tensor]) -> dict[Place, Tensor]:
    copies = [torch.empty_like(tensor) for tensor in tensors.values()]
    copy_all(copies, [tensor.detach() for tensor in tensors.values()])
    return dict(zip(tensors, copies, strict=True))


def _fits(tensor: Tensor | None, saved: Tensor) -> bool:
    return tensor is not None and tensor.shape == saved.shape and tensor.dtype == saved.dtype


def _as_bytes(tensor: Any) -> Tensor:
    return torch.as_tensor(tensor).detach().resolve_conj().flatten().clone().view(torch.uint8)
