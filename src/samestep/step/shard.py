"""`shard`: divides a model's weights among the processes."""

import os
import re
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cache, partial
from itertools import chain
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from samestep.runtime.comm.joint_work import all_or_none
from samestep.runtime.run import Context, require_context
from samestep.step.sharding import refusals
from samestep.step.sharding.block_checks import BlockWatch
from samestep.step.sharding.blocks import Kinds, choose_blocks, left_whole
from samestep.step.sharding.lockstep import Lockstep, Unit
from samestep.step.sharding.model import Sharded
from samestep.step.sharding.tensors import Tensors
from samestep.step.validation import model_shape

Model = TypeVar("Model", bound=nn.Module)

_CALL = "shard()"
_meshes: dict[object, DeviceMesh] = {}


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
    in_blocks: set[Tensor] = set(chain(*parameters.values()))
    parameters[""] = [parameter for parameter in model.parameters() if parameter not in in_blocks]
    whole = set(chain(*map(left_whole, parameters.values())))
    tensors = Tensors(model, context, whole)
    facts = {"the blocks": list(chosen), "whether weights is given": weights is not None, **tensors.facts()}
    group.agree(
        _CALL, facts | model_shape(model), "Build the same model on every process, whatever its rank."
    )
    fill = partial(tensors.fill, weights, in_blocks)
    all_or_none(ValueError, partial(group.gather, _CALL), "Cannot shard the model", fill)
    del in_blocks, fill
    refusals.refuse_layer_drop(model, context.promise)

    lockstep, mesh = Lockstep.of(context), _mesh(context)
    tensors.install(list(model.buffers()))
    kept = set(tensors.install([p for p in model.parameters() if p in whole]))
    as_built = {module: (type(module), set(vars(module))) for module in model.modules()}
    units, watch = [], BlockWatch(speaks=context.run.is_main)
    for name, module in (*chosen.items(), ("", model)):
        unit = Unit(lockstep, name or "the model", module)
        own = [parameter for parameter in parameters.pop(name) if parameter not in whole]
        unit.places = tensors.places(own)
        tensors.install(own)
        with watch.around_sharding(unit) if name else nullcontext():
            _hand_to_fsdp(unit, mesh, kept)
        units.append(unit)
    _allow_views(model, chosen.values())
    Sharded(lockstep, units[-1], units[:-1], watch, partial(_declare_root, model), as_built)
    return model


def _hand_to_fsdp(unit: Unit, mesh: DeviceMesh, left_out: set[Any]) -> None:
    module, original = unit.module, unit.module.__class__
    fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=left_out)
    module.__class__ = _named_like(module.__class__, original)
    module.set_custom_all_gather(unit)
    module.set_requires_gradient_sync(False, recurse=False)


def _mesh(context: Context) -> DeviceMesh:
    """One process uses FSDP2 too, which adds nodes to the graph and so can change the order of a sum."""
    if not dist.is_initialized():
        group = context.group
        group.backends.start_default("gloo", group.timeout, store=dist.HashStore(), rank=0, world_size=1)
    if (group := context.group) not in _meshes:  # Not on the default group, whose ranks are micro-batches.
        _meshes[group] = DeviceMesh.from_group(
            group.backends.new_like_default(group.timeout), context.device.type
        )
        context.cleanup.callback(_meshes.pop, group)
    return _meshes[group]


@cache
def _named_like(sharded: type, original: type) -> type:
    """FSDP2 renames a module's class, and checkpoints and transformers know modules by that name."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, sharded.__bases__, {**names, "__deepcopy__": refusals.refuse_copy})


def _allow_views(model: nn.Module, blocks: Iterable[nn.Module]) -> None:
    """FSDP2 warns that an edit to logits could skip a gather. The root stays gathered, and so needs none."""
    if (name := type(model).__name__) not in {type(block).__name__ for block in blocks}:
        warnings.filterwarnings("ignore", re.escape(f"FSDP2-wrapped module ({name}) returned a view"))


def _declare_root(model: nn.Module) -> None:
    """FSDP2's root is the first module to run, and a loss may call a part of the model first."""
    vars(model)["_samestep_nothing"] = lambda _: None
    register_fsdp_forward_method(model, "_samestep_nothing")
    vars(model).pop("_samestep_nothing")(None)  # On a GPU, torch 2.11 fails at a call with no arguments.
