"""The hooks that come with samestep, for `Trainer(hooks=[...])`."""

from samestep.trainer.builtin.by_metric import EarlyStopHook, PlateauLrSchedulerHook
from samestep.trainer.builtin.checkpoint import BestCkptSaverHook, CheckpointHook
from samestep.trainer.builtin.console import TextLoggerHook
from samestep.trainer.builtin.ddp import DDPHook
from samestep.trainer.builtin.ema import EMAHook
from samestep.trainer.builtin.evaluation import EvaluationHook
from samestep.trainer.builtin.logs import JsonLinesHook, TensorboardHook
from samestep.trainer.builtin.timing import IterTimerHook, ProfilerHook
from samestep.trainer.builtin.trackers import MLflowHook, WandbHook

__all__ = [
    "BestCkptSaverHook",
    "CheckpointHook",
    "DDPHook",
    "EMAHook",
    "EarlyStopHook",
    "EvaluationHook",
    "IterTimerHook",
    "JsonLinesHook",
    "MLflowHook",
    "PlateauLrSchedulerHook",
    "ProfilerHook",
    "TensorboardHook",
    "TextLoggerHook",
    "WandbHook",
]
