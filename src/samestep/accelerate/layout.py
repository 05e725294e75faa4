"""The one layout that a script sees: the stock processes and accumulation that would give its batch."""

import dis
from collections.abc import Callable
from functools import lru_cache
from itertools import dropwhile
from numbers import Real
from types import CodeType, FrameType
from typing import Any

from samestep.checkpoint import redirect
from samestep.errors import CheckpointError
from samestep.frameworks.micro_batches import count_micro_batches, stated
from samestep.runtime.run import Context

_TOO_LATE = (
    "The saved run has micro_batches={saved}, and the script has already sized its epochs or its schedule "
    "for {assumed}. Pass Accelerator(..., micro_batches={saved}), or set SAMESTEP_MICRO_BATCHES={saved}."
)
_OWN_SIZE = (
    "The training loader's batch_size of {} comes from `// accelerator.num_processes`, so the weights would "
    "follow the number of processes. It is the size of one micro-batch. Divide by accelerator.micro_batches."
)


class Layout:
    """
    Attributes:
        has_scaled: The script has multiplied or divided by `num_processes`.
    """

    def __init__(
        self,
        context: Context,
        given: int | None,
        accumulation: Callable[[], int],
        guess: Callable[[], int | None],
    ) -> None:
        """`guess` tells the micro-batches of a run that the script is likely to resume."""
        self._context, self._given, self._accumulation = context, stated(given), accumulation
        self._guessed = None if self._given else context.run.broadcast(guess())
        self._settled: int | None = None
        self._is_used = self.has_scaled = False
        self._real_quotients: set[float] = set()

    @property
    def is_settled(self) -> bool:
        return self._settled is not None

    @property
    def micro_batches(self) -> int:
        """Until it is settled, the likeliest."""
        if count := self._settled or self._given or self._guessed:
            return count
        stock = self.accumulation * self._context.run.world_size
        return self.accumulation if redirect.micro_batches is None else redirect.micro_batches(stock)

    @property
    def accumulation(self) -> int:
        return self._accumulation()

    @property
    def ranks(self) -> int:
        return max(1, self.micro_batches // self.accumulation)

    def length(self, batches: int) -> int:
        """An epoch's steps times the accumulation. A script that resumes divides by it."""
        self._is_used = True
        return -(-batches // self.micro_batches) * self.accumulation

    def settle(self, saved: int | None) -> int:
        """Before the first step, or a load. A joint call."""
        if self._settled is None:
            taker = "Accelerator(..., "
            count = count_micro_batches(self._context, self._given, saved, self.accumulation, taker)
            if saved is not None and count != self.micro_batches and (self._is_used or self.has_scaled):
                raise CheckpointError(_TOO_LATE.format(saved=count, assumed=self.micro_batches))
            self._settled = count
        return self._settled

    def processes(self, caller: FrameType) -> Any:
        """`num_processes`, for a script that is sizing its run."""
        # A float would take an int of any class for what it is.
        is_factor = operator_after(caller) in ("*", "*=")
        deals = any(name.endswith("process_index") for name in caller.f_code.co_names)
        share = self._real_share if deals else lambda total: total // self._scaled()
        return (_Factor if is_factor else _Processes)(self._context.run.world_size, self._scaled, share)

    def check_batch_size(self, size: int) -> None:
        if size in self._real_quotients and self._context.run.world_size != self.ranks:
            self._context.promise.refuse("own-count", _OWN_SIZE.format(size))

    def _real_share(self, total: float) -> float:
        """Code that knows its process may be dealing out work of its own."""
        self._real_quotients.add(quotient := total // self._context.run.world_size)
        return quotient

    def _scaled(self) -> int:
        self.has_scaled = True
        return self.ranks


def operator_after(caller: FrameType) -> str | None:
    """The one whose right operand the caller is computing."""
    return _operator_after(caller.f_code, caller.f_lasti)


def is_in_for(frame: FrameType) -> bool:
    """Whether it is taking a loop's next item."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


@lru_cache(256)
def _operator_after(code: CodeType, offset: int) -> str | None:
    now, *later = dropwhile(lambda each: each.offset < offset, dis.get_instructions(code))
    # Python may stand in an instruction's cache, and 3.11 runs some calls in the instruction before theirs.
    following = now if now.offset > offset else next(iter(later[now.opname == "PRECALL" :]), None)
    return following.argrepr if following and following.opname == "BINARY_OP" else None


class _Factor:
    """Multiplies and divides numbers as the layout's processes, so that no schedule follows the real ones."""

    def __init__(self, real: int, ranks: Callable[[], int], share: Callable[[float], float]) -> None:
        self._real, self._ranks, self._share = real, ranks, share

    def __index__(self) -> int:
        return self._real

    def __mul__(self, other: Any) -> Any:
        return other * (self._ranks() if isinstance(other, Real) else self._real)

    __rmul__ = __mul__

    def __rtruediv__(self, other: Any) -> Any:
        return other / (self._ranks() if isinstance(other, Real) else self._real)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._share(other) if isinstance(other, int) else other // self._real


class _Processes(_Factor, int):
    """In all else it is the real number."""

    def __new__(cls, real: int, *_: object) -> "_Processes":
        return int.__new__(cls, real)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self._real,)
