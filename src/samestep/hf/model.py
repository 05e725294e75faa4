"""The model as a Trainer's passes call it: under autocast, and compiled if it is to be."""

from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch import nn

from samestep.hf.sharding import shard_if_asked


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


def _compiled(model: nn.Module, backend: str) -> Any:
    """As in `mode="graph"`, each shape gets its own graph, and no kernel is chosen by timing."""
    options: Any = {"deterministic": True} if backend == "inductor" else None
    return torch.compile(model, dynamic=False, backend=backend, options=options)
