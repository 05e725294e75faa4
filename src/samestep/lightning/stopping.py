"""SIGTERM and SLURM's requeue signal. Lightning would act inside the handler, in the middle of a step."""

import logging
import signal
from contextlib import ExitStack
from typing import Any

from samestep.lightning.library import part, pl
from samestep.overrides import overriding
from samestep.runtime.monitor.deadlines import enforcing
from samestep.runtime.run import Context
from samestep.runtime.stop import signals

_log = logging.getLogger("samestep")


class Stopping:
    """Build it before Lightning installs its handlers."""

    def __init__(self, context: Context, trainer: Any) -> None:
        self._context, self._trainer, self._group = context, trainer, context.group
        cluster = trainer.strategy.cluster_environment
        requeues = isinstance(cluster, part("plugins.environments").SLURMEnvironment) and cluster.auto_requeue
        self._numbers = [signal.SIGTERM, *([cluster.requeue_signal] if requeues else [])]
        self._scripts = {number: signal.getsignal(number) for number in self._numbers}
        self._lightnings: dict[str, Any] = {}
        self._request: signals.StopRequest | None = None

    def listen(self, cleanup: ExitStack) -> None:
        for number, handler in self._scripts.items() if signals.on_main_thread() else ():
            if (theirs := signal.signal(number, handler or signal.SIG_DFL)) is not handler:
                self._lightnings[signal.Signals(number).name] = theirs
        self._request = cleanup.enter_context(signals.stop_requests(self._numbers, self._group.alert))
        cleanup.enter_context(enforcing(self._request, self._group))
        self._alerts = -1

    def look(self) -> None:
        """Where a run can be resumed, and all processes have come through the same joint call."""
        if self._request is None or self._group.alerts == self._alerts:
            return
        self._alerts = self._group.alerts
        received = sorted(filter(None, self._group.gather("a stop", self._request.signal)))
        if not received:
            return
        name = next((each for each in received if each != "SIGTERM"), "SIGTERM")
        if name != "SIGTERM" and name in self._lightnings:
            self._lightnings[name](signal.Signals[name], None)  # It saves, and has SLURM queue the job again.
        else:
            path = self.save()
            if self._context.run.is_main:
                _log.warning(
                    "samestep: stopping on %s. Step %d is saved in %s.", name, self._trainer.global_step, path
                )
        raise self._request.held or signals.Stopped

    def save(self) -> str:
        """Where ckpt_path="last" finds it, or else "hpc"."""
        trainer = self._trainer
        savers = [
            each for each in trainer.checkpoint_callbacks if isinstance(each, pl.callbacks.ModelCheckpoint)
        ]
        if not savers:
            path = self._context.run.broadcast(
                trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)
            )
            trainer.save_checkpoint(path, weights_only=False)
            return str(path)
        saver = next((each for each in savers if each.save_last), savers[0])
        with overriding(saver, save_last=True, save_weights_only=False):
            saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
        return str(saver.last_model_path)
