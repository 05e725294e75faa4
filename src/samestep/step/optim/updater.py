"""What the two ways of running a user's optimizer have in common."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from samestep.runtime.promise import PromiseWarning
from samestep.runtime.run import active_context
from samestep.step.optim.pieces import Piece, cut, sum_dtype

# Exact types: a subclass may well look across elements or parameters.
_ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
}
_PER_PARAMETER = _ELEMENTWISE | {optim.Adafactor, optim.Muon, optim.SparseAdam}
_ATTRIBUTE = "_samestep"

# A piece's saved `state_of`, or None if its state stays as the script built it.
SavedPieces = Callable[[Piece], Mapping[str, Any] | None]


def is_known_to_shard(optimizer: optim.Optimizer) -> bool:
    """Whether it is one of torch's own, in which a parameter's update depends on no other parameter."""
    return type(optimizer) in _PER_PARAMETER


def updater_of(optimizer: optim.Optimizer) -> "Updater | None":
    return vars(optimizer).get(_ATTRIBUTE)


class Updater(ABC):
    """Lives on its optimizer, so that Steps which share an optimizer share its ownership too.

    Attributes:
        pieces: Of the parameters that train, or ever did.
        rank: This process updates the pieces that this rank owns. None means all.
        settled: Whether a step has begun.
    """

    def __init__(self, optimizer: optim.Optimizer, processes: int) -> None:
        self.optimizer, self._processes = optimizer, processes
        self.pieces: dict[Tensor, list[Piece]] = {}
        self._forms: dict[Tensor, tuple[torch.Size, torch.dtype]] = {}
        self.rank: int | None = None
        self.settled = False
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
    def can_shard(self) -> bool:
        return True

    def has_state(self, parameter: Tensor) -> bool:
        state = getattr(self.optimizer, "state", {})
        return parameter in state and not (isinstance(state[parameter], Mapping) and not state[parameter])

    def begin_step(self) -> None:
        self.settled = True

    def shared_state(self) -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
        """The parameter groups, and whatever else belongs to no one piece."""
        return list(map(group_settings, self.optimizer.param_groups)), None

    def warn_of_share(self, what: str) -> None:
        if self.is_whole:
            return
        message = (
            f"{what} holds only this process's share of the state. Save with samestep.Checkpoints, call "
            "step.state_dict() on every process, or pass Step(shard_optimizer=False)."
        )
        if (context := active_context()) is not None and context.settings.strict:
            note(what, message)
        else:  # At once, since no joint call may follow.
            warnings.warn(message, PromiseWarning, stacklevel=4)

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


def note(cause: str, message: str) -> None:
    if (context := active_context()) is not None:
        context.promise.note("optimizer", message)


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
