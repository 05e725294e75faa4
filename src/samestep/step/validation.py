"""What `Step` refuses before it trains, and what processes must have in common."""

import inspect
from collections.abc import Mapping, Sequence
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

from samestep.arguments import suggest
from samestep.scaler.scaler import Scaler
from samestep.step.dtensors import is_sharded
from samestep.step.losses.batch_loss import BatchLoss
from samestep.step.optim.optimizers import Optimizers
from samestep.step.optim.schedulers import needs_metric
from samestep.step.sharding.model import sharded_of

_OPTIONS = (
    "scheduler",
    "clip_norm",
    "precision",
    "scaler",
    "max_skips",
    "shard_optimizer",
    "reduction",
    "recheck_every",
)


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def check_model(model: object, reduction: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Step needs an nn.Module as its model, not {type(model).__name__}.")
    for name, module in model.named_modules():
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            raise TypeError(
                f"The model is wrapped in {type(module).__name__}, but Step sums gradients itself. Pass the "
                'bare model, with reduction="ddp" if you need DDP.'
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"{name or 'The model'} has max_norm, which rewrites the rows that each process happens to "
                "see. Drop it, and call weight.renorm_(2, 0, max_norm) under no_grad after each step."
            )
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"{name} has no values yet. Run one forward pass through a lazy module, and shard or load "
                "a model on the meta device, before you build Step."
            )
        if is_sharded(tensor) and not any(map(sharded_of, model.modules())):
            raise ValueError(
                f"{name} is a DTensor that samestep.shard did not make. Call shard in place of fully_shard, "
                "and give Step the model that it got. With tensor parallelism, keep your own loop, and use "
                "samestep's Loader and Scaler in it."
            )


def check_optimizers(optimizers: Sequence[object]) -> None:
    if not optimizers:
        raise ValueError("Step needs an optimizer, or a list of them.")
    for optimizer in optimizers:
        kind = type(optimizer)
        if not isinstance(optimizer, optim.Optimizer):
            raise TypeError(f"Step needs a torch.optim.Optimizer, or a list of them, not {kind.__name__}.")
        closure = inspect.signature(kind.step).parameters.get("closure")  # type: ignore[attr-defined]
        if closure is not None and closure.default is closure.empty:
            raise ValueError(
                f"{kind.__name__} needs a closure that evaluates the loss again, and Step evaluates it once. "
                "Use an optimizer that needs none, such as AdamW or SGD."
            )
        if kind.__name__ == "ZeroRedundancyOptimizer":
            raise ValueError("Step shards optimizer state itself. Pass the plain optimizer, such as AdamW.")


def check_schedulers(schedulers: Sequence[object]) -> None:
    for scheduler in schedulers:
        if needs_metric(scheduler):
            raise ValueError(
                f"{type(scheduler).__name__} needs a metric, but Step advances its scheduler after every "
                "update. Call its step yourself after evaluating, and list it in Checkpoints."
            )
        if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
            raise TypeError(
                f"A scheduler needs step, state_dict and load_state_dict, which {type(scheduler).__name__} "
                "lacks. Wrap a function in torch.optim.lr_scheduler.LambdaLR."
            )


def model_shape(model: nn.Module) -> dict[str, str]:
    """Leaves out non-persistent buffers, which may be caches."""
    tensors = model.state_dict(keep_vars=True)
    return {
        f"the model's {name}": f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"
        for name, tensor in chain(model.named_parameters(), model.named_buffers())
        if name in tensors
    }


def check_clip_norm(clip_norm: Any) -> None:
    if not isinstance(clip_norm, Real | torch.Tensor | None):
        raise TypeError(f"clip_norm must be a number, not {clip_norm!r}. Pass None for no clipping.")
    if clip_norm is not None and not float(clip_norm) > 0:
        raise ValueError(f"clip_norm must be positive, not {clip_norm!r}. Pass None for no clipping.")


def check_options(
    loss_fn: object,
    clip_norm: float | None,
    recheck_every: int | None,
    reduction: str,
    ddp_options: Mapping[str, Any],
) -> None:
    is_function = callable(loss_fn) and not isinstance(loss_fn, nn.modules.loss._Loss)
    if not (is_function or isinstance(loss_fn, BatchLoss | None)):
        raise TypeError(
            "loss_fn must be a function of (model, micro_batch) that runs the model, not "
            f"{type(loss_fn).__name__}."
        )
    if reduction == "ddp":
        check_fits_ddp(loss_fn, recheck_every)
    check_clip_norm(clip_norm)
    for name in ddp_options:
        if name not in inspect.signature(DistributedDataParallel).parameters:
            raise TypeError(f"Step has no argument {name!r}. {suggest(name, _OPTIONS)}")
        if reduction != "ddp":
            raise TypeError(
                f'{name} is an option of reduction="ddp". The exact reduction needs none: drop it.'
            )


def check_fits_ddp(loss_fn: object, recheck_every: int | None) -> None:
    if loss_fn is None:
        raise ValueError(
            'reduction="ddp" runs the wrapped model, which only loss_fn is given, so it cannot serve a loop '
            "over step.micro_batches. Pass loss_fn and call step(batch), or drop reduction."
        )
    if isinstance(loss_fn, BatchLoss) or recheck_every is not None:
        name = "BatchLoss" if recheck_every is None else "recheck_every"
        raise ValueError(f'{name} needs the exact reduction. Drop reduction="ddp".')


def choose_scaler(scaler: object, precision: str) -> Any:
    if scaler is None and precision != "fp16":
        return None
    if scaler is not None and not isinstance(scaler, Scaler):
        raise TypeError(
            f"scaler must be a samestep.Scaler, not {type(scaler).__name__}. It loads GradScaler's state."
        )
    return scaler or Scaler()


def trained_parameters(optimizers: Optimizers) -> dict[str, object]:
    if not optimizers.pieces:
        raise ValueError("No parameter of the optimizer has requires_grad=True, so nothing would train.")
    return {
        f"the training of {piece.key(optimizers.names[piece.parameter])}": f"by rank {piece.owner}"
        for piece in optimizers.pieces
    }
