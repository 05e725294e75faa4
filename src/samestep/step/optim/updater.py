"""What the two ways of running a user's optimizer have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from samestep.runtime.run import active_context, require_context
from samestep.step.optim.share import PartialStateDict, refuse_before_a_save
from samestep.step.pieces import Piece, cut, sum_dtype

# Exact types: a subclass may well look across elements or parameters.
_ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
}
_PER_PARAMETER = _ELEMENTWISE | {optim.Adafactor, optim.Muon, optim.SparseAdam}
_ATTRIBUTE = "_samestep"

# A piece's saved entry of `states`, or None if its state stays as the script built it.
SavedPieces = Callable[[Piece], Mapping[str, Any] | None]


def is_known_to_shard(optimizer: optim.Optimizer) -> bool:
    """Whether it is one of torch's own, in which a parameter's update depends on no other parameter."""
    return type(optimizer) in _PER_PARAMETER


def state_of(optimizer: optim.Optimizer) -> dict[Any, Any]:
    """A wrapper may have none."""
    return getattr(optimizer, "state", {})


def updater_of(optimizer: optim.Optimizer) -> "Updater | None":
    return vars(optimizer).get(_ATTRIBUTE)


class Updater(ABC):
    """Lives on its optimizer, so that Steps which share an optimizer share its ownership too.

    Attributes:
        pieces: Of the parameters that train, or ever did.
        rank: This process updates the pieces that this rank owns. None means all.
        settled: Whether a step has begun.
        may_have_state: Whether any process may hold some, as far as this one can tell.
    """

    def __init__(self, optimizer: optim.Optimizer, processes: int) -> None:
        self.optimizer, self._processes = optimizer, processes
        self.pieces: dict[Tensor, list[Piece]] = {}
        self._forms: dict[Tensor, tuple[torch.Size, torch.dtype]] = {}
        self.rank: int | None = None
        self.settled = False
        self.promise = require_context("Step").promise  # A script may save after the run has closed.
        self.may_have_state = bool(state_of(optimizer))
        vars(optimizer)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the optimizer belongs to no Step."""
        return type(None), ()

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def cut(self, parameter: Tensor) -> list[Piece]:
        pieces = self.pieces[parameter] = cut(parameter, divisible=type(self.optimizer) in _ELEMENTWISE)
        self._forms[parameter] = parameter.shape, parameter.dtype
        return pieces

    def is_cut_to_fit(self, parameter: Tensor) -> bool:
        """False once the script has given it another shape or type."""
        return self._forms[parameter] == (parameter.shape, parameter.dtype)

    def updates(self, piece: Piece) -> bool:
        return self.rank is None or self.rank == piece.owner

    @property
    def is_whole(self) -> bool:
        """Whether this process has all of the state."""
        return self.rank is None or self._processes == 1

    @property
    def is_divided(self) -> bool:
        """Whether other processes may hold state that this one lacks."""
        return not self.is_whole and self.may_have_state

    @property
    def can_shard(self) -> bool:
        return True

    def has_state(self, parameter: Tensor) -> bool:
        state = state_of(self.optimizer)
        return parameter in state and not (isinstance(state[parameter], Mapping) and not state[parameter])

    def holds_state(self, parameter: Tensor) -> bool:
        """As `has_state`, for one whose pieces may no longer fit it."""
        return self.has_state(parameter)

    def begin_step(self) -> None:
        self.settled = self.may_have_state = True

    def shared_state(self) -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
        """The parameter groups, and whatever else belongs to no one piece."""
        return list(map(group_settings, self.optimizer.param_groups)), None

    def guarded(self, state_dict: Any) -> Any:
        """The result of `optimizer.state_dict()`. Its groups are whole on every process, and may be read."""
        if not self.is_divided or not isinstance(state_dict, dict) or "state" not in state_dict:
            return state_dict
        refuse_before_a_save(self.promise)
        return state_dict | {"state": PartialStateDict(self.promise, state_dict["state"])}

    @abstractmethod
    def adopt(self) -> None:
        """Follow a change in `pieces`, their owners or the parameter groups."""

    @abstractmethod
    def uncut(self, parameter: Tensor) -> None:
        """Drop its pieces and master weights. What is here of its state stays, under the parameter."""

    @abstractmethod
    def drop_state(self, parameter: Tensor) -> None: ...

    @abstractmethod
    def step(self, gradients: Mapping[Piece, Tensor]) -> None:
        """Update those of these pieces that are this optimizer's. Call it with gradients off."""

    @abstractmethod
    def states(self) -> dict[Piece, dict[str, Any]]:
        """What a checkpoint keeps of each piece that this process updates."""

    @abstractmethod
    def load(
        self,
        groups: list[dict[str, Any]],
        pieces: SavedPieces,
        rest: Mapping[str, Any] | None,
        fresh: Collection[str],
    ) -> None:
        """Take back `shared_state` and `states`. The parameters named in `fresh` are not as they were."""


def note(message: str, cause: str = "optimizer") -> None:
    if (context := active_context()) is not None:
        context.promise.note(cause, message)


def group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def follow_edits(master: Tensor, weights: Tensor) -> None:
    """The weights are the truth: a master value stays only where it still rounds to its weight.

    It compares values every time, since an edit through `.data` leaves no other trace.
    """
    torch.where(master.to(weights.dtype) == weights, master, weights, out=master)


def fit(state: dict[str, Any], weights: Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
    """Give a parameter's state the device, precision and memory format of the weights that it updates."""
    for name, value in state.items():
        if not isinstance(value, Tensor) or (
            name == "step" and not (group.get("fused") or group.get("capturable"))
        ):
            continue  # torch keeps a plain step counter on the CPU.
        value = value.to(weights.device, sum_dtype(value.dtype))
        state[name] = laid_out_like(weights, value) if value.shape == weights.shape else value
    return state


def laid_out_like(weights: Tensor, value: Tensor) -> Tensor:
    """Fused kernels walk their tensors in memory order, and one misfit changes a whole list's kernel."""
    if value.layout != torch.strided or value.stride() == weights.stride():
        return value
    return torch.empty_like(weights, dtype=value.dtype).copy_(value)


def touched_rows(gradient: Tensor) -> Tensor:
    """Back to a sparse gradient. A row that no micro-batch touched is all -0.0."""
    absent = (gradient == 0) & gradient.signbit()
    rows = (~absent).reshape(len(gradient), -1).any(dim=1).nonzero().T
    return torch.sparse_coo_tensor(rows, gradient[rows[0]], gradient.shape, check_invariants=False)
