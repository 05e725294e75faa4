"""NCCL's documented rules, enforced over gloo: `agreed_on(2, strictly, function, *arguments)`.

The run gets a device backend, as on a GPU. `Group.backend_for` returns it, and all tensors take it.

- One order. Calls run one after another, and a batch of sends and receives is one call. Ranks whose calls
  differ in kind, type or size, which NCCL answers with a hang or with garbage, end with `BROKEN_RULE`.
- No tags.
- The first call needs every rank, and the first with each peer needs that peer. Both block the host.
- On a `SideStream`, waiting does not block the host: work is queued. Elsewhere it must, since CPU kernels
  have no queue. What is received shows only after `wait`, and what is sent must not change before it.
- Destroying the group needs every rank.
- A dead peer raises nothing. The call hangs.

Calls from C++, such as DistributedDataParallel's, go straight to gloo.
"""

import os
import queue
import sys
import threading
import traceback
import zlib
from datetime import timedelta
from functools import cache, partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from samestep.runtime import start
from samestep.runtime.comm.group import Group
from samestep.runtime.devices.side_stream import SideStream

BROKEN_RULE = 70
# The name of each call that this process has made, in order.
calls = []

_communicators = {}
_thread = threading.local()


def strictly(function, *args, **kwargs):
    install()
    return function(*args, **kwargs)


def install():
    if start.select_device is _select_device:
        return
    os.environ["SAMESTEP_EXCHANGE"] = "backend"
    start.select_device = _select_device
    Group.backend_for = lambda self, device: self._backends[-1]
    SideStream.__init__ = lambda self, device: setattr(self, "_stream", Stream())
    torch.accelerator.current_stream = cache(Stream)  # A test puts a sleep on it, for a slow kernel.
    dist.distributed_c10d.has_torch_function = lambda _: False  # Or `_Queueing` would seem their caller.
    dist.batch_isend_irecv = partial(_batch, dist.batch_isend_irecv)
    for name in [*_REFUSED, *(name for name in vars(Communicator) if not name.startswith("__"))]:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _diverted(name, getattr(dist.ProcessGroup, name)))


def _select_device(kind, placement, group, claim=start.select_device, **options):
    device = claim(kind, placement, group, **options)
    if group.size > 1:
        group._backends.append(backend := group.backends.new_for_device("gloo", group.timeout))
        _communicators[backend] = Communicator(backend, group.rank, group.size)
        group.wait(lambda: dist.all_reduce(torch.zeros(1, device=device), group=backend))
    return device


def _diverted(name, method):
    def call(group, *args, **kwargs):
        if group not in _communicators:
            return method(group, *args, **kwargs)
        assert name not in _REFUSED, f"The strict backend has no {name}."
        return getattr(_communicators[group], name)(*args, **kwargs)

    return call


def _batch(plain, operations):
    if (communicator := _communicators.get(operations[0].group)) is None:
        return plain(operations)
    return [communicator.exchange([(o.op is dist.isend, o.tensor, o.peer, o.tag) for o in operations])]


def _require(condition, rule):
    if not condition:
        print(f"NCCL's rule is broken: {rule}", file=sys.stderr, flush=True)
        os._exit(BROKEN_RULE)


def _complete(begin):
    """Starts gloo's works, and waits for them."""
    try:
        for work in begin():
            work.wait()
    except RuntimeError as error:
        if "gloo/transport" not in str(error):
            raise
        threading.Event().wait()


def _bytes(tensor):
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).clone()


class Stream:
    """Runs what is put on it in order, in a thread."""

    def __init__(self):
        self._queue = queue.SimpleQueue()
        threading.Thread(target=self._run, name="samestep-test-stream", daemon=True).start()

    def put(self, work=lambda: None):
        self._queue.put((work, done := threading.Event()))
        return done

    def record_event(self):
        return SimpleNamespace(synchronize=self.put().wait)

    def wait_stream(self, other):
        self.put(other.put().wait)

    def __enter__(self):
        _thread.stream, self._mode = self, _Queueing()
        self._mode.__enter__()

    def __exit__(self, *error):
        _thread.stream = None
        self._mode.__exit__(*error)

    @torch.no_grad()
    def _run(self):
        while True:
            work, done = self._queue.get()
            try:
                work()
            except Exception:
                _require(False, traceback.format_exc())
            del work
            done.set()


class _Queueing(TorchFunctionMode):
    """Whatever writes to a tensor goes on the stream. Views need no data, so they are made at once."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if "out" not in kwargs and (not name.endswith("_") or name.endswith("__")):
            return function(*args, **kwargs)
        _thread.stream.put(partial(function, *args, **kwargs))
        return kwargs["out"] if "out" in kwargs else args[0]


class Work(dist.Work):
    def __init__(self, communicator, reads, writes, run):
        """`run(sent)` gets the bytes of `reads`, and returns those of `writes`."""
        super().__init__()
        assert all(tensor.is_contiguous() for tensor in (*reads, *writes)), "NCCL takes dense tensors."
        self._reads, self._writes, self._sent, self._received = reads, writes, [], None
        stream = getattr(_thread, "stream", None)
        ready = stream.put(self._read) if stream else self._read()

        def execute():
            if ready is not None:
                ready.wait()
            self._received = run(self._sent)

        self._done = communicator.stream.put(execute)

    def wait(self, timeout=None):
        stream = getattr(_thread, "stream", None)
        stream.put(self._deliver) if stream else self._deliver()
        return True

    def _read(self):
        self._sent += map(_bytes, self._reads)

    @torch.no_grad()
    def _deliver(self):
        self._done.wait()
        received, self._received = self._received, None
        if received is not None:
            unchanged = all(map(torch.equal, self._sent, map(_bytes, self._reads)))
            _require(unchanged, "a tensor changed while it was being sent")
            for tensor, data in zip(self._writes, received, strict=True):
                if len(data):
                    tensor.data.copy_(data.view(tensor.dtype).view(tensor.shape))


_REFUSED = "recv_anysource", "reduce", "gather", "scatter", "reduce_scatter", "allreduce_coalesced"


class Communicator:
    """Its methods stand in for those of `ProcessGroup`."""

    def __init__(self, group, rank, size):
        self._rank, self._size, self._connected, self._collectives = rank, size, set(), 0
        store, day = group.get_group_store(), timedelta(days=1)
        self._wire, self._handshakes = (
            dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, day)
            for name in ("wire", "hands")
        )
        self.stream = Stream()

    def allreduce(self, tensors, options):
        return self._reduced("all_reduce", tensors[0], tensors[0], options, slice(None))

    def reduce_scatter_single(self, output, tensor, options):
        own = slice(self._rank * output.nbytes, (self._rank + 1) * output.nbytes)
        return self._reduced("reduce_scatter", output, tensor, options, own)

    def barrier(self, opts=None):
        return self._collective("barrier", (), [], [], lambda sent: [])

    def broadcast(self, tensors, options):
        def run(sent):
            data = sent[0] if sent else torch.empty(tensors[0].nbytes, dtype=torch.uint8)
            _complete(lambda: [self._wire.broadcast([data], options)])
            return [data]

        facts = options.rootRank, tensors[0].dtype, tensors[0].numel()
        return self._collective("broadcast", facts, tensors * (options.rootRank == self._rank), tensors, run)

    def allgather(self, outputs, tensors, options=None):
        facts = tensors[0].dtype, tensors[0].numel()
        return self._collective("all_gather", facts, tensors, outputs[0], lambda sent: self._gather(sent[0]))

    def all_gather_single(self, output, tensor, options=None):
        assert (output.dtype, output.numel()) == (tensor.dtype, self._size * tensor.numel())
        facts = tensor.dtype, tensor.numel()
        return self._collective(
            "all_gather", facts, [tensor], [output], lambda sent: [torch.cat(self._gather(sent[0]))]
        )

    def all_to_all_single(self, output, tensor, output_rows, input_rows, options=None):
        def sizes(whole, rows):
            rows = rows or [len(whole) // self._size] * self._size
            assert (len(rows), sum(rows)) == (self._size, len(whole))
            return [count * whole.shape[1:].numel() * whole.itemsize for count in rows]

        outgoing, incoming = sizes(tensor, input_rows), sizes(output, output_rows)
        self._connect(peer for peer in range(self._size) if outgoing[peer] or incoming[peer])

        def run(sent):
            return [torch.cat(self._all_to_all(sent[0].split(outgoing), incoming))]

        return self._collective("all_to_all", tensor.dtype, [tensor], [output], run)

    def alltoall(self, outputs, tensors, options=None):
        self._connect(peer for peer in range(self._size) if outputs[peer].numel() or tensors[peer].numel())
        run = partial(self._all_to_all, incoming=[output.nbytes for output in outputs])
        return self._collective("all_to_all", tensors[0].dtype, tensors, outputs, run)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single

    def send(self, tensors, peer, tag):
        return self.exchange([(True, tensors[0], peer, tag)])

    def recv(self, tensors, peer, tag):
        return self.exchange([(False, tensors[0], peer, tag)])

    def exchange(self, operations):
        _require(not any(tag for *_, tag in operations), "it has no tags")
        _require(self._collectives, "the first call of a group needs every rank")
        calls.append("send and receive")
        self._connect(peer for _, _, peer, _ in operations)
        sends, receives = ([(t, p) for out, t, p, _ in operations if out == way] for way in (True, False))
        place = self._collectives

        def run(sent):
            outgoing = list(zip(sent, (peer for _, peer in sends), strict=True))
            return self._carry(place, outgoing, [(tensor.nbytes, peer) for tensor, peer in receives])

        return Work(self, [tensor for tensor, _ in sends], [tensor for tensor, _ in receives], run)

    def shutdown(self):
        self._collective("destroy", (), [], [], lambda sent: []).wait()

    def _connect(self, peers):
        new = set(peers) - self._connected - {self._rank}
        self._connected |= new
        hands = self._handshakes.send, self._handshakes.recv
        _complete(lambda: [hand([torch.empty(1)], peer, 0) for peer in new for hand in hands])

    def _collective(self, name, facts, reads, writes, run):
        calls.append(name)
        if not self._collectives:
            _complete(lambda: [self._handshakes.barrier()])
        self._collectives += 1
        text = f"call {self._collectives} is {name} {facts}"

        def checked(sent):
            marks = self._gather(torch.tensor([zlib.crc32(text.encode())]))
            _require(len({int(mark) for mark in marks}) == 1, f"on rank {self._rank}, but not on all, {text}")
            return run(sent)

        return Work(self, reads, writes, checked)

    def _reduced(self, name, output, tensor, options, own):
        def run(sent):
            total, plain = sent[0].clone(), dist.AllreduceOptions()
            plain.reduceOp = options.reduceOp
            _complete(lambda: [self._wire.allreduce([total.view(tensor.dtype)], plain)])
            return [total[own]]

        return self._collective(name, (tensor.dtype, tensor.numel()), [tensor], [output], run)

    def _gather(self, data):
        parts = [torch.empty_like(data) for _ in range(self._size)]
        _complete(lambda: [self._wire.allgather([parts], [data])])
        return parts

    def _all_to_all(self, parts, incoming):
        others = [peer for peer in range(self._size) if peer != self._rank]
        received = self._carry(-1, [(parts[p], p) for p in others], [(incoming[p], p) for p in others])
        return [*received[: self._rank], parts[self._rank], *received[self._rank :]]

    def _carry(self, place, sends, receives):
        """Each message follows a header, with its size and the number of collectives before it."""

        def swap(outgoing, incoming):
            ways = (self._wire.recv, incoming), (self._wire.send, outgoing)
            _complete(lambda: [way([t], peer, 0) for way, each in ways for t, peer in each if len(t)])

        headers = [(torch.empty(2, dtype=torch.int64), peer) for _, peer in receives]
        swap([(torch.tensor([place, len(data)]), peer) for data, peer in sends], headers)
        for (header, peer), (size, _) in zip(headers, receives, strict=True):
            found = header.tolist()
            _require(found == [place, size], f"rank {peer} sent {found}, not {[place, size]} (place, bytes)")
        buffers = [(torch.empty(size, dtype=torch.uint8), peer) for size, peer in receives]
        swap(sends, buffers)
        return [buffer for buffer, _ in buffers]
