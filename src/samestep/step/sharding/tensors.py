"""Gives a model that is about to be sharded its values, one unit at a time."""

import os
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from samestep.runtime.comm.broadcast import broadcast
from samestep.runtime.run import Context
from samestep.step.dtensors import rows_of
from samestep.step.sharding.initial import initial_values
from samestep.text import printable
from samestep.weights.missing import lost_from, new_parameters
from samestep.weights.pretrained import Pretrained

_LISTED = 4


class Tensors:
    """The model's parameters and buffers as the script built them, on their way to the device."""

    def __init__(self, model: nn.Module, context: Context, whole: set[Tensor]) -> None:
        self._model, self._context = model, context
        self._names: dict[Tensor, list[str]] = {}
        for named in (model.named_parameters, model.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                self._names.setdefault(tensor, []).append(name)
        rank, size = context.group.rank, context.group.size
        self._rows: dict[Tensor, slice] = {
            p: rows_of(p, rank, size) for p in model.parameters() if p not in whole
        }
        self._values: dict[Tensor, Tensor] = {}

    def facts(self) -> dict[str, object]:
        return {
            f"whether {names[0]} is on the meta device, and trains": (tensor.is_meta, tensor.requires_grad)
            for tensor, names in self._names.items()
            if tensor.is_meta or isinstance(tensor, nn.Parameter)
        }

    def places(self, tensors: Iterable[Tensor]) -> dict[str, tuple[nn.Module, str]]:
        return {self._names[tensor][0]: self._place(self._names[tensor][0]) for tensor in tensors}

    def fill(self, weights: str | os.PathLike[str] | None, in_blocks: set[Tensor]) -> None:
        """Read or make this process's rows of whatever the file has, or has no values."""
        if weights is not None:
            self._read(Pretrained(weights, self._model), in_blocks)
        blank = {names[0]: t for t, names in self._names.items() if t.is_meta and t not in self._values}
        for name, value in initial_values(self._model, blank, self._context.settings.seed) if blank else ():
            rows = self._rows.get(blank[name])
            self._values[blank[name]] = value if rows is None else value[rows].clone()

    @torch.no_grad()
    def install(self, tensors: list[Any]) -> list[Tensor]:
        """Put tensors on the device in their places. Only the rows that FSDP2 will keep need be right."""
        self._context.promise.settle()  # What `fill` found in any process's files.
        device, installed, from_main = self._context.device, [], []
        for tensor in tensors:
            value, rows = self._values.pop(tensor, None), self._rows.pop(tensor, None)
            if value is None and not isinstance(tensor, nn.Parameter):
                new = tensor.to(device)  # Step gives every process rank 0's buffers.
            else:
                new = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                if value is not None:
                    new[... if rows is None else rows] = value
                else:
                    from_main.append(new.copy_(tensor) if self._context.group.rank == 0 else new)
            if isinstance(tensor, nn.Parameter):
                new = nn.Parameter(new, tensor.requires_grad)
            for name in self._names.pop(tensor):
                setattr(*self._place(name), new)
            installed.append(new)
        broadcast(self._context.group, "shard()", from_main)
        return installed

    def _read(self, files: Pretrained, in_blocks: set[Tensor]) -> None:
        self._values = dict(files.rows_of(self._names, self._rows))
        lacking = new_parameters(self._model, self._values)
        if any(parameter.is_meta for parameter in in_blocks.intersection(lacking)) or not self._values:
            raise ValueError(
                f"{files.location} lacks {_listed(lacking.values()) or 'every tensor of this model'}. Build "
                "the model from the configuration that was saved with those weights."
            )
        if lost := lost_from(self._model, lacking, self._values, in_blocks):
            self._context.promise.note(
                "missing-weights",
                f"{files.location} lacks {_listed(lost)}, in the pretrained part of the model, which would "
                "start from initial values. Build the model from the configuration that was saved with those "
                "weights, or copy the files again.",
            )
        elif lacking:
            news = _listed(lacking.values())
            self._context.run.log.info(
                "samestep: %s are new, and start from initial values.", printable(news)
            )

    def _place(self, name: str) -> tuple[nn.Module, str]:
        path, _, key = name.rpartition(".")
        return self._model.get_submodule(path), key


def _listed(names: Collection[str]) -> str:
    return ", ".join(list(names)[:_LISTED]) + (", ..." if len(names) > _LISTED else "")
