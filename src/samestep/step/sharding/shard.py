"""`shard`: divides a model's weights among the processes."""

import os
import warnings
from collections.abc import Iterable
from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from samestep.runtime.joint_work import all_or_none
from samestep.runtime.run import Context, require_context
from samestep.step.checks import model_shape
from samestep.step.exchange.broadcast import broadcast
from samestep.step.sharding import refusals
from samestep.step.sharding.blocks import Kinds, choose_blocks, left_whole
from samestep.step.sharding.initial import initial_values
from samestep.step.sharding.lockstep import Lockstep, Unit
from samestep.step.sharding.model import Sharded
from samestep.step.sharding.pretrained import Pretrained
from samestep.step.sharding.rows import rows_of

Model = TypeVar("Model", bound=nn.Module)

_CALL = "shard()"
_LISTED = 4


def shard(
    model: Model, blocks: Kinds | None = None, *, weights: str | os.PathLike[str] | None = None
) -> Model:
    """Divide the model's weights, gradients and optimizer state among the processes, and keep the promise.

    Every process calls it, before it builds the optimizer. It changes the model in place and returns it.
    Tensors that have values take rank 0's. Those on the meta device are initialised from the seed and their
    names, so no process ever holds the whole model.

    Args:
        model: The whole model that `Step` will get.
        blocks: The module classes, or their names, to gather one at a time. The default is a transformers
            model's `_no_split_modules`, or else the children of the largest `ModuleList` or `Sequential`.
        weights: A safetensors file, or a folder from `save_pretrained`. Each process reads its own part.
    """
    context = require_context("shard")
    group = context.group
    refusals.check_can_shard(model)
    chosen = choose_blocks(model, blocks)
    parameters = {name: list(block.parameters()) for name, block in chosen.items()}
    in_blocks = set(chain(*parameters.values()))
    parameters[""] = [parameter for parameter in model.parameters() if parameter not in in_blocks]
    whole = set(chain(*map(left_whole, parameters.values())))
    tensors = _Tensors(model, context, whole)
    facts = {"the blocks": list(chosen), "whether weights is given": weights is not None, **tensors.facts()}
    group.agree(
        _CALL, facts | model_shape(model), "Build the same model on every process, whatever its rank."
    )
    fill = partial(tensors.fill, weights, in_blocks)
    all_or_none(ValueError, partial(group.gather, _CALL), "Cannot shard the model", fill)
    del in_blocks, fill

    lockstep, mesh = Lockstep.of(context), _mesh(context)
    tensors.install(list(model.buffers()))
    kept = set(tensors.install([p for p in model.parameters() if p in whole]))
    units = []
    for name, module in (*chosen.items(), ("", model)):
        unit = Unit(lockstep, name or "the model", module)
        own = [parameter for parameter in parameters.pop(name) if parameter not in whole]
        unit.places = tensors.places(own)
        tensors.install(own)
        original = type(module)
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=kept)  # type: ignore[arg-type]
        module.__class__ = _named_like(type(module), original)
        unit.module.set_custom_all_gather(unit)
        unit.module.set_requires_gradient_sync(False, recurse=False)
        units.append(unit)
    Sharded(lockstep, units[-1], units[:-1], partial(_declare_root, model))
    return model


class _Tensors:
    """The model's parameters and buffers as the script built them, on their way to the device."""

    def __init__(self, model: nn.Module, context: Context, whole: set[Tensor]) -> None:
        self._model, self._context = model, context
        self._names: dict[Tensor, list[str]] = {}
        for named in (model.named_parameters, model.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                self._names.setdefault(tensor, []).append(name)
        rank, size = context.group.rank, context.group.size
        self._rows = {p: rows_of(p, rank, size) for p in model.parameters() if p not in whole}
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
        broadcast(self._context.group, _CALL, from_main)
        return installed

    def _read(self, files: Pretrained, in_blocks: set[Tensor]) -> None:
        keys = {tensor: files.find(names) for tensor, names in self._names.items()}
        # Adapters are new by nature.
        lacking = {
            parameter: name
            for name, parameter in self._model.named_parameters()
            if keys[parameter] is None and parameter.is_meta and "lora_" not in name
        }
        shown = ", ".join(list(lacking.values())[:_LISTED]) + (", ..." if len(lacking) > _LISTED else "")
        if not in_blocks.isdisjoint(lacking) or not any(keys.values()):
            raise ValueError(
                f"{files.location} lacks {shown or 'every tensor of this model'}. If transformers renames "
                "them as it loads, load the model once with from_pretrained, and shard that."
            )
        if lacking and self._context.group.rank == 0:
            warnings.warn(f"{files.location} lacks {shown}, which start from new values.", stacklevel=5)
        for tensor, key in keys.items():
            if key is not None:
                self._values[tensor] = files.read(key, tensor, self._rows.get(tensor))

    def _place(self, name: str) -> tuple[nn.Module, str]:
        path, _, key = name.rpartition(".")
        return self._model.get_submodule(path), key


def _mesh(context: Context) -> DeviceMesh:
    """One process uses FSDP2 too, which adds nodes to the graph and so can change the order of a sum."""
    if not dist.is_initialized():
        group = context.group
        group.backends.start_default("gloo", group.timeout, store=dist.HashStore(), rank=0, world_size=1)
    return DeviceMesh.from_group(dist.group.WORLD, context.device.type)  # type: ignore[arg-type]


@cache
def _named_like(sharded: type, original: type) -> type:
    """FSDP2 renames a module's class, and checkpoints and transformers know modules by that name."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, sharded.__bases__, {**names, "__deepcopy__": refusals.refuse_copy})


def _declare_root(model: nn.Module) -> None:
    """FSDP2's root is the first module to run, and a loss may call a part of the model first."""
    vars(model)["_samestep_nothing"] = lambda: None
    register_fsdp_forward_method(model, "_samestep_nothing")
    vars(model).pop("_samestep_nothing")()
