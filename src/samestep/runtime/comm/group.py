"""How the processes of a job talk. Every joint call carries its name, so none meets the wrong partner."""

import hashlib
import logging
import mmap
import os
import pickle
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from samestep.runtime.comm import shared_memory
from samestep.runtime.comm.activity import Activity
from samestep.runtime.comm.backends import Backends
from samestep.runtime.comm.errors import JobError, different_calls, different_facts
from samestep.runtime.comm.host import this_member
from samestep.runtime.comm.shared_memory import Barrier
from samestep.runtime.comm.shares import Shares
from samestep.runtime.stop.interruptions import raised_by_handler

T = TypeVar("T")
Message = tuple[torch.Tensor, int]  # A tensor, and the rank at the other end.

# A frame is the call's name, the sender's alerts, the length of its value, and as much of the value as fits.
# Frames are of one size whatever the call, so that the backend can deliver two different calls to be told
# apart.
_HEADER = struct.Struct("<52sIQ")
_BACKEND_FRAME = 1024
_SHARED_FRAME = 64 * 1024
_PROTOCOL = pickle.HIGHEST_PROTOCOL
_MEETING = "a collective in a pass"

_CLOSED = (
    "This run is closed, by the end of its `with` block, close() or a later init(), so its processes can no "
    "longer talk. Make the call while the run is open, or build the Step and Loader again for the new run."
)

_log = logging.getLogger("samestep")


class FailureMonitor(Protocol):
    """Knows of other processes' failures. `check` and `explain` raise SystemExit once the job has failed."""

    def check(self) -> None: ...

    def explain(self, error: BaseException) -> None: ...

    def end_job(self, lines: list[str]) -> None: ...


class Group:
    """The processes of the job. A group of one needs no process group."""

    def __init__(
        self, backends: Backends, timeout: float, warn_after: float, *, threads: int, share_memory: bool
    ) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.activity, self.shares = Activity(), Shares(self.size)
        # Every process's calls of `alert`, as of the latest joint call.
        self.alerts = self._own_alerts = 0
        self.monitor: FailureMonitor | None = None
        self.bystander: Callable[[list[Any]], object] | None = None
        self.backends, self.timeout, self.warn_after = backends, timeout, warn_after
        self._barrier: Barrier | None = None
        self._mailboxes: list[list[memoryview]] = []
        self._backends: list[Any] = []
        if self.size > 1:
            # A group of our own, which a collective in the user's code can never pair with.
            self._backends.append(backends.new("gloo", timeout))
        self.members = self.gather("init", this_member())
        by_host: dict[object, list[int]] = {}
        for rank, member in enumerate(self.members):
            by_host.setdefault(member.host_key, []).append(rank)
        self.hosts = list(by_host.values())
        self.neighbours = by_host[self.members[self.rank].host_key]
        # Hosts take runs of micro-batches, so that each can sum its own before it uses the network.
        self.position = [rank for host in self.hosts for rank in host].index(self.rank)
        # CPU processes are to exchange as accelerators do.
        self.backend_only = not all(self.gather("init", share_memory))
        if self.size > 1 and not self.backend_only and all(self.gather("init", shared_memory.AVAILABLE)):
            self._open_shared_memory(threads)

    def gather(self, call: str, value: T = None) -> list[T]:  # type: ignore[assignment]
        """Every process's value, by rank. Also a barrier."""
        return [value] if self.size == 1 else self.begin_gather(call, value)()

    def begin_gather(self, call: str, value: T = None) -> Callable[[], list[T]]:  # type: ignore[assignment]
        """Start a `gather`. Call the result, before any other joint call, to finish it."""
        post = partial(self._post_frame, call, b"" if value is None else pickle.dumps(value, _PROTOCOL))
        collect = post()

        def finish() -> list[T]:
            calls, values = collect()
            while len(set(calls)) > 1:
                values = [
                    each if name == _MEETING else None for name, each in zip(calls, values, strict=True)
                ]
                if call == _MEETING:
                    break
                if _MEETING not in calls or self.bystander is None:
                    raise different_calls(calls)
                self.bystander(values)
                calls, values = post()()
            return values

        return finish

    def meet(self, value: Any) -> list[Any]:
        """A `gather` that calls in the `bystander` of a process which is in another. That one gives None."""
        return self.gather(_MEETING, value)

    def alert(self) -> None:
        """Change `alerts` everywhere at the next joint call. Safe in a signal handler or another thread."""
        self._own_alerts += 1
        if self.size == 1:
            self.alerts = self._own_alerts

    def agree(self, call: str, facts: Mapping[str, object], remedy: str) -> None:
        """Raise on every process, naming the first difference, unless all hold the same facts."""
        if len(set(self.gather(call, hashlib.blake2b(repr(facts).encode()).digest()))) > 1:
            raise different_facts(self.gather(call, facts), remedy)

    def broadcast(self, call: str, data: torch.Tensor, source: int = 0) -> None:
        """Overwrite a flat uint8 tensor, of one size on every process, with that of `source`."""
        if self.size == 1:
            return
        if self._mailboxes and data.is_cpu and len(data) <= _SHARED_FRAME - _BACKEND_FRAME:
            sent = self.gather(call, data.numpy().tobytes() if self.rank == source else b"")[source]
            data.numpy().data[:] = sent
            return
        self.gather(call)
        backend, staged = self._route(data)
        self.wait(lambda: dist.broadcast(staged, source, group=backend))
        if staged is not data:
            data.copy_(staged)

    def transfer(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        """Start sends and receives, which each pair of ranks lists in one order. Call the result to wait."""
        operations, staged_receives = [], []
        for tensor, peer in receives:
            backend, staged = self._route(tensor)
            operations.append(dist.P2POp(dist.irecv, staged, peer, backend))
            if staged is not tensor:
                staged_receives.append((tensor, staged))
        for tensor, peer in sends:
            backend, staged = self._route(tensor)
            operations.append(dist.P2POp(dist.isend, staged, peer, backend))
        works = self.wait(lambda: dist.batch_isend_irecv(operations)) if operations else []

        def finish() -> None:
            for work in works:
                self.wait(work.wait)
            for tensor, staged in staged_receives:
                tensor.copy_(staged)
            operations.clear()

        return finish

    def all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, rows_received: list[int], rows_sent: list[int]
    ) -> Callable[[], None]:
        """Start to trade so many rows with each rank. All know that it is next. Call the result to wait."""
        (backend, target), (_, source) = self._route(received), self._route(sent)
        work = self.wait(
            lambda: dist.all_to_all_single(target, source, rows_received, rows_sent, backend, async_op=True)
        )

        def finish() -> None:
            self.wait(work.wait)
            if target is not received:
                received.copy_(target)

        return finish

    def all_gather(self, whole: torch.Tensor, own: torch.Tensor) -> None:
        """Fill a flat tensor with every rank's `own`, which may lie in it. All know that this is next."""
        if self.size > 1 and (backend := self.backend_for(whole.device)) is not self._backends[0]:
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Before 2.13.
            self.wait(lambda: gather(whole, own, group=backend))
            return
        # A ring, since gloo's own holds a second copy of the whole.
        parts, ring = whole.view(self.size, len(own)), [rank for host in self.hosts for rank in host]
        parts[self.rank].copy_(own)
        following, preceding = ring[(self.position + 1) % self.size], ring[self.position - 1]
        for place in range(self.position, self.position - self.size + 1, -1):
            self.transfer([(parts[ring[place]], following)], [(parts[ring[place - 1]], preceding)])()

    def backend_for(self, device: torch.device) -> Any:
        """The process group that carries a device's tensors, in a job of several processes."""
        return self._backends[0 if device.type == "cpu" else -1]

    def wait(self, block: Callable[[], T]) -> T:
        """Block on other processes. Every such wait passes through here, on whichever thread.

        So does the start of a call on the device, where NCCL blocks while it first connects to a peer.
        """
        activity = self.activity
        started = activity.waiting_since = time.monotonic()
        try:
            return block()
        except RuntimeError as error:
            self._explain(error)
            raise
        finally:
            activity.waiting_since = None
            activity.seconds_waiting += time.monotonic() - started

    def host_barrier(self) -> None:
        """Wait for this host's processes, and see what they wrote to a region from `share`."""
        if (barrier := self._barrier) is not None:
            self.wait(lambda: barrier.wait(self._check_job))

    def share(self, size: int) -> mmap.mmap | None:
        """A zeroed region for this host's processes, or None if they must use the backend. Joint."""
        return self._map(size if self._barrier is not None else 0)

    def close(self) -> None:
        self._backends, self._mailboxes, self._barrier, self.monitor = [], [], None, None

    def open_device_backend(self, device: torch.device, backend: str) -> None:
        """From now on, tensors on the device travel through its own backend. Joint."""
        if self.size > 1:
            self._backends.append(self.backends.new_for_device(backend, self.timeout))
            # NCCL wants every rank in a group's first operation.
            self.wait(lambda: dist.all_reduce(torch.zeros(1, device=device), group=self._backends[-1]))

    def _post_frame(self, call: str, body: bytes) -> Callable[[], tuple[list[str], list[Any]]]:
        """The result gives every process's call and value."""
        if self.size > 1 and not self._backends:
            raise RuntimeError(_CLOSED)
        self.activity.call = call
        self.activity.calls += 1
        frame = _HEADER.pack(call.encode(), self._own_alerts, len(body)) + body
        capacity = _SHARED_FRAME if self._mailboxes else _BACKEND_FRAME
        collect = self._post(frame[:capacity]) if self._mailboxes else self._all_gather(frame, capacity)

        def finish() -> tuple[list[str], list[Any]]:
            frames = collect()
            names, alerts, lengths = zip(*map(_HEADER.unpack_from, frames), strict=True)
            self.alerts = sum(alerts)
            values: list[Any] = [None] * self.size
            calls = (
                [call] if len(set(names)) == 1 else [n.rstrip(b"\0").decode(errors="replace") for n in names]
            )
            if (longest := max(lengths)) and (len(calls) == 1 or _MEETING in calls):
                if _HEADER.size + longest > capacity:
                    frames = self._all_gather(frame, _HEADER.size + longest)()
                for rank in compress(range(self.size), lengths):
                    values[rank] = pickle.loads(frames[rank][_HEADER.size :])
            return calls, values

        return finish

    def _route(self, tensor: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """The backend for a tensor, and the tensor in memory that this backend can reach."""
        backend = self.backend_for(tensor.device)
        return backend, tensor.cpu() if backend is self._backends[0] else tensor

    def _all_gather(self, frame: bytes, size: int) -> Callable[[], Sequence[memoryview]]:
        own = torch.frombuffer(bytearray(frame[:size].ljust(size, b"\0")), dtype=torch.uint8)
        frames = torch.empty(self.size, size, dtype=torch.uint8, device="cpu")
        work = dist.all_gather(list(frames), own, group=self._backends[0], async_op=True)

        def collect() -> Sequence[memoryview]:
            self.wait(work.wait)
            return [memoryview(row) for row in frames.numpy()]

        return collect

    def _post(self, frame: bytes) -> Callable[[], Sequence[memoryview]]:
        # Two sets take turns, since a slower process may still be reading the last call's.
        self._mailboxes.reverse()
        frames = self._mailboxes[0]
        frames[self.rank][: len(frame)] = frame

        def collect() -> Sequence[memoryview]:
            self.host_barrier()
            return frames

        return collect

    def _open_shared_memory(self, threads: int) -> None:
        count = len(self.neighbours)
        start = Barrier.size(count)
        region = self._map(start + 2 * count * _SHARED_FRAME if count > 1 else 0)
        if region is not None:
            cores = frozenset().union(*(self.members[rank].cores for rank in self.neighbours))
            spare = count * threads <= min(len(cores), self.members[self.rank].core_quota)
            self._barrier = Barrier(region, self.neighbours.index(self.rank), count, spin=spare)
        self.gather("init")
        if region is not None and len(self.hosts) == 1:
            offsets = range(start, len(region), _SHARED_FRAME)
            frames = [memoryview(region)[offset : offset + _SHARED_FRAME] for offset in offsets]
            self._mailboxes = [frames[:count], frames[count:]]

    def _map(self, size: int) -> mmap.mmap | None:
        """Hosts decide apart, but all take part: one with nothing to map passes 0."""
        first = self.neighbours[0]
        own_ticket, region, problem = None, None, ""
        try:
            own_ticket = shared_memory.create(size) if size and self.rank == first else None
        except OSError as error:
            problem = str(error)
        ticket = self.gather("share memory", own_ticket)[first]
        try:
            region = shared_memory.attach(ticket) if ticket else None
        except OSError as error:
            problem = str(error)
        problems = self.gather("share memory", problem)
        if own_ticket:
            os.close(own_ticket.descriptor)
        problem = max(problems[rank] for rank in self.neighbours)
        if problem and self.rank == first:
            _log.warning(
                "samestep: no %.1f MiB of shared memory (%s), so this host exchanges through the backend: "
                "the same bits, more slowly. In Docker, raise --shm-size.",
                size / 2**20,
                problem,
            )
        return None if problem else region

    def _explain(self, error: RuntimeError) -> None:
        # torch raises from a handler when a loader's worker dies, which is not the backend's doing.
        if self.monitor is not None and not raised_by_handler(error):
            self.monitor.explain(error)

    def _check_job(self) -> None:
        if self.monitor is not None:
            self.monitor.check()
        elif time.monotonic() - (self.activity.waiting_since or 0.0) > self.timeout:
            raise JobError(
                f"Rank {self.rank} waited {self.timeout:g} s in {self.activity.call} for its host's "
                "processes. Read their logs, or raise init(timeout=...)."
            )
