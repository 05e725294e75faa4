"""Settings, callbacks and hooks under which the promise cannot be kept."""

from collections.abc import Iterable
from typing import Any

from samestep.lightning.library import part, pl

_has_argument = part("utilities.signature_utils").is_param_in_hook_signature
_PRECISIONS = ("DeepSpeedPrecision", "FSDPPrecision", "TransformerEnginePrecision", "XLAPrecision")


def check(trainer: Any) -> None:
    for callback in trainer.callbacks:
        if isinstance(callback, pl.callbacks.BatchSizeFinder):
            raise ValueError(
                "BatchSizeFinder makes the batch follow the hardware. Run it under another strategy, and "
                "give the DataLoader the size that it finds."
            )
        if isinstance(callback, pl.callbacks.LearningRateFinder):
            raise ValueError(
                "LearningRateFinder trains and goes back inside one fit, which SamestepStrategy cannot "
                "follow. Run it under another strategy, and give the optimizer the rate that it finds."
            )
    if (precision := type(trainer.precision_plugin).__name__) in _PRECISIONS:
        raise ValueError(f"{precision} keeps state that follows the processes. Use precision='bf16-mixed'.")
    if trainer.state.fn == "fit" and trainer._val_check_time_interval is not None:
        raise ValueError(
            "A val_check_interval in time lets the hardware decide when EarlyStopping and schedulers see a "
            "metric, and processes may disagree on it. Give it in batches."
        )
    for name in ("training_step", "validation_step", "test_step", "predict_step"):
        step = getattr(trainer.lightning_module, name)
        if callable(step) and _has_argument(step, "dataloader_iter", explicit=True):
            raise ValueError(
                f"{name} takes dataloader_iter, and SamestepStrategy must deal out the batches itself. Have "
                "it take `batch`."
            )


def check_optimizers(optimizers: Iterable[Any]) -> None:
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        if hasattr(optimizer, "fused_backward") or hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(
                f"{kind} does its own part of the sum or of the exchange, which SamestepStrategy does "
                "itself. Use a plain optimizer, such as AdamW."
            )


def check_backward(trainer: Any) -> None:
    if not trainer.lightning_module.automatic_optimization:
        raise RuntimeError(
            "manual_backward was called outside training_step, where no micro-batch runs. Move it there."
        )
