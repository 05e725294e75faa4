"""Small trainers, and hooks that watch them."""

import os
import signal

import samestep as ss
from samestep.runtime.run import context_of
from samestep.trainer.stages import STAGES
from support.workloads import WORKLOADS, build


def make_trainer(*hooks, workload="mlp", step_options=None, **options):
    """Three steps an epoch, and two batches an evaluation. Call `init` first."""
    step, loader = build(workload, **step_options or {})
    val_loader = ss.Loader(WORKLOADS[workload][1](21), batch_size=16, micro_batches=8)
    return ss.Trainer(
        step, loader, **{"val_loader": val_loader, "hooks": hooks, "progress": False, **options}
    )


class At(ss.Hook):
    """`At(after_train_iter=function)` calls `function(trainer)` in that stage."""

    def __init__(self, priority="normal", **functions):
        self.priority = priority
        vars(self).update(functions)


class Recorder(ss.Hook):
    def __init__(self):
        self.seen = []
        for stage in STAGES:
            setattr(
                self, stage, lambda t, stage=stage: self.seen.append((stage, t.epoch, t.iter, t.inner_iter))
            )


class Scripted(ss.Hook):
    """Gives the n-th evaluation of a run the n-th of these values, as the metric "score"."""

    def __init__(self, *values):
        self.values = values

    def after_val_epoch(self, trainer):
        trainer.metrics["score"] = self.values[trainer.epoch]


def kill_at(step, checkpoints):
    """SIGKILL for every process, once the step's hooks have run and earlier saves are on disk."""

    def kill(trainer):
        if trainer.iter == step:
            checkpoints._checkpoints.wait()
            context_of(trainer.run).group.gather("kill")
            os.kill(os.getpid(), signal.SIGKILL)

    return At("lowest", after_train_iter=kill)
