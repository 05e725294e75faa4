"""The heartbeat's thread, and how a process ends when its job has failed."""

import re
import socket
import threading
import time
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from samestep.runtime.comm.errors import JobError
from samestep.runtime.comm.group import Group
from samestep.runtime.link import current_link
from samestep.runtime.monitor.blame import Diagnosis
from samestep.runtime.monitor.detector import FailureDetector
from samestep.runtime.monitor.exits import die_of_sigterm, die_within, exit_now, write_report
from samestep.runtime.monitor.heartbeat_store import StoreUnreachable
from samestep.runtime.monitor.peers import Peers
from samestep.runtime.monitor.status import Status, describe_error
from samestep.runtime.monitor.wakeup import Wakeup

_BEAT_SECONDS = 0.5
# The most that a process stays for the others to hear of its leaving, and of a verdict.
_GOODBYE_SECONDS = 4.0
_VERDICT_SECONDS = 1.0
# Enough to tell the store of an exception, in case the script catches it and ends with `os._exit`.
_HEAD_START_SECONDS = 0.1
# The time that the script's `finally` blocks get after a verdict.
_CLEANUP_SECONDS = 1.5
# gloo raises a plain RuntimeError, which starts with the source file or says this.
_PEER_FAILED = re.compile(r"gloo/transport/|timeout caused pair closure")

# After an exception, the others take the closing of these for the end of this process.
_kept_open: list[tuple[socket.socket, dist.Store]] = []


class Monitor:
    """Building it is a joint call. Nothing here runs on the step's path."""

    def __init__(self, group: Group, store: dist.Store, address: str, *, agent: bool) -> None:
        self._group, self._store = group, store
        self._peers = Peers(group, store, address)
        self._detector = FailureDetector(group, self._peers, agent=agent)
        self._leaving = self._failed = self._informed = False
        self._wakeup = Wakeup(self._on_sigterm)
        self._thread = threading.Thread(target=self._watch, name="samestep-heartbeat", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._failed:
            raise SystemExit(1) from None
        if not self._thread.is_alive() and not self._leaving:
            raise JobError("samestep's heartbeat has crashed, so nothing would end this wait.")

    def explain(self, error: BaseException) -> None:
        """The backend raised, which is another process's doing. Find out whose, report it and exit."""
        if self._detector.backend_error is None:
            self._detector.backend_error = time.monotonic(), *describe_error(error)
            self._wakeup.wake()
        self._await_verdict()

    def end_job(self, lines: list[str]) -> None:
        """This process cannot go on. Every process prints why, and exits."""
        self._detector.own_fault = Diagnosis("stalled", [self._group.rank], lines)
        self._wakeup.wake()

    def leave(self, error: BaseException | None, *, at_exit: bool = False) -> bool:
        """Tell the others that this process is leaving, and why. False if the job has failed."""
        if isinstance(error, RuntimeError) and _PEER_FAILED.search(str(error)):
            self.explain(error)  # From the script's own collective, or from DistributedDataParallel.
        elif isinstance(error, Exception):
            time.sleep(0.1)  # It may follow from a death, which the thread is about to notice.
        self._leaving = True
        self._wakeup.wake()
        while self._thread.is_alive() and not self._failed:
            self._thread.join(0.05)
        if self._failed:
            if error is None:
                self.check()
            return False
        self._wakeup.uninstall()
        if self._wakeup.terminated_at is not None:
            die_of_sigterm()
        self._wakeup.close()
        status = self._last_status(error)
        if status.ending == "raised":
            for port, _ in _kept_open:
                port.close()
            _kept_open[:] = [(self._peers.port, self._store)]
        if status.ending == "raised" and not at_exit:
            # The traceback comes first. Python waits for this thread once it has printed it.
            goodbye = threading.Thread(
                target=self._say_goodbye, args=(status,), name="samestep-goodbye", daemon=False
            )
            goodbye.start()
            goodbye.join(_HEAD_START_SECONDS)
        else:
            self._say_goodbye(status)
        return True

    def _last_status(self, error: BaseException | None) -> Status:
        status = self._detector.sampler.sample()
        status.ending, status.stack = "left", []
        if error is not None:
            status.error, status.stack = describe_error(error)
            status.ending = (
                ("exited" if error.code else "left") if isinstance(error, SystemExit) else "raised"
            )
        return status

    def _say_goodbye(self, status: Status) -> None:
        if not self._peers.to_store.is_cut():
            with suppress(StoreUnreachable):
                self._peers.heartbeats.depart(status, _GOODBYE_SECONDS)
                self._acknowledge()
                # The store may end with rank 0, and a launcher ends the others after an exception.
                if status.rank == 0 or status.ending == "raised":
                    self._await_count("informed", self._group.size, _GOODBYE_SECONDS)
        if status.ending != "raised":
            self._peers.port.close()
        self._peers.close()

    def _on_sigterm(self) -> None:
        if not self._failed:  # Otherwise this process is already on its way out.
            self._await_verdict()
            die_of_sigterm()

    def _await_verdict(self) -> None:
        while self._thread.is_alive():
            self.check()
            time.sleep(0.02)

    def _watch(self) -> None:
        wakeup, detector, peers = self._wakeup, self._detector, self._peers
        while not self._leaving:
            if (verdict := detector.look(wakeup.terminated_at)) is not None:
                self._end(verdict)
            if detector.notices.departure is not None and not peers.to_store.is_cut():
                with suppress(StoreUnreachable):
                    self._acknowledge()
            urgent = wakeup.terminated_at or detector.backend_error or detector.notices.departure
            wakeup.sleep(0.1 if urgent else _BEAT_SECONDS, (peers.to_store.socket, peers.to_next_rank.socket))

    def _acknowledge(self) -> None:
        if not self._informed:
            self._informed = True
            self._peers.heartbeats.count("informed", 1)

    def _await_count(self, name: str, target: int, seconds: float) -> None:
        started = time.monotonic()
        while (waited := time.monotonic() - started) < seconds and not self._peers.to_store.is_cut():
            if self._peers.heartbeats.count(name, 0) >= target:
                return
            time.sleep(0.002 + waited / 10)

    def _let_others_report(self, verdict: Diagnosis) -> None:
        """A launcher kills the rest when one process exits."""
        if not self._peers.to_store.is_cut():
            self._peers.heartbeats.propose_verdict(verdict)
            self._peers.heartbeats.count("reported", self._group.rank not in verdict.ranks)
            self._acknowledge()
            self._await_count("reported", self._group.size - len(verdict.ranks), _VERDICT_SECONDS)

    def _end(self, verdict: Diagnosis) -> NoReturn:
        own, sampler = self._detector.own, self._detector.sampler
        told_to_end = verdict.kind == "terminated" and self._wakeup.terminated_at is not None
        die_within(7)
        if current_link() is None and not told_to_end:
            write_report(verdict.report(own, sampler.waited, "The job ends."))
        elif not told_to_end and verdict.kind not in ("died", "terminated"):  # The launcher tells of those.
            write_report(verdict.report(own, sampler.waited, "The processes end."))
        silent = verdict.ranks if verdict.kind == "silent" else []
        try:
            self._let_others_report(verdict)
        except StoreUnreachable:
            # Each process reaches this verdict alone. If the store's host wakes, it must find it there.
            time.sleep(_VERDICT_SECONDS)
            self._peers.end(silent)
            time.sleep(0.2)
            with suppress(StoreUnreachable):
                self._let_others_report(verdict)
        self._peers.end(silent)
        if told_to_end:
            die_of_sigterm()
        self._failed = True
        time.sleep(_CLEANUP_SECONDS)
        exit_now()
