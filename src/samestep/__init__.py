"""Data-parallel training with the same weights, bit for bit, on any number of processes.

The names below are the public API. Every submodule but `hooks` is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Loaded on first use, so that the command and the data order start without torch.
_HOMES = {
    "Batch": "loading.batch",
    "CheckpointError": "checkpoint.errors",
    "Checkpoints": "checkpoint.checkpoints",
    "Curriculum": "order.curriculum",
    "Hook": "trainer.hook",
    "JobError": "runtime.disagreement",
    "LaunchError": "launchers.placement",
    "Loader": "loading.loader",
    "Loss": "step.loss",
    "Mixture": "order.mixture",
    "Plan": "order.plan",
    "Priority": "trainer.hook",
    "RepeatingLoader": "loading.repeating",
    "Run": "runtime.run",
    "Scaler": "step.scaler",
    "Schedule": "order.schedule",
    "Step": "step.step",
    "StepResult": "step.result",
    "TarShards": "shards.dataset",
    "Throughput": "loading.throughput",
    "TokenWindows": "shards.tokens",
    "Trainer": "trainer.trainer",
    "detect": "launchers.detect",
    "digest": "step.digest",
    "evaluate": "step.evaluate",
    "init": "runtime.start",
    "predict": "trainer.predict",
    "register_hook": "trainer.registry",
    "seed_everything": "runtime.streams",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "hooks":
            return import_module("samestep.hooks")
        if name not in _HOMES:
            raise AttributeError(f"module 'samestep' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"samestep.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
