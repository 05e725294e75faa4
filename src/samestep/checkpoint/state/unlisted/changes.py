"""What callbacks have changed, in themselves and in the model's settings, with or without a `state_dict`."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.checkpoint.format.values import Encoder
from samestep.errors import CheckpointError
from samestep.nested import map_leaves, tensors_in
from samestep.runtime.devices.checksum import checksums, is_plain_tensor
from samestep.runtime.objects.members import attributes
from samestep.runtime.objects.origin import package_of, users_classes
from samestep.runtime.objects.walk import is_service, items_of, walk
from samestep.runtime.rng.generators import get_state, is_generator, set_state
from samestep.step.dtensors import divided_like, is_sharded, local, stand_in
from samestep.step.step import Step, parts_of

_MODEL = "the model"
# Their helpers hold state, as AdaLoRA's budget does, and no connection or cache.
_KNOWN_PACKAGES = ("peft", "trl")
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
# A number this near the time of day is a moment or a deadline of this process's.
_MONTH_SECONDS = 30 * 86400


class _Entry(NamedTuple):
    """An attribute or an item that holds nothing but state."""

    holder: Any
    key: Any
    value: Any
    # Its state, in the forms that a checkpoint holds, with the way to put that back.
    kind: str
    state: Any


class Changes:
    """Build it before a resume. It keeps what has changed since, by the path that leads to it."""

    def __init__(
        self,
        roots: Callable[[], Mapping[str, Any]],
        step: Step,
        elsewhere: Collection[Any],
        leaves_out: Callable[[Any, Any], bool] = lambda holder, key: False,
        alike: nn.Module | None = None,
    ) -> None:
        """What is `elsewhere`, or what it `leaves_out`, is saved in another way or is no state.

        Roots whose name starts with "the" are libraries' objects, of which only public settings are kept.
        What passes write to the module `alike` is the same on all processes, and is kept too.
        """
        self._roots, self._step, self._elsewhere, self._leaves_out = roots, step, elsewhere, leaves_out
        self._alike = alike
        self._started = [clock() for clock in _CLOCKS]
        self._marks: list[dict[str, object]] = []
        self.look()

    def look(self) -> None:
        """At a point that a resumed run comes to as well, before it is loaded."""
        self._marks.append(
            {path: _mark(entry.state) for path, entry in self._entries(with_methods=False)[0].items()}
        )

    def state_dict(self, *, is_stopping: bool) -> dict[str, Any]:
        changed = {
            path: entry
            for path, entry in self._entries()[0].items()
            if not self._is_a_time(entry.value)
            and (
                (mark := _mark(entry.state)) is None or any(mark != marks.get(path) for marks in self._marks)
            )
        }
        # Flags alone may be why it stops, and would stop it again.
        has_more = {_root(path) for path, entry in changed.items() if type(entry.value) is not bool}
        return {
            path: (entry.kind, entry.state)
            for path, entry in changed.items()
            if not is_stopping or _root(path) in has_more or _is_librarys(path)
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> list[str]:
        """Returns the paths of the tensors whose holder is not there."""
        self._fill_defaults(state)
        (entries, holders), roots, lost = self._entries(with_methods=False), {_MODEL, *self._roots()}, []
        parameters = dict(self._step.model.named_parameters())
        for path, (kind, saved) in state.items():
            above, _, name = path.rpartition("/")
            now: Any
            holder, key, now = entries[path][:3] if path in entries else (holders.get(above), name, None)
            if kind == "methods" and _has_methods(now):
                now.load_state_dict(saved)
            elif kind == "generator" and is_generator(now):
                set_state(now, saved)
            elif holder is not None and kind in ("data", "by parameter", "by id"):
                if kind != "data":
                    saved = {(id if kind == "by id" else _same)(parameters[n]): v for n, v in saved.items()}
                _put(holder, key, _merged(now, saved), now)
            elif _root(path) in roots and (kind != "data" or next(tensors_in(saved), None) is not None):
                lost.append(path)
        return lost

    def _fill_defaults(self, paths: Collection[str]) -> None:
        """A `defaultdict` of meters makes them itself."""
        entries, holders = self._entries(with_methods=False)
        for place, held in (holders | {path: entry.value for path, entry in entries.items()}).items():
            if isinstance(held, defaultdict) and held.default_factory is not None:
                inside = (path.removeprefix(f"{place}/") for path in paths if path.startswith(f"{place}/"))
                for key in dict.fromkeys(path.partition("/")[0] for path in inside if "/" in path):
                    held.setdefault(int(key) if key.isdecimal() else key, held.default_factory())

    def _entries(self, *, with_methods: bool = True) -> tuple[dict[str, _Entry], dict[str, Any]]:
        """Also their holders. Without `with_methods`, no `state_dict` is called."""
        model, buffers = self._step.model, parts_of(self._step).setup.buffers
        own, entries = set(map(id, model.modules())), dict[str, _Entry]()
        elsewhere = {*map(id, self._elsewhere), *(id(table) for table in (self._step, self._step.optimizer))}
        reader = _Reader(model, with_methods=with_methods)
        # What passes change follows the buffers' rule, and a cache's length belongs with its buffer.
        ruled = {id(buffers.modules[name]) for name in buffers.changed_by_passes()} - {id(self._alike)}

        def inside(path: str, holder: Any) -> Iterator[tuple[str, Any]]:
            is_own = id(holder) in own
            is_ruled = is_own and (id(holder) in ruled or bool(holder._non_persistent_buffers_set))
            for at, (key, value) in enumerate(_members(holder, is_own=is_own)):
                inner = f"{path}/{key if type(key) in (str, int) else at}"
                if (
                    id(value) in elsewhere
                    or (is_own and isinstance(value, Tensor))
                    or self._leaves_out(holder, key)
                ):
                    continue
                if _is_librarys(path) and path in roots and path != _MODEL and key.startswith("_"):
                    continue
                if _is_librarys(path) and any(tensor.grad_fn for tensor in tensors_in(value)):
                    continue  # A pass's.
                if (read := reader.read(value)) is not None:
                    # Its helpers are followed all the same, so that their paths last.
                    is_kept = not is_ruled or (
                        holder is self._alike and isinstance(value, dict | list | deque)
                    )
                    entries.update({inner: _Entry(holder, key, value, *read)} if is_kept else {})
                elif _opens(value, of_library=_is_librarys(path)):
                    yield inner, value

        roots = {_MODEL: model}
        for name, root in self._roots().items():
            if _has_methods(root):
                entries[name] = _Entry(
                    None, None, root, "methods", root.state_dict() if with_methods else None
                )
            else:
                roots[name] = root
        for name, parameter in model.named_parameters():
            trains = parameter.requires_grad
            entries[f"{_MODEL}.{name}/requires_grad"] = _Entry(
                parameter, "requires_grad", trains, "data", trains
            )
        holders = {path: value for path, value, _ in walk(roots, inside, lambda _: False)}
        return entries, holders

    def _is_a_time(self, value: Any) -> bool:
        return type(value) is float and (
            abs(value - time.time()) < _MONTH_SECONDS
            or any(start <= value <= clock() for start, clock in zip(self._started, _CLOCKS, strict=True))
        )


class _Reader:
    def __init__(self, model: nn.Module, *, with_methods: bool) -> None:
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._memory = set(map(_memory, (*model.parameters(), *model.buffers()))) - {0}
        self._with_methods = with_methods

    def read(self, value: Any) -> tuple[str, Any] | None:
        """The kind and the state of a value that holds nothing else."""
        kind, state = "data", value
        if is_generator(value):
            kind, state = "generator", get_state(value)
        elif _has_methods(value):
            kind, state = "methods", value.state_dict() if self._with_methods else None
        elif type(value) is dict and value:
            for name, keys, number_of in (("by parameter", Tensor, id), ("by id", int, _same)):
                if all(isinstance(key, keys) and number_of(key) in self._names for key in value):
                    kind, state = name, {self._names[number_of(key)]: item for key, item in value.items()}
        if kind != "methods" and any(_memory(t) in self._memory for t in tensors_in(state)):
            return None
        try:
            Encoder().encode(map_leaves(state, _form, is_sharded), "")
        except (CheckpointError, RecursionError):
            return None
        return kind, state


def _members(holder: Any, *, is_own: bool) -> list[tuple[Any, Any]]:
    members = [*items_of(holder), *attributes(holder).items()]
    if isinstance(holder, nn.Module) and not is_own:
        members += [*holder._parameters.items(), *holder._buffers.items()]
    return members


def _opens(value: Any, *, of_library: bool) -> bool:
    kind = type(value)
    if issubclass(kind, dict | list | tuple | deque | nn.Module) or users_classes(kind):
        return True
    if package_of(kind.__module__) in _KNOWN_PACKAGES or kind.__name__.endswith("Config"):
        return True
    return not (of_library or isinstance(value, Tensor) or callable(value) or is_service(value))


def _has_methods(value: Any) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not isinstance(value, nn.Module)


def _mark(state: Any) -> object:
    """None for shards, of which some processes' may have changed and others' not."""
    if any(map(is_sharded, tensors_in(state))):
        return None
    try:
        encoded = (encoder := Encoder()).encode(state, "")
    except CheckpointError:  # The save will say why.
        return None
    return repr(encoded), checksums(encoder.tensors.values())


def _merged(now: Any, saved: Any) -> Any:
    """`now` with the saved values, where it can take them, since others may refer to it."""
    if isinstance(now, Tensor) and isinstance(saved, Tensor):
        return (
            now.copy_(divided_like(now, saved))
            if (now.shape, now.dtype) == (saved.shape, saved.dtype)
            else saved
        )
    if isinstance(now, dict) and isinstance(saved, dict):
        items = {key: _merged(now.get(key), value) for key, value in saved.items()}
        now.clear()
        now.update(items)
        return now
    if type(now) is type(saved) is list:
        now[:] = [*map(_merged, now, saved), *saved[len(now) :]]
        return now
    return saved


def _put(holder: Any, key: Any, value: Any, now: Any) -> None:
    if value is now and now is not None:
        return
    if isinstance(holder, dict) or (isinstance(holder, list | deque) and isinstance(key, int)):
        holder[key] = value
    elif not isinstance(holder, list | deque | tuple):
        (setattr if isinstance(holder, nn.Module) else object.__setattr__)(holder, key, value)


def _memory(tensor: Tensor) -> int:
    rows = local(tensor)
    return rows.untyped_storage().data_ptr() if is_plain_tensor(rows) else id(tensor)


def _form(sharded: Tensor) -> Tensor:
    return stand_in(sharded.shape, sharded.dtype, torch.device("cpu"))


def _root(path: str) -> str:
    return path.partition("/")[0].partition(".")[0]


def _is_librarys(path: str) -> bool:
    return path.startswith("the ")


def _same(value: Any) -> Any:
    return value
