"""`BatchLoss`: a loss that sees every sample's output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.loading.batch import MicroBatch
from samestep.nested import map_leaves
from samestep.runtime.comm.group import Group
from samestep.weights.layout import as_bytes

# Up to here, a process's outputs travel inside the note that describes them.
_INLINE_BYTES = 48 * 1024
_ALIGNMENT = 16


@dataclass(frozen=True)
class BatchLoss:
    """Stands where `loss_fn` does, for contrastive and other losses that span the batch.

    Args:
        encode: `encode(model, micro_batch)` returns a tensor, or a tuple or dict of them, with a row for each
            sample. A process that holds several micro-batches runs it twice on all but one.
        loss: `loss(model, outputs)` gets the same structure for the whole batch, in order, and returns the
            batch's loss, alone or as `(loss, metrics)`. It may use parameters, and update buffers. Every
            process runs it once a step.
    """

    encode: Callable[[Any, Any], Any]
    loss: Callable[[Any, Any], Any]

    def __post_init__(self) -> None:
        for name, argument in (("encode", "micro_batch"), ("loss", "outputs")):
            if not callable(value := getattr(self, name)) or isinstance(value, torch.nn.modules.loss._Loss):
                raise TypeError(
                    f"BatchLoss's {name} must be a function of (model, {argument}), not "
                    f"{type(value).__name__}."
                )


class Encoded(NamedTuple):
    """One micro-batch's outputs."""

    number: int
    # Their structure, with each tensor's place in `tensors` instead of it.
    outline: Any
    tensors: list[Tensor]

    @staticmethod
    def read(part: MicroBatch, outputs: Any) -> "Encoded":
        tensors: list[Tensor] = []

        def take(value: Any) -> int:
            shape = tuple(value.shape) if isinstance(value, Tensor) else None
            # A collator may have dropped samples, or joined several views of each.
            allowed = [tensors[0].shape[:1]] if tensors else [(part.count,), (len(part.indices),)]
            if shape is None or shape[:1] not in allowed:
                found = f"a {type(value).__name__}" if shape is None else f"a tensor of shape {shape}"
                raise (TypeError if shape is None else ValueError)(
                    f"BatchLoss's encode must return tensors with a row for each sample, alone or in a tuple "
                    f"or dict. For {part.count} sample(s) it returned {found}. Return two views as a tuple, "
                    "and read a temperature from the model in the loss."
                )
            tensors.append(value)
            return len(tensors) - 1

        return Encoded(part.number, _rebuilt(outputs, take), tensors)


class WholeBatch:
    """Every micro-batch's outputs, joined in order on every process. Building it is a joint call.

    Attributes:
        tensors: Leaves of a new graph, where `encode` gave tensors with a graph.
        rows: Each micro-batch's, by number.
        notes: What each process passed as `note`.
    """

    def __init__(
        self, group: Group, device: torch.device, call: str, own: Sequence[Encoded], note: object = None
    ) -> None:
        forms = [
            (each.number, each.outline, [(t.dtype, tuple(t.shape), t.requires_grad) for t in each.tensors])
            for each in own
        ]
        packed = (
            _pack([tensor for each in own for tensor in each.tensors], device) if group.size > 1 else None
        )
        inline = packed.numpy().tobytes() if packed is not None and _is_inline(len(packed), device) else None
        everyone, inlined, self.notes = zip(*group.gather(call, (forms, inline, note)), strict=True)
        parts = {each.number: [tensor.detach() for tensor in each.tensors] for each in own}
        if packed is not None:
            parts |= _receive(group, device, packed, everyone, inlined)
        ordered = sorted((entry for each in everyone for entry in each), key=lambda entry: entry[0])
        _check_alike(ordered)
        self._outline = ordered[0][1] if ordered else None
        self.rows: dict[int, slice] = {}
        self.size = 0
        for number, _, form in ordered:
            self.rows[number] = slice(self.size, self.size + form[0][1][0])
            self.size = self.rows[number].stop
        self.tensors = [
            torch.cat([parts[number][place].to(device) for number in self.rows])
            .contiguous()
            .requires_grad_(any(form[place][2] for *_, form in ordered))
            for place in range(len(ordered[0][2]) if ordered else 0)
        ]

    def outputs(self) -> Any:
        """Copies of those with a graph, so that the loss may change them in place."""
        return _rebuilt(self._outline, lambda place: self.tensors[place].clone())


def _rebuilt(structure: Any, change: Callable[[Any], Any]) -> Any:
    return map_leaves(structure, change, lambda v: not isinstance(v, Mapping | tuple | list), as_dicts=True)


def _is_inline(size: int, device: torch.device) -> bool:
    return device.type == "cpu" and size <= _INLINE_BYTES


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _pack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    sizes = [_padded(tensor.nbytes) for tensor in tensors]
    packed = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
    for place, tensor in zip(packed.split(sizes), tensors, strict=False):
        place[: tensor.nbytes].copy_(as_bytes(tensor.detach()))
    return packed


def _receive(
    group: Group,
    device: torch.device,
    packed: Tensor,
    everyone: Sequence[Any],
    inlined: Sequence[bytes | None],
) -> dict[int, list[Tensor]]:
    parts: dict[int, list[Tensor]] = {}
    receives = []
    for rank, forms in enumerate(everyone):
        if rank == group.rank or not forms:
            continue
        sizes = [torch.Size(shape).numel() * kind.itemsize for *_, form in forms for kind, shape, _ in form]
        data = torch.empty(sum(map(_padded, sizes)), dtype=torch.uint8, device=device)
        if (inline := inlined[rank]) is not None:
            data.numpy().data[:] = inline
        else:
            receives.append((data, rank))
        places = (
            place[:size] for place, size in zip(data.split(list(map(_padded, sizes))), sizes, strict=True)
        )
        for number, _, form in forms:
            parts[number] = [next(places).view(kind).view(shape) for kind, shape, _ in form]
    is_sent = inlined[group.rank] is None and everyone[group.rank]
    group.transfer(
        [(packed, rank) for rank in range(group.size) if is_sent and rank != group.rank], receives
    )()
    return parts


def _check_alike(ordered: Sequence[Any]) -> None:
    described = [(outline, [(kind, shape[1:]) for kind, shape, _ in form]) for _, outline, form in ordered]
    if described and not described[0][1]:
        raise ValueError("BatchLoss's encode returned no tensor.")
    for (number, *_), found in zip(ordered, described, strict=True):
        if found != described[0]:
            raise ValueError(
                "BatchLoss's encode must return one structure, with rows of one type and shape, but "
                f"micro-batch {ordered[0][0]} gave {described[0][1]} and micro-batch {number} gave "
                f"{found[1]}. Pool the outputs, or pad them to one length."
            )
