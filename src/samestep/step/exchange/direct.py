"""The exchange of CPU processes: partial sums go straight to their owners, and the results back to all."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from samestep.runtime.comm.group import Group
from samestep.step.exchange.wiring import Bucket, Leg, Wiring
from samestep.step.pieces import Piece


class DirectExchange:
    """Runs a wiring's legs.

    Attributes:
        overlaps: Whether it pays to send buckets while other work goes on.
    """

    def __init__(self, group: Group, wiring: Wiring) -> None:
        self._group, self._wiring, self.sums = group, wiring, wiring.sums
        self._buckets, self._shared = wiring.buckets, wiring.shares_memory
        self.overlaps = len(group.hosts) > 1 or (group.size > 1 and not self._shared)
        self._whole = whole = Bucket(owned=list(wiring.sums.totals))
        for bucket in self._buckets if group.size > 1 else ():
            whole.outgoing |= bucket.outgoing
            whole.incoming |= bucket.incoming

    def begin(self, call: str) -> None:
        self._call: str | None = call if self._group.size > 1 else None
        self._confirm: Callable[[], object] | None = None
        self._sent = 0
        self._in_host: deque[tuple[Bucket, Callable[[], None]]] = deque()
        self._on_network: list[tuple[Bucket, Callable[[], None]]] = []

    def announce(self) -> None:
        """Tell the others which step this is. No other joint call may come before `finish_sums`."""
        if self._call is not None:
            self._confirm, self._call = self._group.begin_gather(self._call), None

    def send(self, index: int) -> None:
        """Start a complete bucket on its way."""
        bucket = self._buckets[index]
        self._in_host.append((bucket, self._start(bucket.inside)))
        self._sent = index + 1
        if len(self._group.hosts) > 1:
            # The backend gets one bucket's time to deliver inside the host before anyone waits for it.
            lag = 0 if self._shared or len(self._group.neighbours) == 1 else 1
            while len(self._in_host) > lag:
                self._forward()

    def finish_sums(self) -> None:
        self.announce()
        if not self.overlaps:
            self._check_partners()  # Also the barrier behind which the others' slots are complete.
            for bucket in self._buckets:
                _add(bucket.inside)
            return
        for index in range(self._sent, len(self._buckets)):
            self.send(index)
        self._check_partners()
        while self._in_host:
            self._forward()
        for bucket, arrive in self._on_network:
            arrive()
            _add(bucket.across)

    def share(self, update: Callable[[list[Piece]], None], *, early: bool) -> dict[Piece, Tensor]:
        """Run `update` on the owned pieces, and give every process their weights, or else their totals.

        With `early`, it runs a bucket at a time, while the earlier buckets travel. Returns what arrived
        in buffers and not in place. Call `release` after reading that.
        """
        if not self.overlaps:
            update(self._whole.owned)
            self._write_results(self._whole)
            self._group.host_barrier()
            return self._whole.incoming
        if not early:
            update(self._whole.owned)
        first, second = [], []
        for bucket in self._buckets:
            if early:
                update(bucket.owned)
            self._write_results(bucket)
            first.append(self._start(bucket.back_across))
            if len(self._group.hosts) == 1:
                second.append(self._start(bucket.back_inside))
        if len(self._group.hosts) > 1:
            for bucket, arrive in zip(self._buckets, first, strict=True):
                arrive()
                second.append(self._start(bucket.back_inside))
        for arrive in second:
            arrive()
        if self._shared:
            self._group.host_barrier()
        return self._whole.incoming

    def release(self) -> None:
        """The next step's gradients overwrite the results, so wait until the host has read them."""
        if self._shared and self._group.size > 2:  # Of two processes, each reads only buffers that it fills.
            self._group.host_barrier()

    def _check_partners(self) -> None:
        """Before the first wait or sum: the others must be in this very step."""
        if self._confirm is not None:
            confirm, self._confirm = self._confirm, None
            confirm()

    def _forward(self) -> None:
        bucket, arrive = self._in_host.popleft()
        if len(self._group.neighbours) > 1:
            self._check_partners()
        if self._shared:
            self._group.host_barrier()
        arrive()
        _add(bucket.inside)
        self._on_network.append((bucket, self._start(bucket.across)))

    def _start(self, leg: Leg) -> Callable[[], None]:
        # The backend writes behind autograd's back.
        increment_version([part.parameter for part, _ in leg.receives if isinstance(part, Piece)])
        sends, receives = ([(_raw(part), peer) for part, peer in each] for each in (leg.sends, leg.receives))
        return self._group.transfer(sends, receives)

    def _write_results(self, bucket: Bucket) -> None:
        if outgoing := bucket.outgoing:
            torch._foreach_copy_(list(outgoing.values()), list(map(self._result, outgoing)))

    def _result(self, piece: Piece) -> Tensor:
        return piece.weights() if self._wiring.shares_weights else self._wiring.gradient(piece)


def _raw(part: Tensor | Piece) -> Tensor:
    return part if isinstance(part, Tensor) else part.weights().detach().view(-1).view(torch.uint8)


def _add(leg: Leg) -> None:
    for total, part in leg.sums:
        total.add_(part)
