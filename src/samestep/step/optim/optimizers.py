"""A step's optimizers as one: which pieces train, who owns them, and their state by name."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn, optim

from samestep.nested import map_tensors
from samestep.runtime.comm.group import Group
from samestep.step.optim.configs import plain, with_configs
from samestep.step.optim.hooks import has_step_hooks, refusing_steps
from samestep.step.optim.membership import Membership, members_of, restore_members
from samestep.step.optim.owned import OwnedOptimizer
from samestep.step.optim.updater import Updater, group_settings, is_known_to_shard, note, updater_of
from samestep.step.optim.whole import WholeOptimizer
from samestep.step.pieces import Piece, assign_owners


class Optimizers:
    """Ownership is settled when it is first needed, not on construction.

    Attributes:
        sharded: Each piece is updated by its owner alone, not by every process. It holds from the first
            `refresh` on.
        pieces: Those that train, in the model's order.
        stepping: True only while samestep itself is calling `optimizer.step()`.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[optim.Optimizer], group: Group, *, sharded: bool | None
    ) -> None:
        """With `sharded` None, torch's own optimizers are sharded unless they have hooks."""
        self.optimizers = optimizers
        self.pieces: list[Piece] = []
        self.stepping = False
        self._model, self._group, self._asked_to_shard = model, group, bool(sharded)
        self._under_ddp = False
        self._refusals: ExitStack | None = None
        self._signature: list[object] | None = None
        self._as_built: Membership | None = None
        for optimizer in optimizers:
            _check_interface(optimizer)
        self._name_parameters()
        for optimizer in optimizers:
            if updater_of(optimizer) is None and is_known_to_shard(optimizer):
                OwnedOptimizer(optimizer, group.size)
            elif updater_of(optimizer) is None:
                WholeOptimizer(optimizer, model, group.size)
        self.sharded = all(map(is_known_to_shard, optimizers)) if sharded is None else bool(sharded)
        self.sharded &= all(updater.can_shard for updater in self._updaters)

    def refresh(self) -> None:
        """Begin a step, on every process. It follows parameters that were frozen, thawed, added, removed or
        moved to another group. `pieces` is a new list if any were.
        """
        self._follow()
        self._follow_hooks()
        for updater in self._updaters:
            updater.begin_step()

    def replicate(self) -> None:
        """Have every process update every piece, as DistributedDataParallel needs."""
        self.sharded, self._signature = False, None
        self._under_ddp = True

    def step(self, gradients: Mapping[Piece, Tensor]) -> None:
        self.stepping = True
        try:
            for updater in self._updaters:
                updater.step(gradients)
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
        return {parameter for updater in self._updaters for parameter in updater.pieces}

    def settings(self) -> list[list[dict[str, Any]]]:
        """Each optimizer's parameter groups, less the parameters."""
        return [list(map(group_settings, optimizer.param_groups)) for optimizer in self.optimizers]

    def members(self) -> Membership:
        return members_of(self._model, self.optimizers)

    def shared_state(self) -> dict[str, Any]:
        """The entries of a Step's state that are about its optimizers, and equal on every process."""
        self._follow()
        groups, rest = zip(*(updater.shared_state() for updater in self._updaters), strict=True)
        trained = [
            [name for parameter, name in self.names.items() if parameter in updater.pieces]
            for updater in self._updaters
        ]
        return {
            "param_groups": plain(list(groups)),
            "optimizers": list(rest),
            "members": {"now": self.members(), "as_built": self._as_built, "ever": trained},
        }

    def owned_state(self) -> dict[str, dict[str, Any]]:
        """By piece. No two processes have the same one, and together they have the same on any number."""
        self._follow()
        return self._local_states(owner=self._group.rank)

    def load_members(self, shared: Mapping[str, Any]) -> None:
        """Repeat what the saved run's loop froze, thawed and regrouped, unless the script now differs."""
        self._follow()
        if shared["members"]:
            restore_members(
                self._model, self.optimizers, shared["members"]["as_built"], shared["members"]["now"]
            )
            self._follow()

    @torch.no_grad()
    def load(self, shared: Mapping[str, Any], owned: Mapping[str, Any], fresh: Collection[str] = ()) -> None:
        """After `load_members`. Of every process's `owned_state`, only what this one updates is read.

        The parameters named in `fresh` keep the state that the script built.
        """
        then, now = ([len(groups) for groups in each] for each in (shared["param_groups"], self.settings()))
        if then != now:
            raise ValueError(
                f"The saved optimizers have {then} parameter groups, and these have {now}. Build the "
                'optimizers as they were when the state was saved, or pass allow_changes=["schedule"] to '
                "Checkpoints."
            )
        keys = set(owned)
        ever = shared["members"] and shared["members"]["ever"]
        self._cut_idle_with_state(keys, ever)
        if ever is not None:
            trained = {self.names[p] for p in self.ever_trained() if p in self.names}
            fresh = {*fresh, *trained.difference(*ever)}

        def saved(piece: Piece) -> Mapping[str, Any] | None:
            if (name := self.names.get(piece.parameter)) is None or name in fresh:
                return None
            return owned[piece.key(name)] if piece.key(name) in keys else {}

        rests = shared["optimizers"]
        for updater, groups, rest in zip(self._updaters, shared["param_groups"], rests, strict=True):
            updater.may_have_state |= bool(keys)
            # Names go with the members, which may be the script's.
            settings = [
                {key: value for key, value in group.items() if key != "param_names"} for group in groups
            ]
            updater.load(with_configs(settings, updater.optimizer.param_groups), saved, rest, fresh)

    def follow_settings(self) -> None:
        """After a change of settings that decide what state there is, and where."""
        for updater in self._updaters:
            updater.adopt()

    @property
    def _updaters(self) -> list[Any]:
        return list(map(updater_of, self.optimizers))

    def _follow(self) -> None:
        signature: list[object] = [
            [
                [(id(p), p.requires_grad, p.dtype, p.shape) for p in group["params"]]
                for group in optimizer.param_groups
            ]
            for optimizer in self.optimizers
        ]
        signature += self._updaters  # A step hook, under any Step that has the optimizer, replaces one.
        if signature == self._signature:
            return
        self._name_parameters()
        self._as_built = self._as_built or self.members()
        self.sharded &= all(updater.can_shard for updater in self._updaters)
        new: list[Piece] = []
        for updater in self._updaters:
            self._choose_rank(updater)
            others = [each for each in self._updaters if each is not updater]
            for parameter in updater.parameters():
                earlier = next((each for each in (updater, *others) if parameter in each.pieces), None)
                if earlier is None and (parameter.requires_grad or updater.has_state(parameter)):
                    new += updater.cut(parameter)
                elif earlier is not None and not (earlier is updater and updater.is_cut_to_fit(parameter)):
                    new += self._cut_again(parameter, earlier, updater)
        self._settle(new)
        pieces = {p: updater.pieces.get(p, []) for updater in self._updaters for p in updater.parameters()}
        self.pieces = [piece for p in self.names if p.requires_grad for piece in pieces.get(p, ())]
        self._signature = signature

    def _choose_rank(self, updater: Updater) -> None:
        if isinstance(updater, WholeOptimizer):
            updater.masters.stand_in |= self._under_ddp
        rank = self._group.rank if self.sharded else None
        if updater.pieces and updater.rank != rank:
            raise ValueError(
                "This optimizer's state was already divided under another reduction or shard_optimizer. "
                "Choose those before the first step, or build a new optimizer."
            )
        updater.rank = rank

    def _cut_again(self, parameter: Tensor, earlier: Updater, updater: Updater) -> list[Piece]:
        """For one with another optimizer, shape or type. Returns the pieces that need an owner."""
        old, had_state = earlier.pieces[parameter], earlier.holds_state(parameter)
        earlier.uncut(parameter)
        if earlier is not updater:
            earlier.drop_state(parameter)
        new = updater.cut(parameter)
        if len(old) == len(new) == 1 or [piece.size for piece in old] == [piece.size for piece in new]:
            for piece, before in zip(new, old, strict=True):
                piece.owner = before.owner  # Who holds the state that the script may have carried over.
            return []
        updater.drop_state(parameter)
        if earlier is updater and had_state:
            note(
                f"The large parameter {self.names[parameter]!r} has changed its size, so its optimizer "
                "state, kept in chunks, would start afresh. Resize it before you build the optimizer, or "
                "first `del optimizer.state[parameter]`.",
            )
        return new

    def _follow_hooks(self) -> None:
        """A hook may read or edit any weight or gradient, so its optimizer must run whole everywhere."""
        owned = [each for each in self._updaters if isinstance(each, OwnedOptimizer)]
        if not owned or (self._asked_to_shard and self.sharded):
            return
        hooked = any(has_step_hooks(each.optimizer) for each in owned)
        if self.sharded and self._group.size > 1 and not any(each.settled for each in owned):
            # At the first step, one process's hook is enough. Later, that would cost every step a call.
            hooked = any(self._group.gather("choosing what trains", hooked))
        if hooked:
            self._run_whole(owned)
            self._follow()

    def _run_whole(self, owned: list[OwnedOptimizer]) -> None:
        states = self._local_states()
        if self.sharded:
            on_host = map_tensors(states, lambda tensor: tensor.detach().to("cpu", copy=True))
            parts = self._group.gather("taking up a new step hook, as all must", on_host)
            states = {key: state for part in parts for key, state in part.items()}
        for old in owned:
            pieces = dict(old.pieces)
            old.release()
            new = WholeOptimizer(old.optimizer, self._model, self._group.size)
            new.masters.stand_in = self._under_ddp
            for parameter, parts in pieces.items():
                for piece, before in zip(new.cut(parameter), parts, strict=True):
                    piece.owner = before.owner
            new.adopt()
            with torch.no_grad():
                new.load(
                    [{} for _ in old.optimizer.param_groups],
                    lambda piece: states.get(piece.key(self.names.get(piece.parameter, "")), {}),
                    None,
                    (),
                )
        self.sharded = False

    def _local_states(self, owner: int | None = None) -> dict[str, dict[str, Any]]:
        return {
            piece.key(self.names[piece.parameter]): state
            for updater in self._updaters
            for piece, state in updater.states().items()
            if state and owner in (None, piece.owner) and piece.parameter in self.names
        }

    def _cut_idle_with_state(self, keys: set[str], ever: Sequence[Sequence[str]] | None) -> None:
        """A parameter that is frozen now, or in no group, keeps its saved state for when it trains again."""
        known, new = self.ever_trained(), []
        parameters = {name: parameter for parameter, name in self.names.items()}
        for number, updater in enumerate(self._updaters):
            for parameter in updater.parameters() if ever is None else map(parameters.get, ever[number]):
                if parameter is None or parameter in known:
                    continue
                if ever is not None or not keys.isdisjoint((name := self.names[parameter], f"{name}#0")):
                    new += updater.cut(parameter)
        self._settle(new)

    def _settle(self, new: list[Piece]) -> None:
        known = {piece for each in self._updaters for pieces in each.pieces.values() for piece in pieces}
        assign_owners(new, known.difference(new), self._group.size)
        self.follow_settings()

    def _name_parameters(self) -> None:
        self.names: dict[Tensor, str] = {
            parameter: name for name, parameter in self._model.named_parameters()
        }
        seen: set[Tensor] = set()
        for parameter in (
            p for each in self.optimizers for group in each.param_groups for p in group["params"]
        ):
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


def _check_interface(optimizer: optim.Optimizer) -> None:
    kind = type(optimizer).__name__
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"{kind} has no param_groups, so Step cannot tell what it trains. Pass the optimizer inside it, "
            "or give the wrapper that one's param_groups."
        )
    if hasattr(optimizer, "fused_backward"):
        raise ValueError(
            f"{kind} updates the weights during backward, before the micro-batches' gradients are summed. "
            "Use an optimizer that updates them in step()."
        )
