"""PyTorch's elastic agent for one host, taught that a requested stop is no failure."""

import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException

from samestep.launch.one_host import OneHost
from samestep.launchers.placement import LOOPBACK
from samestep.runtime.join import network
from samestep.runtime.stop.die_with_parent import dying_with_parent
from samestep.runtime.stop.signals import STOP_SIGNALS, STOPPED

# For the other processes to end by themselves, once one has stopped on request.
_GRACE_SECONDS = 60


def launch(arguments: Sequence[str], processes: int, max_restarts: int) -> int:
    """Run Python with `arguments` on each process. Returns the exit status."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # On the signals that it handles, the agent kills its processes after 30 s, even in the middle of a save.
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGHUP,SIGQUIT"
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic"):  # Each has a level of its own.
            logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ.update(network.choose_interfaces(LOOPBACK))  # For a script that makes its own process group.
    program, *rest = dying_with_parent(sys.executable, "-u", *arguments)
    spec = WorkerSpec(
        role="default",
        local_world_size=processes,
        rdzv_handler=OneHost(),
        entrypoint=program,
        args=tuple(argument.replace("$", "$$") for argument in rest),  # The agent expands `$` macros.
        max_restarts=max_restarts,
        local_addr=LOOPBACK,
    )
    with tempfile.TemporaryDirectory(prefix="samestep-launch-") as logs:
        agent = _Agent(spec, DefaultLogsSpecs(log_dir=logs))
        for number in (*STOP_SIGNALS, signal.SIGUSR2):
            signal.signal(number, agent.forward)
        try:
            agent.run()
        except SignalException as error:
            return 128 + error.sigval
    return agent.status


class _Agent(LocalElasticAgent):
    def __init__(self, spec: WorkerSpec, logs: DefaultLogsSpecs) -> None:
        super().__init__(spec, logs)
        self.status = 0
        self._unsent: list[int] = []
        self._stopping, self._interrupts = False, 0
        self._grace_ends: float | None = None

    def forward(self, number: int, _: object) -> None:
        self._interrupts += number == signal.SIGINT
        self._unsent.append(signal.SIGKILL if self._interrupts > 1 else number)
        self._stopping = True

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        context: Any = self._pcontext
        processes = [handler.proc for handler in context.subprocess_handlers.values()]
        while self._unsent:
            number = self._unsent.pop(0)
            for process in processes:
                with suppress(ProcessLookupError):
                    process.send_signal(number)
        # Taken before the agent ends the survivors, which would hide who failed first.
        codes = [process.poll() for process in processes]
        if STOPPED in codes:
            self._stopping = True
            self._grace_ends = self._grace_ends or time.monotonic() + _GRACE_SECONDS
            if None in codes and time.monotonic() < self._grace_ends:
                return RunResult(WorkerState.HEALTHY)
        if None in codes and not any(codes):
            return RunResult(WorkerState.HEALTHY)
        result: RunResult = super()._monitor_workers(worker_group)
        if self._stopping:
            self._remaining_restarts = 0
        self._conclude(codes)
        return result

    def _conclude(self, codes: list[int | None]) -> None:
        failures = [(code, rank) for rank, code in enumerate(codes) if code and code != STOPPED]
        if self._interrupts > 1:
            self.status = 128 + signal.SIGINT
            return
        if not failures:
            self.status = STOPPED if STOPPED in codes else 0
            return
        code, rank = min(failures)  # A death by a signal is likelier the cause than an exit with an error.
        self.status = code if code > 0 else 128 - code
        fate = f"exited with status {code}" if code > 0 else f"was ended by signal {-code}"
        left = self._remaining_restarts
        then = f" Restarting ({left - 1} more allowed)." if left else ""
        print(f"samestep launch: rank {rank} {fate}.{then}", file=sys.stderr, flush=True)
