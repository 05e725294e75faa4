"""The model as a Trainer's passes call it: under autocast, and compiled if it is to be."""

from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch import nn

from samestep.hf.sharding import shard_if_asked
from samestep.step.sharding.model import sharded_of


def take_over(accelerator: Any) -> None:
    """samestep scales the loss and compiles, and unlike accelerate runs fp16 on a CPU too."""
    accelerator.scaler = None
    accelerator.native_amp |= accelerator.mixed_precision == "fp16"
    accelerator.state.dynamo_plugin.backend = DynamoBackend.NO


def prepare(trainer: Any) -> Any:
    """As in the stock Trainer, autocast covers the model's forward alone, whose outputs become fp32."""
    model, args, accelerator = trainer.model, trainer.args, trainer.accelerator
    if trainer.is_model_parallel:
        raise ValueError("samestep.hf keeps a model on its process's device. Load it without a device_map.")
    shard_if_asked(model, args)
    if accelerator.native_amp:
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    return _compiled(model, args.torch_compile_backend) if args.torch_compile else model


def all_that_trains(trainer: Any) -> nn.Module:
    """The model, or with a loss that has parameters of its own, a module that holds both."""
    known = set(trainer.model.parameters())
    others = [p for group in trainer.optimizer.param_groups for p in group["params"] if p not in known]
    if not others:
        return trainer.model  # type: ignore[no-any-return]
    if sharded_of(trainer.model) is not None:
        raise ValueError(
            f"The optimizer has a parameter of shape {tuple(others[0].shape)} that the sharded model lacks. "
            "Make it one of the model's, build the optimizer after the model is sharded, or drop fsdp."
        )
    if known.isdisjoint(p for group in trainer.optimizer.param_groups for p in group["params"]) and any(
        p.requires_grad for p in known
    ):
        raise ValueError("The optimizer has none of the model's parameters. Build it on the Trainer's model.")
    if not all(isinstance(parameter, nn.Parameter) for parameter in others):
        raise TypeError("The optimizer has a plain tensor that is not the model's. Make it an nn.Parameter.")
    return nn.ModuleDict({"model": trainer.model, "others": nn.ParameterList(others)})


def _compiled(model: nn.Module, backend: str) -> Any:
    """As in `mode="graph"`, each shape gets its own graph, and no kernel is chosen by timing."""
    options: Any = {"deterministic": True} if backend == "inductor" else None
    return torch.compile(model, dynamic=False, backend=backend, options=options)
