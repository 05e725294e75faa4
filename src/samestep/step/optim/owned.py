"""Runs the user's optimizer on the pieces that this process owns, so that its state shards by itself."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim

from samestep.step.optim.pieces import Piece, cut, sum_dtype

# Exact types: a subclass may well look across elements or parameters.
_ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
}
_PER_PARAMETER = _ELEMENTWISE | {optim.Adafactor, optim.Muon, optim.SparseAdam}


def is_known_to_shard(optimizer: optim.Optimizer) -> bool:
    """Whether a parameter's update depends on no other parameter."""
    return type(optimizer) in _PER_PARAMETER


class OwnedOptimizer:
    """The optimizer sees a *target* for each piece: the parameter, a chunk of it, or fp32 master weights."""

    def __init__(self, optimizer: optim.Optimizer, rank: int | None, processes: int) -> None:
        """With `rank` None, this process updates every piece."""
        self.optimizer, self.rank = optimizer, rank
        self.pieces: dict[Tensor, list[Piece]] = {}
        self._processes = processes
        self._group_of: dict[Piece, int] = {}
        self._targets: dict[Piece, Tensor] = {}
        self._versions: dict[Tensor, int] = {}
        optimizer.register_state_dict_pre_hook(self._show_whole_state)
        optimizer.register_state_dict_post_hook(self._show_owned_state)
        optimizer.register_load_state_dict_post_hook(self._take_whole_state)

    @staticmethod
    def of(optimizer: optim.Optimizer, rank: int | None, processes: int) -> "OwnedOptimizer":
        """Steps that share an optimizer share its ownership too."""
        if "_samestep" not in vars(optimizer):
            vars(optimizer)["_samestep"] = OwnedOptimizer(optimizer, rank, processes)
        owned: OwnedOptimizer = vars(optimizer)["_samestep"]
        if owned.rank != rank:
            raise ValueError(
                "This optimizer's state was already divided under another reduction or shard_optimizer. "
                "Choose those before the first step, or build a new optimizer."
            )
        return owned

    def cut_new(self) -> list[Piece]:
        """Pieces for the parameters that train now, or have state, and have none yet."""
        new = []
        for number, group in enumerate(self.optimizer.param_groups):
            for parameter in group["params"]:
                if parameter not in self.pieces and (
                    parameter.requires_grad or parameter in self.optimizer.state
                ):
                    new += self.cut(parameter, number)
        return new

    def cut(self, parameter: Tensor, group: int) -> list[Piece]:
        pieces = self.pieces[parameter] = cut(parameter, divisible=type(self.optimizer) in _ELEMENTWISE)
        self._group_of |= dict.fromkeys(pieces, group)
        return pieces

    def adopt(self) -> None:
        """Once pieces have owners: make their targets, and divide any state that is held whole."""
        for parameter, pieces in self.pieces.items():
            whole = self.optimizer.state.pop(parameter, None)
            for piece in pieces:
                if self.rank not in (None, piece.owner):
                    continue
                if piece not in self._targets:
                    self._targets[piece] = _make_target(piece)
                if whole and self._targets[piece] is parameter:
                    self.optimizer.state[parameter] = self._on_device(piece, whole)
                elif whole:
                    parts = {name: _part(piece, value) for name, value in whole.items()}
                    self.optimizer.state[self._targets[piece]] = self._on_device(piece, parts)

    def step(self, gradients: Mapping[Piece, Tensor]) -> None:
        """Update those of these pieces that are this optimizer's. Call it with gradients off."""
        groups = self.optimizer.param_groups
        listed = [group["params"] for group in groups]
        chosen: list[list[Tensor]] = [[] for _ in groups]
        masters = []
        sparse = isinstance(self.optimizer, optim.SparseAdam)
        for piece, gradient in gradients.items():
            if (target := self._targets.get(piece)) is None:
                continue
            if target is not piece.parameter and self._refresh(piece, target):
                masters.append(piece)
            target.grad = _touched_rows(gradient) if sparse else gradient
            chosen[self._group_of[piece]].append(target)
        try:
            for group, targets in zip(groups, chosen, strict=True):
                group["params"] = targets
            self.optimizer.step()
        finally:
            for group, parameters, targets in zip(groups, listed, chosen, strict=True):
                group["params"] = parameters
                for target in targets:
                    target.grad = None
        if masters:
            torch._foreach_copy_([piece.weights() for piece in masters], [self._targets[p] for p in masters])
            self._versions |= {self._targets[piece]: piece.parameter._version for piece in masters}

    def state_of(self, piece: Piece) -> dict[str, Any]:
        """What a checkpoint keeps of a piece that this process updates. Empty before its first update."""
        target = self._targets[piece]
        saved = {"state": state} if (state := self.optimizer.state.get(target)) else {}
        return saved | {"master": target} if target.dtype != piece.parameter.dtype else saved

    def load(self, piece: Piece, saved: Mapping[str, Any]) -> None:
        target = self._targets[piece]
        self.optimizer.state.pop(target, None)
        self._versions.pop(target, None)
        if "state" in saved:
            self.optimizer.state[target] = self._on_device(piece, copy.deepcopy(dict(saved["state"])))
        if "master" in saved:
            target.copy_(saved["master"])

    def _refresh(self, piece: Piece, target: Tensor) -> bool:
        """Follow what the user did to the weights since the last step. True for master weights."""
        weights = piece.weights()
        if target.dtype == weights.dtype:
            target.data = weights
            return False
        if self._versions.get(target) != piece.parameter._version:
            target.copy_(torch.where(target.to(weights.dtype) == weights, target, weights))
        return True

    def _on_device(self, piece: Piece, state: dict[str, Any]) -> dict[str, Any]:
        target = self._targets[piece]
        group = self.optimizer.param_groups[self._group_of[piece]]
        for name, value in state.items():
            if not isinstance(value, Tensor) or (
                name == "step" and not (group.get("fused") or group.get("capturable"))
            ):
                continue  # torch keeps a plain step counter on the CPU.
            value = value.to(target.device)
            if value.shape == target.shape and value.stride() != target.stride():
                # Fused kernels walk the weights and their state in memory order.
                value = torch.empty_like(target, dtype=value.dtype).copy_(value)
            state[name] = value
        return state

    def _show_whole_state(self, optimizer: optim.Optimizer) -> None:
        """`optimizer.state_dict()` knows only parameters, so it gets those whose pieces are all here."""
        if self.rank is not None and self._processes > 1:
            warnings.warn(
                "optimizer.state_dict() holds only this process's share of the state. Save with "
                "samestep.Checkpoints, or call step.state_dict() on every process.",
                stacklevel=2,
            )
        self._owned_state = optimizer.state
        optimizer.state = defaultdict(dict)
        for parameter, pieces in self.pieces.items():
            states = [
                self._owned_state.get(self._targets[piece]) for piece in pieces if piece in self._targets
            ]
            if len(states) == len(pieces) and all(states):
                optimizer.state[parameter] = _join(parameter, states)

    def _show_owned_state(self, optimizer: optim.Optimizer, _: object) -> None:
        optimizer.state = self._owned_state

    def _take_whole_state(self, _: optim.Optimizer) -> None:
        self.adopt()


def _make_target(piece: Piece) -> Tensor:
    weights = piece.weights()
    dtype = sum_dtype(weights.dtype)
    return weights if dtype == weights.dtype else weights.detach().to(dtype)


def _part(piece: Piece, value: Any) -> Any:
    if isinstance(value, Tensor) and value.shape == piece.parameter.shape:
        return piece.of(value).to(sum_dtype(value.dtype), copy=True)
    return copy.deepcopy(value)


def _join(parameter: Tensor, states: list[Any]) -> dict[str, Any]:
    whole = dict(states[0])
    for name, value in whole.items() if len(states) > 1 else ():
        if isinstance(value, Tensor) and value.dim():
            whole[name] = torch.cat([state[name] for state in states]).view(parameter.shape)
    return whole


def _touched_rows(gradient: Tensor) -> Tensor:
    """Back to a sparse gradient. A row that no micro-batch touched is all -0.0."""
    absent = (gradient == 0) & gradient.signbit()
    rows = (~absent).reshape(len(gradient), -1).any(dim=1).nonzero().T
    return torch.sparse_coo_tensor(rows, gradient[rows[0]], gradient.shape, check_invariants=False)
