"""What does not fit a sharded model."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samestep.runtime.promise import Promise
from samestep.runtime.run import require_context
from samestep.step.dtensors import is_sharded
from samestep.step.optim.objects import OptimizerObjects
from samestep.step.optim.optimizers import Optimizers
from samestep.step.optim.trial import coupling
from samestep.step.optim.updater import is_known_to_shard, updater_of
from samestep.step.sharding.blocks import has_no_forward
from samestep.step.sharding.model import Sharded, sharded_of


def check_can_shard(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"shard needs an nn.Module, not {type(model).__name__}.")
    if has_no_forward(model):
        raise TypeError(
            f"FSDP2 cannot shard a bare {type(model).__name__}. Make its members attributes of an nn.Module."
        )
    if (device := require_context("shard").device).type == "mps":
        raise ValueError(f"FSDP2 does not run on {device.type}, which has one device anyway. Drop shard.")
    for module in model.modules():
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            raise TypeError(f"The model is wrapped in {type(module).__name__}. Give shard the bare model.")
    for name, parameter in model.named_parameters():
        if is_sharded(parameter):
            raise ValueError(f"{name} is sharded already. Call shard once, on the whole model.")
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet. Run one forward pass before you call shard.")
        if type(parameter) is not nn.Parameter or parameter.is_complex() or parameter.layout != torch.strided:
            raise ValueError(
                f"shard cannot divide {name}, a {type(parameter).__name__} of {parameter.dtype}. It takes "
                "dense, real parameters that are not quantized."
            )


def refuse_layer_drop(model: nn.Module, promise: Promise) -> None:
    for name, chance in getattr(getattr(model, "config", None), "__dict__", {}).items():
        if name.endswith("layerdrop") and chance:
            promise.refuse(
                "layerdrop",
                f"The model's config has {name}={chance}, but every micro-batch must run the same blocks of "
                "a sharded model. transformers ignores it in some models, and in others the run stops. Set "
                "it to 0.",
            )


def refuse_copy(*_: object) -> NoReturn:
    raise TypeError(
        "A sharded model cannot be copied. Copy it before you call shard, or inside samestep.gathered(model)."
    )


def checked_sharding(model: nn.Module) -> Sharded | None:
    """How the model is sharded, if it is."""
    if (sharded := sharded_of(model)) is not None:
        if sharded.lockstep.group is not require_context("A sharded model").group:
            raise ValueError("The model was sharded in a run that has ended. Build it again after init.")
        return sharded
    if name := next((name for name, module in model.named_modules() if sharded_of(module)), None):
        raise ValueError(
            f"Only the model's part {name} is sharded. Call shard last, on the whole model, after any "
            "wrapper such as peft's."
        )
    return None


def check_step(
    model: nn.Module,
    optimizers: Sequence[Any],
    reduction: str,
    shard_optimizer: bool | None,
) -> None:
    for name, is_used in {
        'reduction="ddp"': reduction == "ddp",
        "shard_optimizer=False": shard_optimizer is False,
    }.items():
        if is_used:
            raise ValueError(f"{name} does not work with a sharded model. Drop it, or drop shard.")
    own: set[Tensor] = set(model.parameters())
    for optimizer in optimizers:
        if not any(own.intersection(group["params"]) for group in optimizer.param_groups):
            raise ValueError(
                "The optimizer has none of the sharded model's parameters. Build it after shard."
            )
        if (
            reason := None
            if is_known_to_shard(optimizer)
            else _needs_all(optimizer, is_vouched=bool(shard_optimizer))
        ):
            kind = type(optimizer)
            raise ValueError(
                f"{kind.__module__}.{kind.__name__} would need the whole model on every process, since "
                f"{reason}, and this one is sharded. Use an optimizer that updates each parameter by itself, "
                "such as AdamW, Lion, Adafactor or Muon."
            )


def _needs_all(optimizer: Any, *, is_vouched: bool) -> str | None:
    if len(OptimizerObjects.optimizers_in(optimizer)) > 1 or hasattr(optimizer, "eval"):
        return "it wraps another optimizer or moves the weights between steps"
    return None if is_vouched or updater_of(optimizer) else coupling(optimizer)


def check_divided(optimizers: Optimizers) -> None:
    if not optimizers.sharded:
        raise ValueError(
            "A step hook on the optimizer would need the whole model on every process, and this one is "
            "sharded. Drop it, or vouch with Step(shard_optimizer=True) that it looks at no weight or "
            "gradient."
        )
