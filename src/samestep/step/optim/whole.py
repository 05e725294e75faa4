"""Runs any optimizer as a plain loop does: one `step()` on the model's own parameters, with `.grad` set."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn, optim

from samestep.runtime.comm.collectives import noticing_collectives
from samestep.step.dtensors import is_sharded, whole
from samestep.step.optim.divided import join, part_of
from samestep.step.optim.masters import Masters
from samestep.step.optim.objects import OptimizerObjects
from samestep.step.optim.saved_state import SavedOptimizer
from samestep.step.optim.updater import (
    SavedPieces,
    Updater,
    fit,
    is_known_to_shard,
    note,
    state_of,
    touched_rows,
)
from samestep.step.pieces import Piece

_WATCHED_UPDATES = 16  # And then each power of two.


class WholeOptimizer(Updater):
    """For classes that samestep does not know, and for torch's own when they have hooks.

    The optimizer's other methods, such as `eval` or `sync_lookahead`, see what its `step` saw: the master
    weights and the gradients.
    """

    def __init__(self, optimizer: optim.Optimizer, model: nn.Module, processes: int) -> None:
        super().__init__(optimizer, processes)
        self._objects = OptimizerObjects(optimizer, model)
        self.masters = Masters(self._objects)
        self._saved_state = None if is_known_to_shard(optimizer) else SavedOptimizer(self._objects)
        self._adopted: set[Tensor] = set()
        # Of the latest update. None for one that is gone, as after a resume.
        self._gradients: dict[Tensor, Tensor | None] = {}
        self._inside, self._updates = False, count()
        for each in self._objects.optimizers:
            for name in _methods(each):
                vars(each)[name] = _Method(each, name, self._call)

    @property
    def can_shard(self) -> bool:
        """A wrapper's state has no owners, and schedule-free `train` and `eval` move every weight."""
        is_simple = len(self._objects.optimizers) == 1 and not hasattr(self.optimizer, "eval")
        return is_simple and self._saved_state is not None  # Or it is one of torch's, with hooks.

    def adopt(self) -> None:
        own = [parameter for parameter, pieces in self.pieces.items() if self.updates(pieces[0])]
        for parameter in set(self.masters.values).difference(own):
            del self.masters.values[parameter]
        self._take_shards()
        self.masters.cover(own)
        new = set(own) - self._adopted
        self._adopted |= new
        # The optimizer may have been built before the model moved to the device.
        for optimizer in self._objects.optimizers:
            for group in optimizer.param_groups:
                for parameter in new.intersection(group["params"]):
                    if not parameter.is_cpu and isinstance(state := state_of(optimizer).get(parameter), dict):
                        fit(state, parameter, group)

    def _take_shards(self) -> None:
        """A sharded parameter's owner updates it whole, and has its state whole. A joint call."""
        state = state_of(self.optimizer)
        for parameter, (piece, *_) in self.pieces.items():
            if piece.stand_in is None:
                continue
            self.masters.stand_in = True
            for name, value in list(state.get(parameter, {}).items()):
                if is_sharded(value):  # The optimizer has made it like the parameter, when it was built.
                    state[parameter][name] = whole(value, "dividing optimizer state", to=piece.owner)
            if self.updates(piece):
                self.masters.wholes[parameter] = piece.stand_in.requires_grad_()
            else:
                state.pop(parameter, None)

    def uncut(self, parameter: Tensor) -> None:
        del self.pieces[parameter]
        self._adopted.discard(parameter)
        self.masters.values.pop(parameter, None)
        self.masters.wholes.pop(parameter, None)
        self._gradients.pop(parameter, None)

    def drop_state(self, parameter: Tensor) -> None:
        for optimizer in self._objects.optimizers:
            state_of(optimizer).pop(parameter, None)

    def begin_step(self) -> None:
        super().begin_step()
        self._gradients = dict.fromkeys(self._gradients)

    def step(self, gradients: Mapping[Piece, Tensor]) -> None:
        sparse = any(isinstance(optimizer, optim.SparseAdam) for optimizer in self._objects.optimizers)
        self._gradients = {}
        for parameter, pieces in self.pieces.items():
            if pieces[0] in gradients:
                gradient = gradients[pieces[0]]
                if len(pieces) > 1:
                    gradient = torch.cat([gradients[piece] for piece in pieces]).view(parameter.shape)
                elif self.rank is not None:
                    gradient = gradient.clone()  # An owner's lies in a buffer that the next step fills.
                self._gradients[parameter] = touched_rows(gradient) if sparse else gradient
        with self._as_in_a_plain_loop(self._gradients), ExitStack() as cleanup:
            for group in self.optimizer.param_groups if self.rank is not None else ():
                cleanup.callback(group.__setitem__, "params", group["params"])
                group["params"] = [parameter for parameter in group["params"] if parameter.grad is not None]
            if (updates := next(self._updates)) < _WATCHED_UPDATES or updates.bit_count() == 1:
                cleanup.enter_context(noticing_collectives(self._refuse_collective))
            try:
                self.optimizer.step()
            except RuntimeError as error:
                if "does not require grad" not in str(error):
                    raise
                raise ValueError(
                    f"{type(self.optimizer).__name__} differentiates the gradients again, which needs "
                    "backward(create_graph=True), and Step keeps no graph. Use a first-order optimizer."
                ) from error

    def states(self) -> dict[Piece, dict[str, Any]]:
        own = [parameter for parameter, pieces in self.pieces.items() if self.updates(pieces[0])]
        live = {parameter: state_of(self.optimizer)[parameter] for parameter in filter(self.has_state, own)}
        states = self._saved_state.states(live) if self._saved_state else live
        found: dict[Piece, dict[str, Any]] = {}
        for parameter in own:
            for piece in self.pieces[parameter]:
                saved = found[piece] = {}
                if parameter in states:
                    saved["state"] = (
                        states[parameter] if piece.chunk is None else part_of(piece, live[parameter])
                    )
                if parameter in self.masters.values:
                    saved["master"] = piece.of(self.masters.values[parameter])
        return found

    def shared_state(self) -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
        if self._saved_state is None:
            return super().shared_state()
        live = {p: state_of(self.optimizer)[p] for p in self.pieces if self.has_state(p)}
        groups, rest = self._saved_state.rest(live, divided=self.rank is not None)
        names = self._objects.model.named_parameters()
        return groups, rest | {"with_gradient": [name for name, p in names if p in self._gradients]}

    def load(
        self,
        groups: list[dict[str, Any]],
        pieces: SavedPieces,
        rest: Mapping[str, Any] | None,
        fresh: Collection[str],
    ) -> None:
        states: dict[Tensor, Any] = {}
        for parameter, parts in self.pieces.items():
            saved = [each for piece in parts if self.updates(piece) and (each := pieces(piece)) is not None]
            if not saved:
                continue
            found = [each.get("state") for each in saved]
            states[parameter] = found[0] if len(parts) == 1 else join(parts, found) or None
            if (master := self.masters.values.get(parameter)) is not None:
                for piece, each in zip(parts, saved, strict=True):
                    piece.of(master).copy_(each.get("master", piece.weights().detach()))
        if self._saved_state is not None and rest is not None:
            if self.settled:
                self._objects.rewind()
                for group, saved_group in zip(self.optimizer.param_groups, groups, strict=True):
                    for key in group.keys() - {*saved_group, "params", "param_names"} if saved_group else ():
                        del group[key]
            self._saved_state.load(states, groups, rest, fresh)
            named = dict(self._objects.model.named_parameters())
            self._gradients = {named[name]: None for name in rest["with_gradient"] if name in named}
        else:
            self._load_plainly(states, groups)

    def _refuse_collective(self, place: str) -> None:
        self.promise.refuse(
            "optimizer",
            f"{type(self.optimizer).__name__} calls a torch.distributed collective {place}, so its updates "
            "or its state may follow the number of processes. Step has summed the gradients already: use the "
            "optimizer's form for a single process.",
        )

    def _load_plainly(self, states: Mapping[Tensor, Any], groups: list[dict[str, Any]]) -> None:
        """All there is of torch's own optimizers, and all that older checkpoints have of any."""
        live = state_of(self.optimizer)
        group_of: dict[Tensor, dict[str, Any]] = {}
        for group, values in zip(self.optimizer.param_groups, groups, strict=True):
            group.update(copy.deepcopy(values))
            group_of |= dict.fromkeys(group["params"], group)
        for parameter, state in states.items():
            live.pop(parameter, None)
            if state is not None:
                state = copy.deepcopy(dict(state))
                # It may keep state in half precision on purpose.
                narrow = {name: value.dtype for name, value in state.items() if isinstance(value, Tensor)}
                fit(state, parameter, group_of.get(parameter, {}))
                live[parameter] = state | {name: state[name].to(dtype) for name, dtype in narrow.items()}
        if inner := [each for each in self._objects.optimizers[1:] if state_of(each) is not live]:
            note(
                f"The checkpoint is from a release that did not save the {type(inner[0]).__name__} inside "
                f"{type(self.optimizer).__name__}, so its state starts afresh. Later checkpoints have it.",
                "lost-state",
            )

    def _call(self, name: str, method: Callable[[], Any]) -> Any:
        """One of the optimizer's methods, which the script or the optimizer itself has called."""
        if self._inside:
            return method()
        if name == "zero_grad":
            self._gradients = {}
        elif name == "state_dict":
            return self.guarded(method())
        self.may_have_state |= name == "load_state_dict"
        if name in ("zero_grad", "add_param_group") or any(map(is_sharded, self.parameters())):
            return method()
        if not self.pieces and name == "load_state_dict":  # torch gives the state its parameter's type.
            self.masters.cover(parameter for parameter in self.parameters() if parameter.requires_grad)
        gradients = {p: p.grad for p in self.parameters() if p.grad is not None} or self._gradients
        before = {} if self.is_whole else {parameter: parameter.detach().clone() for parameter in self.pieces}
        with self._as_in_a_plain_loop(gradients):
            result = method()
        if not all(map(torch.equal, before, before.values())):
            note(
                f"{type(self.optimizer).__name__}.{name}() changed weights from this process's share of the "
                "state, so the processes' models now differ. Drop shard_optimizer=True.",
            )
        return result

    @contextmanager
    def _as_in_a_plain_loop(self, gradients: Mapping[Tensor, Tensor | None]) -> Iterator[None]:
        before = {parameter: parameter.grad for parameter in gradients}
        with ExitStack() as cleanup:
            cleanup.callback(_set_gradients, before)
            stand_ins = cleanup.enter_context(self.masters.lent(gradients))
            holders = [stand_ins.get(parameter, parameter) for parameter in gradients]
            cleanup.callback(_set_gradients, dict.fromkeys(holders))
            for holder, gradient in zip(holders, gradients.values(), strict=True):
                holder.grad = torch.zeros_like(holder) if gradient is None else gradient.to(holder.dtype)
            self._inside = True
            try:
                yield
            finally:
                self._inside = False


class _Method:
    """Stands among an optimizer's attributes, in front of its class's method."""

    def __init__(self, optimizer: optim.Optimizer, name: str, around: Callable[..., Any]) -> None:
        update_wrapper(self, getattr(type(optimizer), name).__get__(optimizer))
        self._optimizer, self._name, self._around = optimizer, name, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = getattr(type(self._optimizer), self._name)
        return self._around(self._name, partial(method, self._optimizer, *args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy of the optimizer, it is just the method."""
        return partial, (_call_method, self._optimizer, self._name)


def _call_method(optimizer: optim.Optimizer, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(optimizer), name)(optimizer, *args, **kwargs)


def _methods(optimizer: optim.Optimizer) -> list[str]:
    return [
        name
        for name, _ in inspect.getmembers_static(type(optimizer), inspect.isfunction)
        if not name.startswith(("_", "register_"))
        and name != "step"
        # A copy has the methods that `_Method` left it.
        and (name not in vars(optimizer) or getattr(vars(optimizer)[name], "func", None) is _call_method)
    ]


def _set_gradients(gradients: Mapping[Tensor, Tensor | None]) -> None:
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
