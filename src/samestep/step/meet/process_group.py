"""The default group as a pass sees it. Each collective is a meeting, and has ended when its call returns."""

import sys
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._dynamo.exc import Unsupported

from samestep.step.meet.calls import Call, Meet, Meeting, combined, form, is_operator, site

NAME: Any = "samestep's micro-batches"
_CALLERS = 8
_ON_THE_WAY = "torch.distributed", "torch._dynamo.eval_frame", "samestep"
_HELPERS = ("_check_caller", "_meet", "_operator", "_root", "_check_room")
_OTHER_SIZE = (
    "{} {} got room for {} ranks, and a pass has {}: one for each micro-batch. The code has kept a world "
    "size from outside the pass. Ask torch.distributed.get_world_size() in the pass."
)


class View(NamedTuple):
    """One pass's."""

    rank: int
    size: int
    meet: Meet
    # Whether this pass writes what is alike on all ranks, and that a process's passes share.
    is_first: bool = True


class _Done(dist.Work):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._tensors = list(tensors)

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._tensors

    def get_future(self) -> Any:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class MicroBatchGroup(dist.ProcessGroup):
    """Has torch's names for the methods, those of 2.11 too."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._thread, self._refuse = threading.local(), refuse

    @property
    def view(self) -> View | None:
        """Of the pass that this thread runs, if any."""
        return vars(self._thread).get("view")

    @view.setter
    def view(self, view: View | None) -> None:
        self._thread.view = view

    @property
    def group_name(self) -> Any:
        return NAME

    def rank(self) -> int:
        if self.view is None:
            return 0
        self._check_caller()
        return self.view.rank

    def size(self) -> int:
        if self.view is None:
            return 1
        self._check_caller()
        return self.view.size

    getSize = size

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> Any:  # type: ignore[override]
        operator = self._operator(options)
        met = self._meet(Call("all_reduce", (operator, *map(form, tensors)), tensors))
        return _write(tensors, [met.reduced(operator, index) for index in range(len(tensors))])

    allreduce_coalesced = allreduce  # type: ignore[assignment]

    def reduce(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        operator, root = self._operator(options), self._root(options)
        met = self._meet(Call("reduce", (operator, f"to {root}", form(tensors[0])), tensors))
        return _write(tensors, [met.reduced(operator)]) if root == self.rank() else _Done(tensors)

    def broadcast(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        sent = tensors if (root := self._root(options)) == self.rank() else ()
        met = self._meet(Call("broadcast", (f"from {root}", form(tensors[0])), sent))
        return _write(tensors, met.calls[root].tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any = None) -> Any:  # type: ignore[override]
        self._check_room("all_gather", len(outputs[0]))
        forms = tuple(dict.fromkeys(map(form, outputs[0])))
        return _write(outputs[0], self._meet(Call("all_gather", forms, inputs, moves_rows=True)).tensors())

    def all_gather_single(self, output: Tensor, own: Tensor, options: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [own])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any = None
    ) -> Any:
        self._check_room("all_gather", _times(outputs[0], inputs[0], self.size()))
        met = self._meet(Call("all_gather", tuple(map(form, inputs)), inputs, moves_rows=True))
        return _write(outputs, [torch.stack(met.tensors(index)) for index in range(len(inputs))])

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        if is_root := (root := self._root(options)) == self.rank():
            self._check_room("gather", len(outputs[0]))
        met = self._meet(Call("gather", (f"to {root}", form(inputs[0])), inputs, moves_rows=True))
        return _write(outputs[0], met.tensors()) if is_root else _Done(())

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> Any:  # type: ignore[override]
        if is_root := (root := self._root(options)) == self.rank():
            self._check_room("scatter", len(inputs[0]))
        met = self._meet(Call("scatter", (f"from {root}", form(outputs[0])), inputs[0] if is_root else ()))
        return _write(outputs, [met.calls[root].tensors[self.rank()]])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any = None) -> Any:  # type: ignore[override]
        self._check_room("reduce_scatter", len(inputs[0]))
        operator, forms = self._operator(options), dict.fromkeys(map(form, inputs[0]))
        met = self._meet(Call("reduce_scatter", (operator, *forms), inputs[0]))
        return _write(outputs, [met.reduced(operator, self.rank())])

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, options: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [whole], options)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any = None
    ) -> Any:
        self._check_room("reduce_scatter", _times(inputs[0], outputs[0], self.size()))
        operator, size, rank = self._operator(options), self.size(), self.rank()
        met = self._meet(Call("reduce_scatter", (operator, *map(form, inputs)), inputs))
        own = ([t.view(size, t.numel() // size)[rank] for t in met.tensors(i)] for i in range(len(inputs)))
        return _write(outputs, [combined(parts, operator) for parts in own])

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], options: Any = None) -> Any:
        self._check_room("all_to_all", len(inputs))
        return _write(outputs, self._meet(Call("all_to_all", (), inputs)).tensors(self.rank()))

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, _: list[int], sizes: list[int], options: Any = None
    ) -> Any:
        parts = whole.split(sizes) if sizes else whole.unflatten(0, (self.size(), -1)).unbind()
        self._check_room("all_to_all", len(parts))
        call = Call("all_to_all", () if sizes else (form(whole),), parts, moves_rows=not sizes)
        return _write([output], [torch.cat(self._meet(call).tensors(self.rank()))])

    def barrier(self, *_: Any, **__: Any) -> Any:
        self._meet(Call("barrier"))
        return _Done(())

    monitored_barrier = barrier
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def send(self, *_: Any, **__: Any) -> Any:
        self._refuse(f"sends or receives point to point {site()}")

    recv = recv_anysource = send

    def allgather_coalesced(self, *_: Any, **__: Any) -> Any:
        self._refuse(f"calls all_gather_coalesced {site()}")

    def _check_caller(self) -> None:
        """Two of torch's would keep the answer for all ranks."""
        frame: Any = sys._getframe(2)
        for _ in range(_CALLERS):
            if frame.f_code.co_name == "_new_group_with_tag":
                self._refuse(f"makes a process group {site()}")
            if "_dynamo/variables" in frame.f_code.co_filename:
                # Which breaks the graph.
                raise Unsupported("The rank and the world size differ between passes.")
            if not frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
                return  # The compiler also asks for itself, as for its logs.
            frame = frame.f_back or frame

    def _meet(self, call: Call) -> Meeting:
        if self.view is None:
            raise RuntimeError("This process group is samestep's, and works only inside a pass.")
        return self.view.meet(call)

    def _operator(self, options: Any) -> str:
        name = "SUM" if options is None else str(options.reduceOp.op.name)
        if not is_operator(name):
            self._refuse(f"reduces with {name} {site()}")
        return name

    def _root(self, options: Any) -> int:
        if not 0 <= (root := int(options.rootRank)) < self.size():
            raise ValueError(f"A collective {site()} names rank {root}, and this pass has {self.size()}.")
        return root

    def _check_room(self, name: str, ranks: float) -> None:
        if ranks != self.size():
            raise ValueError(_OTHER_SIZE.format(name, site(), f"{ranks:g}", self.size()))


for _name, _method in list(vars(MicroBatchGroup).items()):
    if isinstance(_method, FunctionType) and _name != "__init__":  # The compiler must not follow a pass here.
        setattr(MicroBatchGroup, _name, _method if _name in _HELPERS else torch.compiler.disable(_method))


def _times(whole: Tensor, part: Tensor, if_empty: int) -> float:
    return whole.numel() / part.numel() if part.numel() else if_empty


def _write(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> _Done:
    """Behind autograd's back, as a backend writes."""
    for output, result in zip(outputs, results, strict=True):
        if output.numel() != result.numel() or output.dtype != result.dtype:
            raise ValueError(f"A collective {site()} has room for {form(output)}, and gets {form(result)}.")
        output.data.copy_(result.view(output.shape))
    return _Done(outputs)
