"""Runs one of torch's optimizers on the pieces that this process owns, so that its state shards by itself."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim

from samestep.step.dtensors import is_sharded
from samestep.step.optim.divided import DividedState, PartialTensor, as_plain_tensor, join, note_read, part_of
from samestep.step.optim.updater import (
    SavedPieces,
    Updater,
    fit,
    follow_edits,
    laid_out_like,
    touched_rows,
)
from samestep.step.pieces import Piece, sum_dtype

# State that torch makes only at a parameter's first step, by the setting that a resume may turn on.
_OPTIONAL_STATE: dict[type, dict[str, str]] = {
    optim.Adam: {"amsgrad": "max_exp_avg_sq"},
    optim.AdamW: {"amsgrad": "max_exp_avg_sq"},
    optim.RMSprop: {"momentum": "momentum_buffer", "centered": "grad_avg"},
}


class OwnedOptimizer(Updater):
    """In a step, the optimizer sees a *target* for each piece: the parameter, a chunk, or fp32 masters.

    Between steps, `optimizer.state` is keyed by parameters, and by the targets of chunks.
    """

    def __init__(self, optimizer: optim.Optimizer, processes: int) -> None:
        super().__init__(optimizer, processes)
        self._targets: dict[Piece, Tensor] = {}
        self._group_of: dict[Piece, int] = {}
        self._strides: dict[Piece, tuple[int, ...]] = {}
        self._without_foreach: list[int] = []
        self._state = DividedState(self, {})
        self._hooks = [
            optimizer.register_state_dict_pre_hook(self._show_whole_states),
            optimizer.register_state_dict_post_hook(self._show_divided_state),
            optimizer.register_load_state_dict_pre_hook(self._keep_loaded),
            optimizer.register_load_state_dict_post_hook(self._take_loaded),
        ]

    def adopt(self) -> None:
        if self.optimizer.state is not self._state:
            self._state = self.optimizer.state = DividedState(self, self.optimizer.state)
        groups = self.optimizer.param_groups
        self._group_of = {
            piece: number
            for number, group in enumerate(groups)
            for parameter in group["params"]
            for piece in self.pieces.get(parameter, ())
            if self.updates(piece)
        }
        self._without_foreach = [
            number for number, group in enumerate(groups) if not all(map(_suits_foreach, group["params"]))
        ]
        for parameter, pieces in self.pieces.items():
            whole = dict.pop(self._state, parameter, None)
            for piece in filter(self.updates, pieces):
                if piece not in self._targets:
                    self._targets[piece] = _make_target(piece)
                if whole:
                    self._put(piece, _own_part(piece, whole, self.optimizer.defaults))
                elif state := self._get(piece):
                    self._put(piece, state)
        self._state.touched = False

    def uncut(self, parameter: Tensor) -> None:
        self.assemble(parameter)
        for piece in self.pieces.pop(parameter):
            self._targets.pop(piece, None)
            self._strides.pop(piece, None)

    def drop_state(self, parameter: Tensor) -> None:
        self.optimizer.state.pop(parameter, None)

    def release(self) -> None:
        """Leave the optimizer, with no state of any piece, to another updater."""
        for parameter in list(self.pieces):
            self.uncut(parameter)
            self.drop_state(parameter)
        for hook in self._hooks:
            hook.remove()
        self.optimizer.state = defaultdict(dict, dict.items(self._state))

    def step(self, gradients: Mapping[Piece, Tensor]) -> None:
        self._follow_state()
        chosen: list[list[Piece]] = [[] for _ in self.optimizer.param_groups]
        masters, renamed = [], []
        sparse = isinstance(self.optimizer, optim.SparseAdam)
        for piece, gradient in gradients.items():
            if (number := self._group_of.get(piece)) is None:
                continue
            target = self._targets[piece]
            if target is not piece.parameter and self._follow_weights(piece, target):
                masters.append(piece)
            if (stride := target.stride()) != self._strides.get(piece):
                self._strides[piece] = stride
                self._refit(piece)
            if gradient.stride() != stride:
                gradient = laid_out_like(target, gradient)
            target.grad = touched_rows(gradient) if sparse else gradient
            chosen[number].append(piece)
            if target is not piece.parameter and piece.chunk is None:
                renamed.append((piece.parameter, target))
        turns = self._turns(chosen)
        self._rekey(renamed)
        try:
            for turn in turns:
                self._step_on([[self._targets[piece] for piece in pieces] for pieces in turn])
        finally:
            self._rekey([(target, parameter) for parameter, target in renamed])
        if masters:
            torch._foreach_copy_([piece.weights() for piece in masters], [self._targets[p] for p in masters])

    def states(self) -> dict[Piece, dict[str, Any]]:
        self._follow_state()
        return {
            piece: ({"state": state} if (state := self._get(piece)) else {})
            | ({"master": target} if target.dtype != piece.parameter.dtype else {})
            for piece, target in self._targets.items()
        }

    def load(
        self,
        groups: list[dict[str, Any]],
        pieces: SavedPieces,
        rest: Mapping[str, Any] | None,
        fresh: Collection[str],
    ) -> None:
        self._follow_state()
        for group, values in zip(self.optimizer.param_groups, groups, strict=True):
            group.update(copy.deepcopy(values))
        for piece, target in self._targets.items():
            if (saved := pieces(piece)) is None:
                continue
            dict.pop(self._state, self._key(piece), None)
            if "state" in saved:
                self._put(piece, copy.deepcopy(dict(saved["state"])))
            if target.dtype != piece.parameter.dtype:
                target.copy_(saved.get("master", piece.weights().detach()))

    def assemble(self, parameter: Any) -> None:
        if len(pieces := self.pieces.get(parameter, ())) < 2:
            return
        states = [
            dict.pop(self._state, self._targets[piece], None) if piece in self._targets else None
            for piece in pieces
        ]
        if any(states) and parameter.numel() == sum(piece.size for piece in pieces):
            dict.__setitem__(self._state, parameter, join(pieces, states))
            self._state.touched = True

    def assemble_all(self) -> None:
        for parameter in self.pieces if self.is_whole else ():
            self.assemble(parameter)

    def is_elsewhere(self, parameter: Any) -> bool:
        return parameter in self.pieces and not any(map(self.updates, self.pieces[parameter]))

    def holds_state(self, parameter: Tensor) -> bool:
        keys = parameter, *(self._targets.get(piece) for piece in self.pieces[parameter])
        return any(dict.get(self._state, key) for key in keys)

    def whole_states(self) -> dict[Any, Any]:
        self._follow_state()
        chunks = {target for piece, target in self._targets.items() if piece.chunk is not None}
        whole = {key: state for key, state in dict.items(self._state) if key not in chunks}
        for parameter, pieces in self.pieces.items():
            states = [self._get(piece) for piece in pieces if piece in self._targets]
            if len(states) == len(pieces) > 1 and all(states):
                whole[parameter] = join(pieces, states)
        return whole

    def _follow_state(self) -> None:
        if self.optimizer.state is not self._state or self._state.touched:
            self.adopt()

    def _follow_weights(self, piece: Piece, target: Tensor) -> bool:
        """Follow what the script did to the weights since the last step. True for master weights."""
        weights = piece.weights().detach()
        if target.dtype == weights.dtype:
            target.data = weights
            return False
        if target.stride() != weights.stride():
            target.data = laid_out_like(weights, target)
        follow_edits(target, weights)
        state = self._get(piece) or {}
        if any(isinstance(value, Tensor) and value.dtype == weights.dtype for value in state.values()):
            self._refit(piece)  # The script made it like the parameter.
        return True

    def _turns(self, chosen: list[list[Piece]]) -> list[list[list[Piece]]]:
        """SGD takes another kernel for a list in which some have momentum yet and some do not."""
        groups = self.optimizer.param_groups
        if not isinstance(self.optimizer, optim.SGD):
            return [chosen]
        new = [
            [piece for piece in pieces if not self._get(piece)] if group["momentum"] else []
            for group, pieces in zip(groups, chosen, strict=True)
        ]
        if all(len(some) in (0, len(pieces)) for some, pieces in zip(new, chosen, strict=True)):
            return [chosen]
        first = {piece for some in new for piece in some}
        return [new, [[piece for piece in pieces if piece not in first] for pieces in chosen]]

    def _step_on(self, chosen: list[list[Tensor]]) -> None:
        groups = self.optimizer.param_groups
        listed = [group["params"] for group in groups]
        # torch would choose by the tensors that it is given, which follow ownership.
        undecided = [
            group
            for group in map(groups.__getitem__, self._without_foreach)
            if group.get("foreach", False) is None and not group.get("fused")
        ]
        try:
            for group, targets in zip(groups, chosen, strict=True):
                group["params"] = targets
            for group in undecided:
                group["foreach"] = False
            self.optimizer.step()
        finally:
            for group in undecided:
                group["foreach"] = None
            for group, parameters, targets in zip(groups, listed, chosen, strict=True):
                group["params"] = parameters
                for target in targets:
                    target.grad = None

    def _rekey(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        for old, new in pairs:
            if (state := dict.pop(self._state, old, None)) is not None:
                dict.__setitem__(self._state, new, state)

    def _key(self, piece: Piece) -> Tensor:
        return piece.parameter if piece.chunk is None else self._targets[piece]

    def _get(self, piece: Piece) -> dict[str, Any] | None:
        return dict.get(self._state, self._key(piece))

    def _put(self, piece: Piece, state: dict[str, Any]) -> None:
        target, number = self._targets[piece], self._group_of.get(piece)
        group = {} if number is None else self.optimizer.param_groups[number]
        for setting, name in _OPTIONAL_STATE.get(type(self.optimizer), {}).items():
            if group.get(setting) and name not in state:
                state[name] = torch.zeros_like(target)
        dict.__setitem__(self._state, self._key(piece), fit(state, target, group))

    def _refit(self, piece: Piece) -> None:
        if state := self._get(piece):
            self._put(piece, state)

    def _show_whole_states(self, optimizer: optim.Optimizer) -> None:
        optimizer.state = defaultdict(dict, self.whole_states())

    def _show_divided_state(self, optimizer: optim.Optimizer, state_dict: dict[str, Any]) -> Any:
        optimizer.state = self._state
        return self.guarded(state_dict)

    def _keep_loaded(self, _: optim.Optimizer, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def _take_loaded(self, optimizer: optim.Optimizer) -> None:
        """torch has rounded the state of half-precision parameters, which their masters keep in fp32."""
        loaded = vars(self).pop("_loaded")
        self.may_have_state |= bool(loaded["state"])
        numbers = [number for group in loaded["param_groups"] for number in group["params"]]
        for number, parameter in zip(numbers, self.parameters(), strict=False):
            if sum_dtype(parameter.dtype) != parameter.dtype and parameter in optimizer.state:
                state = optimizer.state[parameter]
                for name, value in loaded["state"].get(number, {}).items():
                    if isinstance(value, Tensor) and name in state and name != "step":
                        state[name] = value.to(parameter.device, torch.float32, copy=True)
        self.adopt()


def _make_target(piece: Piece) -> Tensor:
    weights = piece.weights()
    dtype = sum_dtype(weights.dtype)
    return weights if dtype == weights.dtype else weights.detach().to(dtype)


def _own_part(piece: Piece, whole: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    if is_sharded(filled := whole.get("sum", {})):  # Adagrad fills it at once, with one value.
        whole = whole | {
            "sum": torch.tensor(defaults["initial_accumulator_value"], dtype=filled.dtype).expand(
                filled.shape
            )
        }
    part = whole if piece.chunk is None else part_of(piece, whole)
    for name, value in part.items():
        if isinstance(value, PartialTensor) and as_plain_tensor(value).isnan().any():
            note_read()  # It was made from another parameter's.
        if isinstance(value, PartialTensor) or (isinstance(value, Tensor) and piece.chunk is not None):
            part[name] = as_plain_tensor(value).clone()
    return part


def _suits_foreach(parameter: Tensor) -> bool:
    """A subclass or a tensor with gaps takes the quick kernels from every tensor that is listed with it."""
    if not parameter.requires_grad or is_sharded(parameter):  # The optimizer gets its plain pieces.
        return True
    return type(parameter) in (Tensor, nn.Parameter) and (
        parameter.is_contiguous() or parameter.stride() == torch.empty_like(parameter, device="meta").stride()
    )
