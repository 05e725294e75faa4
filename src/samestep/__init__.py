"""Data-parallel training with the same weights, bit for bit, on any number of processes.

The names below are the public API. Every submodule is private, but `hooks`, `hf`, `lightning` and
`accelerate`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Loaded on first use, so that the command and the data order start without torch.
_HOMES = {
    "Batch": "loading.batch",
    "BatchLoss": "step.losses.batch_loss",
    "CheckpointError": "errors",
    "Checkpoints": "checkpoint.checkpoints",
    "Curriculum": "order.curriculum",
    "Hook": "trainer.hook",
    "JobError": "runtime.comm.errors",
    "LaunchError": "launchers.placement",
    "Loader": "loading.loader",
    "Loss": "step.losses.loss",
    "MismatchError": "diagnose.checks.recheck",
    "Mixture": "order.mixture",
    "Packed": "loading.sources.packed",
    "Plan": "order.plan",
    "Priority": "trainer.hook",
    "PromiseError": "runtime.promise",
    "PromiseWarning": "runtime.promise",
    "RepeatingLoader": "loading.repeating",
    "Run": "runtime.run",
    "Scaler": "scaler.scaler",
    "Schedule": "order.schedule",
    "SplitStream": "loading.sources.split",
    "Step": "step.step",
    "StepResult": "step.losses.result",
    "TarShards": "shards.dataset",
    "Throughput": "loading.throughput",
    "TokenWindows": "shards.tokens",
    "Trainer": "trainer.trainer",
    "detect": "launchers.detect",
    "digest": "step.digest",
    "evaluate": "step.evaluate",
    "gathered": "step.gathered",
    "import_checkpoint": "checkpoint.convert.importing",
    "init": "runtime.start",
    "predict": "step.predict",
    "register_hook": "trainer.registry",
    "seed_everything": "runtime.rng.seeding",
    "shard": "step.shard",
    "spawn": "launch.spawn",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from samestep import hooks as hooks
    from samestep.checkpoint.checkpoints import Checkpoints as Checkpoints
    from samestep.checkpoint.convert.importing import import_checkpoint as import_checkpoint
    from samestep.diagnose.checks.recheck import MismatchError as MismatchError
    from samestep.errors import CheckpointError as CheckpointError
    from samestep.launch.spawn import spawn as spawn
    from samestep.launchers.detect import detect as detect
    from samestep.launchers.placement import LaunchError as LaunchError
    from samestep.loading.batch import Batch as Batch
    from samestep.loading.loader import Loader as Loader
    from samestep.loading.repeating import RepeatingLoader as RepeatingLoader
    from samestep.loading.sources.packed import Packed as Packed
    from samestep.loading.sources.split import SplitStream as SplitStream
    from samestep.loading.throughput import Throughput as Throughput
    from samestep.order.curriculum import Curriculum as Curriculum
    from samestep.order.mixture import Mixture as Mixture
    from samestep.order.plan import Plan as Plan
    from samestep.order.schedule import Schedule as Schedule
    from samestep.runtime.comm.errors import JobError as JobError
    from samestep.runtime.promise import PromiseError as PromiseError
    from samestep.runtime.promise import PromiseWarning as PromiseWarning
    from samestep.runtime.rng.seeding import seed_everything as seed_everything
    from samestep.runtime.run import Run as Run
    from samestep.runtime.start import init as init
    from samestep.scaler.scaler import Scaler as Scaler
    from samestep.shards.dataset import TarShards as TarShards
    from samestep.shards.tokens import TokenWindows as TokenWindows
    from samestep.step.digest import digest as digest
    from samestep.step.evaluate import evaluate as evaluate
    from samestep.step.gathered import gathered as gathered
    from samestep.step.losses.batch_loss import BatchLoss as BatchLoss
    from samestep.step.losses.loss import Loss as Loss
    from samestep.step.losses.result import StepResult as StepResult
    from samestep.step.predict import predict as predict
    from samestep.step.shard import shard as shard
    from samestep.step.step import Step as Step
    from samestep.trainer.hook import Hook as Hook
    from samestep.trainer.hook import Priority as Priority
    from samestep.trainer.registry import register_hook as register_hook
    from samestep.trainer.trainer import Trainer as Trainer
else:

    def __getattr__(name: str) -> Any:
        if name in ("hooks", "hf", "lightning", "accelerate"):
            return import_module(f"samestep.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'samestep' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"samestep.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
