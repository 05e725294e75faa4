"""A step's optimizers as one: which pieces train, who owns them, and their state by name."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn, optim

from samestep.runtime.group import Group
from samestep.step.optim.hooks import has_step_hooks, refusing_steps
from samestep.step.optim.owned import OwnedOptimizer, is_known_to_shard
from samestep.step.optim.pieces import Piece, assign_owners


class Optimizers:
    """Ownership is settled at the first `refresh`, not on construction.

    Attributes:
        sharded: Each piece is updated by its owner alone, not by every process.
        pieces: Those that train, in the model's order.
        stepping: True only while samestep itself is calling `optimizer.step()`.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[optim.Optimizer], group: Group, *, sharded: bool
    ) -> None:
        self.optimizers, self.sharded = optimizers, sharded
        self.pieces: list[Piece] = []
        self._model, self._group = model, group
        self.stepping = False
        self._refusals: ExitStack | None = None
        self._owned: list[OwnedOptimizer] = []
        self._signature: list[tuple[int, bool]] | None = None
        self._name_parameters()

    def refresh(self) -> None:
        """Follow parameters that were frozen, thawed or added. `pieces` is a new list if any were."""
        signature = [(id(parameter), parameter.requires_grad) for parameter in self._parameters()]
        if signature == self._signature:
            return
        self._name_parameters()
        rank = self._group.rank if self.sharded else None
        self._owned = [OwnedOptimizer.of(optimizer, rank, self._group.size) for optimizer in self.optimizers]
        self._settle([piece for owned in self._owned for piece in owned.cut_new()])
        pieces = {parameter: parts for owned in self._owned for parameter, parts in owned.pieces.items()}
        self.pieces = [piece for p in self.names if p.requires_grad for piece in pieces.get(p, ())]
        self._signature = signature

    def replicate(self) -> None:
        """Have every process update every piece."""
        self.sharded, self._signature = False, None

    def step(self, gradients: Mapping[Piece, Tensor]) -> None:
        self.stepping = True
        try:
            for owned in self._owned:
                owned.step(gradients)
        finally:
            self.stepping = False

    @property
    def refuse_own_steps(self) -> bool:
        """While it is true, the script's own call of `optimizer.step()` raises."""
        return self._refusals is not None

    @refuse_own_steps.setter
    def refuse_own_steps(self, refuse: bool) -> None:
        if refuse and self._refusals is None:
            self._refusals = ExitStack()
            for optimizer in self.optimizers:
                self._refusals.enter_context(refusing_steps(optimizer, unless=lambda: self.stepping))
        elif not refuse and self._refusals is not None:
            self._refusals.close()
            self._refusals = None

    @property
    def has_step_hooks(self) -> bool:
        """Whether code other than torch's runs in `optimizer.step()`, and so expects one call a step."""
        return any(not is_known_to_shard(each) or has_step_hooks(each) for each in self.optimizers)

    def ever_trained(self) -> set[Tensor]:
        """The parameters that train now, or did."""
        return {parameter for owned in self._owned for parameter in owned.pieces}

    def settings(self) -> list[list[dict[str, Any]]]:
        """Each optimizer's parameter groups, less the parameters."""
        return [
            [{name: value for name, value in group.items() if name != "params"} for group in o.param_groups]
            for o in self.optimizers
        ]

    def owned_state(self) -> dict[str, dict[str, Any]]:
        """By piece. No two processes have the same one, and together they have the same on any number."""
        self.refresh()
        return {
            piece.key(self.names[parameter]): state
            for owned in self._owned
            for parameter, pieces in owned.pieces.items()
            for piece in pieces
            if piece.owner == self._group.rank and (state := owned.state_of(piece))
        }

    @torch.no_grad()
    def load(self, settings: Sequence[Sequence[Mapping[str, Any]]], saved: Mapping[str, Any]) -> None:
        """`saved` has every process's `owned_state`; only what this process updates is read."""
        then, now = ([len(groups) for groups in each] for each in (settings, self.settings()))
        if then != now:
            raise ValueError(
                f"The saved optimizers have {then} parameter groups, and these have {now}. "
                "Build the optimizers as they were when the state was saved."
            )
        for optimizer, groups in zip(self.optimizers, settings, strict=True):
            for group, values in zip(optimizer.param_groups, groups, strict=True):
                group.update(copy.deepcopy(dict(values)))
        self.refresh()
        self._cut_frozen_with_state(saved)
        for owned in self._owned:
            for parameter, pieces in owned.pieces.items():
                for piece in pieces:
                    if owned.rank in (None, piece.owner):
                        owned.load(piece, saved.get(piece.key(self.names[parameter]), {}))

    def _cut_frozen_with_state(self, saved: Mapping[str, Any]) -> None:
        """A parameter that is frozen now keeps its saved state for when it thaws."""
        keys, new = set(saved), []
        for owned in self._owned:
            for number, group in enumerate(owned.optimizer.param_groups):
                for parameter in group["params"]:
                    name = self.names[parameter]
                    if parameter not in owned.pieces and not keys.isdisjoint((name, f"{name}#0")):
                        new += owned.cut(parameter, number)
        self._settle(new)

    def _settle(self, new: list[Piece]) -> None:
        known = {piece for owned in self._owned for pieces in owned.pieces.values() for piece in pieces}
        assign_owners(new, known.difference(new), self._group.size)
        for owned in self._owned:
            owned.adopt()

    def _parameters(self) -> list[Tensor]:
        return [
            p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]
        ]

    def _name_parameters(self) -> None:
        self.names: dict[Tensor, str] = {
            parameter: name for name, parameter in self._model.named_parameters()
        }
        seen: set[Tensor] = set()
        for parameter in self._parameters():
            if parameter not in self.names:
                raise ValueError(
                    f"The optimizer has a parameter of shape {tuple(parameter.shape)} that the model lacks. "
                    "Pass Step one module that holds them all, such as an nn.ModuleDict."
                )
            if parameter in seen:
                raise ValueError(
                    f"The parameter {self.names[parameter]!r} is listed twice among the optimizers. Give "
                    "each parameter to one group of one optimizer."
                )
            seen.add(parameter)
