"""One host's `samestep launch`: PyTorch's elastic agent, with our rendezvous and our processes."""

import mmap
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)

from samestep.launch.board import Board
from samestep.launch.held import Held
from samestep.launch.ledger import Ledger, say
from samestep.launch.planning import SILENCE_SECONDS, Rules
from samestep.launch.processes import Process, Processes
from samestep.launch.records import Failure, Host
from samestep.launch.rendezvous import Hosts
from samestep.runtime import link
from samestep.runtime.link import Message
from samestep.runtime.stop.signals import STOP_SIGNALS, STOPPED
from samestep.text import printable_lines

# For the other processes to end by themselves: once one has stopped on request, and once one has failed.
_STOPPING_SECONDS, _REPORTING_SECONDS = 60, 30
# For a process that has raised to run its exit handlers.
_EXITING_SECONDS = 2.0
_LOOK_SECONDS = 0.2


class Agent(SimpleElasticAgent):
    def __init__(self, command: Sequence[str], board: Board, host: Host, rules: Rules, run_id: str) -> None:
        self._rules, self._ledger, self._held = rules, Ledger(), Held()
        self._processes = Processes(command, restarts=rules.has_hosts or rules.max_restarts != 0)
        self._hosts = Hosts(board, host, rules, run_id, self._prepare)
        self._unsent: list[int] = []
        self._has_trained = False
        self._leaves_on: str | None = None
        self._interrupts, self._job, self._was_first, self._own_status = 0, "", False, STOPPED
        spec = WorkerSpec(
            "default", host.processes, self._hosts, entrypoint=command[0], monitor_interval=0.001
        )
        super().__init__(spec)

    def serve(self) -> int:
        for number in (*STOP_SIGNALS, signal.SIGUSR2):
            signal.signal(number, self._forward)
        for number in (signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        self.run()
        self._hosts.shutdown()
        plan = self._hosts.plan
        assert plan.status is not None
        is_over = not plan.hosts and plan.job == self._job
        self._ledger.close(plan, speaks=is_over and self._was_first and self._processes.are_linked)
        if is_over and plan.traceback and not self._hosts_own_error:
            print(printable_lines(plan.traceback.rstrip()), file=sys.stderr)
        if plan.expelled == self._hosts.host.id:
            say("the job goes on without this host, whose processes have failed as it joined.")
        if is_over and plan.status not in (0, STOPPED) and plan.events:
            say(f"{printable_lines(plan.events[0])}.")
        return self._own_status if self._leaves_on and plan.status == STOPPED else plan.status

    def _forward(self, number: int, _: object) -> None:
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            self._processes.send_signal(signal.SIGKILL, with_children=True)
            sys.exit(128 + signal.SIGINT)
        self._unsent.append(number)
        if number != signal.SIGUSR2 or not self._rules.has_hosts:
            self._leaves_on = signal.Signals(number).name

    def _prepare(self) -> bool:
        entry = self._hosts.entry
        entry.leaves_on, entry.has_memory = self._leaves_on, bool(self._held)
        entry.has_trained = self._has_trained
        entry.history = self._ledger.state() if self._job else None
        self._unsent.clear()
        self._ledger.look()
        return self._processes.is_ready or self._leaves_on is not None

    def _assign_worker_ranks(self, store: Any, group_rank: int, *_: Any) -> list[Worker]:
        """The plan has them. The stock way would wait for a host that has just been lost."""
        plan = self._hosts.plan
        first, size = sum(host.processes for host in plan.hosts[:group_rank]), plan.processes
        return [
            Worker(at, first + at, first + at, size, size) for at in range(plan.hosts[group_rank].processes)
        ]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        hosts, plan, workers = self._hosts, self._hosts.plan, worker_group.workers
        if plan.job != self._job:
            self._held.drop(None)
        self._job, self._was_first = plan.job, hosts.place == 0
        self._ledger.begin(plan, speaks=self._was_first)
        self._ends_at: float | None = None
        self._errors: dict[Process, Message] = {}
        self._asking: list[Process] = []
        self._looked_at, self._hosts_own_error = 0.0, False
        hosts.entry.was_paused = plan.only_saves
        pause = link.SAVE if plan.only_saves else None
        start = link.Round(plan.job, hosts.number, self._rules.has_hosts, plan.notes, pause, hosts.place or 0)
        self._processes.start([self._variables(worker_group, worker) for worker in workers], start)
        self._unsent = [signal.Signals[self._leaves_on]] if self._leaves_on else []
        return {at: process.pid for at, process in enumerate(self._processes.running)}

    def _variables(self, group: WorkerGroup, worker: Worker) -> dict[str, str]:
        """torchrun's."""
        restarts = self._rules.max_restarts
        variables = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), worker.global_rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), worker.world_size),
            "LOCAL_RANK": worker.local_rank,
            "LOCAL_WORLD_SIZE": len(group.workers),
            "GROUP_RANK": group.group_rank,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "ROLE_NAME": group.spec.role,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_RESTART_COUNT": self._ledger.rounds - 1,
            "TORCHELASTIC_MAX_RESTARTS": sys.maxsize if restarts is None else restarts,
            "TORCHELASTIC_RUN_ID": self._hosts.get_run_id(),
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
        return {name: str(value) for name, value in variables.items()}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Always healthy, since the hosts decide together whether there is another round."""
        hosts, processes = self._hosts, self._processes
        # Until a restart has come to a step, a signal would end it with what only the memory has.
        while self._unsent and (hosts.entry.has_stepped or not self._held):
            processes.send_signal(self._unsent.pop(0))
        for process, message, file in processes.heard(_LOOK_SECONDS):
            self._hear(process, message, file)
        processes.reap()
        is_due = time.monotonic() > self._looked_at + _LOOK_SECONDS
        self._looked_at = time.monotonic() if is_due else self._looked_at
        self._judge(worker_group.workers, looks_for_frozen=is_due)
        if self._rules.has_hosts and (self._asking or hosts.end or is_due):
            self._look()
        self._ledger.look()
        is_over = all(each.code is not None for each in processes.running)
        hosts.entry.is_ready = (
            is_over or hosts.end is not None or time.monotonic() > (self._ends_at or float("inf"))
        )
        return RunResult(WorkerState.HEALTHY)

    def _hear(self, process: Process, message: Message, file: int | None) -> None:
        entry = self._hosts.entry
        match message["kind"]:
            case "step" if process is self._processes.running[0]:
                entry.has_stepped = self._has_trained = True
                self._ledger.stepped(message["step"])
            case "counter" if file is not None:
                process.counter = mmap.mmap(file, 0)
                os.close(file)
            case "resumed":
                self._ledger.resumed(message)
            case "error":
                self._errors[process] = message
            case "note" if self._was_first and process is self._processes.running[0]:
                self._hosts.notes = self._hosts.notes | {message["key"]: message["value"]}
            case "limit":
                entry.limit = min(entry.limit or message["processes"], message["processes"])
                if entry.limit < self._hosts.plan.processes:
                    self._hosts.end_round("limit", self._hosts.host)
            case "keep" if file is not None:
                self._held.keep(message, file)
            case "drop":
                self._held.drop(message["key"], message["but"])
            case "list":
                for facts, held in self._held.of(message["key"]):
                    process.tell(facts, held)
                process.tell({"kind": "end"})
            case "sync":
                process.tell({"kind": "end"})
            case "confirm":
                self._asking.append(process)

    def _judge(self, workers: Sequence[Worker], *, looks_for_frozen: bool = False) -> None:
        hosts, running = self._hosts, self._processes.running
        codes = [process.code for process in running]
        failures = [
            self._failure(worker.global_rank, process)
            for worker, process in zip(workers, running, strict=True)
            if process.code not in (None, 0, STOPPED)
            or process in self._errors
            or (looks_for_frozen and self._is_frozen(process))
        ]
        if STOPPED in codes:
            self._ends_at = self._ends_at or time.monotonic() + _STOPPING_SECONDS
            if None in codes and time.monotonic() < self._ends_at:
                return
        if failures and hosts.entry.failure is None:
            failure = hosts.entry.failure = min(failures, key=lambda each: (each.code > 0, not each.error))
            self._own_status = failure.code if failure.code > 0 else 128 - failure.code
            hosts.entry.outcome, self._hosts_own_error = "failed", failure.error is not None
            hosts.end_round("failed", hosts.host)
        elif hosts.entry.failure is None:
            self._own_status = STOPPED
            hosts.entry.outcome = "stopped" if STOPPED in codes else None if None in codes else "finished"

    def _failure(self, rank: int, process: Process) -> Failure:
        if error := self._errors.get(process):
            return Failure(rank, 1, error["step"], error["error"], error["traceback"])
        return Failure(rank, process.code or -signal.SIGSTOP, process.step)

    def _is_frozen(self, process: Process) -> bool:
        return self._processes.are_linked and process.frozen_for() > SILENCE_SECONDS

    def _look(self) -> None:
        hosts, self._looked_at = self._hosts, time.monotonic()
        asking, hosts.entry.leaves_on = list(self._asking), self._leaves_on
        if hosts.look():
            for process in asking:
                self._asking.remove(process)
                process.tell({"kind": "end"})
        if hosts.is_paused and not hosts.entry.was_paused:
            hosts.entry.was_paused = True
            for process in self._processes.running:
                process.tell({"kind": "pause", "reason": link.JOIN})

    def _stop_workers(self, worker_group: WorkerGroup, *_: Any, **__: Any) -> None:
        (processes := self._processes).reap()
        self._judge(worker_group.workers)  # A death here may be what another host has ended the round for.
        if processes.are_linked:  # A restart must not wait for a process that waits for a lost one.
            for process in processes.running:
                if process not in self._errors:
                    process.send_signal(signal.SIGKILL)
            self._await_exits(_EXITING_SECONDS)
        else:
            processes.send_signal(signal.SIGTERM)
            self._await_exits(_REPORTING_SECONDS)
        has_failed = any(process.code != 0 for process in processes.running)
        processes.send_signal(signal.SIGKILL, with_children=has_failed)
        self._await_exits(_REPORTING_SECONDS)
        for process, message, file in processes.heard(0):
            self._hear(process, message, file)
        processes.running = []

    def _await_exits(self, seconds: float) -> None:
        """A process may take a while to give its device back, which the others must not take for a loss."""
        deadline, self._hosts.entry.is_ready = time.monotonic() + seconds, False
        while time.monotonic() < deadline and any(each.code is None for each in self._processes.running):
            if (
                self._rules.has_hosts
                and time.monotonic() > self._looked_at + _LOOK_SECONDS
                and not self._hosts.is_closed()
            ):
                self._look()
            time.sleep(0.005)
            self._processes.reap()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        if self._processes.running:
            self._stop_workers(self.get_worker_group())
        self._processes.close()
