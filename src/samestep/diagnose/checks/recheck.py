"""Has each process compute a micro-batch of the next one's again, and compares the bits."""

import pickle
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.diagnose.checks.checksums import Checksums
from samestep.loading.batch import MicroBatch, local_batch_of
from samestep.nested import map_tensors
from samestep.observers import GradientListener, Observer, Rerun, Results
from samestep.runtime.comm.joint_work import all_or_none
from samestep.step.attempt import Attempt
from samestep.text import printable

_CALL = "rechecking a step"
# Checksums of one computation of a micro-batch, by what they are of.
Sums = dict[str, int]


class MismatchError(RuntimeError):
    """Two computations of one micro-batch gave other bits. Every process raises it, before the update."""


class _Computation(NamedTuple):
    rank: int
    checksums: Sums


class Rechecks(Observer):
    def __init__(self, every: int) -> None:
        self._every = every

    def before_passes(self, attempt: Attempt) -> Observer | None:
        turn, rest = divmod(attempt.passes.batch.step, self._every)
        return None if rest else _Recheck(attempt, turn)


class _Recheck(Observer):
    """For one step. Building it, and running through its reruns, are joint calls."""

    def __init__(self, attempt: Attempt, turn: int) -> None:
        """`turn` counts the rechecks, so that each of a process's micro-batches gets one in time."""
        self._context, batch, attempt.overlaps = attempt.passes.setup.context, attempt.passes.batch, False
        self._group, self._step, self._names = self._context.group, batch.step, list(attempt.trained.values())
        parts = local_batch_of(batch).parts
        self._lent = parts[turn % len(parts)] if parts else None
        self._own = Checksums()
        # Before the pass, which may change its data in place.
        self._sizes = all_or_none(
            TypeError,
            partial(self._group.gather, _CALL),
            "recheck_every must send a micro-batch to another process",
            self._pack,
            worded=False,
        )

    def before_backward(self, part: MicroBatch, results: Results) -> GradientListener | None:
        return self._own.see(results) if part is self._lent else None

    def after_passes(self) -> Generator[Rerun | None, None, None]:
        """Ends after the borrowed micro-batch if all agree. Otherwise all run the disputed one, and raise."""
        group, data, trial = self._group, self._packed, Checksums()
        if group.size > 1:
            following, preceding = (group.rank + 1) % group.size, (group.rank - 1) % group.size
            data = torch.empty(self._sizes[following], dtype=torch.uint8, device="cpu")
            group.transfer([(self._packed, preceding)], [(data, following)])()
        part = self._unpack(data)
        yield None if part is None else Rerun(part, trial.see, is_joint=True)
        owns, trials = zip(*group.gather(_CALL, (self._own.read(), trial.read())), strict=True)
        lender = next((rank for rank, own in enumerate(owns) if own != trials[rank - 1]), None)
        if lender is None:
            return
        data = self._packed if group.rank == lender else self._packed.new_empty(self._sizes[lender])
        group.broadcast(_CALL, data, lender)
        part = self._unpack(data)
        assert part is not None
        yield Rerun(part, (trial := Checksums()).see, is_joint=True)
        thirds, devices = zip(*group.gather(_CALL, (trial.read(), str(self._context.device))), strict=True)
        first = [
            _Computation(lender, owns[lender]),
            _Computation((lender - 1) % group.size, trials[lender - 1]),
        ]
        places = [
            f"host {printable(m.host)}, device {d}" for m, d in zip(group.members, devices, strict=True)
        ]
        order = [f"the gradient of {name!r}" for name in self._names]
        raise MismatchError(
            f"At step {self._step}, two computations of micro-batch {part.number} differ in "
            f"{_difference(first[0].checksums, first[1].checksums, order)}. "
            f"{_verdict([*first, *map(_Computation, range(group.size), thirds)], places)} "
            "The update was not applied."
        )

    def _pack(self) -> int:
        part = self._lent and replace(
            self._lent, data=map_tensors(self._lent.data, lambda leaf: leaf.to("cpu"))
        )
        self._packed = torch.frombuffer(bytearray(pickle.dumps(part)), dtype=torch.uint8)
        return len(self._packed)

    def _unpack(self, data: Tensor) -> MicroBatch | None:
        part: MicroBatch | None = pickle.loads(data.numpy().data)
        return part


def _difference(one: Sums, other: Sums, gradients: Sequence[str]) -> str:
    differing = {name for name in {*one, *other} if one.get(name) != other.get(name)}
    named = [name for name in gradients if name in differing]
    more = f" (and {len(named) - 1} later in the model)" if len(named) > 1 else ""
    return " and ".join([*sorted(differing.difference(named))[:1], *named[:1]]) + more


def _verdict(computations: Sequence[_Computation], places: Sequence[str]) -> str:
    """Names only the ranks that may be at fault."""
    results = [frozenset(computation.checksums.items()) for computation in computations]
    (usual, most), *others = Counter(results).most_common()
    odd = sorted({c.rank for c, result in zip(computations, results, strict=True) if result != usual})
    own = [
        {r for c, r in zip(computations, results, strict=True) if c.rank == rank}
        for rank in range(len(places))
    ]
    named = " and ".join(f"rank {rank} ({places[rank]})" for rank in odd)
    if most > others[0][1] and len(odd) * 2 <= max(len(places), 2):
        return (
            f"The other computations agree, so the fault is in {named}. Take that device out of the job, or "
            "look for code that runs there alone."
        )
    if all(len(each) == 1 for each in own):
        both = " and ".join(f"rank {c.rank} ({places[c.rank]})" for c in computations[:2])
        return (
            f"Each process repeats its own result, and none has a majority, so {both} differ in a device or "
            "in code that reads the rank. Three processes can tell which is at fault."
        )
    where = f" on rank 0 ({places[0]})" if len(places) == 1 else f" on {'; '.join(dict.fromkeys(places[:4]))}"
    return (
        f"The code does not repeat its own result{where}, so it is not deterministic. Look for a custom "
        "kernel, an unseeded generator, or state that a pass keeps."
    )
