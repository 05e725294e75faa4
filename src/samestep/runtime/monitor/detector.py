"""One beat: tell the store how this process is, and decide from the answer whether the job can go on."""

import time
from contextlib import suppress

from samestep.runtime.comm.group import Group
from samestep.runtime.log import RankLog
from samestep.runtime.monitor.blame import Diagnoses, Diagnosis
from samestep.runtime.monitor.heartbeat_store import Notices, StoreUnreachable
from samestep.runtime.monitor.peers import Peers
from samestep.runtime.monitor.slowness import Slowness
from samestep.runtime.monitor.status import Status, StatusSampler

# An inquiry reads every process's status twice, this far apart. One whose beat has not moved is silent.
_INQUIRY_SECONDS = 2.0
# The time that the cause of SIGTERM, or of a backend's error, gets to show itself.
_CAUSE_SECONDS = 0.4
# A process that is about to raise the same exception as another may still be waking from its wait.
_WAKING_SECONDS = 1.5
_INSIDE_A_STEP = ("forward", "backward", "exchange", "update")


class FailureDetector:
    def __init__(self, group: Group, peers: Peers, *, agent: bool) -> None:
        self._peers, self._heartbeats = peers, peers.heartbeats
        self._timeout, self._warn_after, self._agent = group.timeout, group.warn_after, agent
        self._diagnoses = Diagnoses(group.members)
        self._slowness = Slowness(group.members[group.rank].host)
        self._log = RankLog(0)  # These messages name their rank themselves.
        self.sampler = StatusSampler(group.rank, group.activity)
        self.own = Status(group.rank)
        self.notices = Notices(None, None, None, Status(0), Status(peers.next_rank))
        # When the backend raised in this process, what, and where.
        self.backend_error: tuple[float, str, list[str]] | None = None
        # Why this process cannot go on, if it has found that itself.
        self.own_fault: Diagnosis | None = None
        self._heard_store = self._heard_next = time.monotonic()
        self._reading: tuple[float, list[Status]] | None = None
        self._warned: object = None
        self._missed_notices = False

    def look(self, terminated_at: float | None) -> Diagnosis | None:
        """The verdict, if there is one."""
        self.own = own = self.sampler.sample()
        own.next_rank_at = self._peers.position(self._peers.next_rank)
        if self.backend_error is not None:
            own.waiting, (_, own.error, own.stack) = own.waiting or "own", self.backend_error
        # Before the store is read, so that a process that said goodbye is not taken for dead.
        next_ended = self._peers.to_next_rank.is_cut()
        store_ended = self._peers.to_store.is_cut()
        reached = not store_ended and self._beat(own)
        if self.notices.verdict is not None:
            return self.notices.verdict
        diagnosis = self.own_fault or self._departure(next_ended and reached, store_ended, terminated_at)
        with suppress(StoreUnreachable):
            diagnosis = diagnosis or self._stall(reached)
            if diagnosis is not None and reached:
                return self._heartbeats.propose_verdict(diagnosis)
        return diagnosis

    def _beat(self, own: Status) -> bool:
        try:
            notices = self._heartbeats.beat(own)
        except StoreUnreachable:
            return False
        self._heard_store = time.monotonic()
        if notices.next_rank.beat != self.notices.next_rank.beat or notices.next_rank.ending:
            self._heard_next = self._heard_store
        self.notices = notices
        if (complaint := self._slowness.observe(own, notices.next_rank)) is not None:
            self._log.warning("%s", complaint)
        return True

    def _departure(
        self, next_ended: bool, store_ended: bool, terminated_at: float | None
    ) -> Diagnosis | None:
        """A process has ended or left, or this one was told to."""
        own, departure, frozen_for = self.own, self.notices.departure, self.sampler.just_frozen_for
        if (next_ended or store_ended) and departure is None and frozen_for > self._timeout:
            return self._diagnoses.silent(own, exact=True)  # The others have given up on this process.
        if departure is not None:
            abrupt = departure.ending == "raised" or departure.phase in _INSIDE_A_STEP
            if (
                self.backend_error is not None
                or (own.waiting == "joint" and own.calls > departure.calls)
                or (abrupt and self.sampler.waited > _WAKING_SECONDS)
                or (departure.ending == "raised" and (next_ended or store_ended) and self._ended(departure))
                or (departure.ending != "left" and terminated_at is not None)
            ):
                return self._diagnoses.gone(departure)
        if next_ended and not self.notices.next_rank.ending:
            status, exact = self._peers.latest(self.notices.next_rank)
            return self._diagnoses.died(status, exact=exact)
        if store_ended and departure is None:
            # A frozen process may have missed rank 0's goodbye, which matters only once it waits.
            self._missed_notices = self._missed_notices or frozen_for > 0
            if own.waiting or not self._missed_notices:
                status, exact = self._peers.latest(self.notices.first_rank)
                word = self._diagnoses.launcher_ended if self._agent else self._diagnoses.died
                return word(status, exact=exact)
        if terminated_at is not None and time.monotonic() - terminated_at > _CAUSE_SECONDS:
            return self._diagnoses.terminated(own)
        return None

    def _ended(self, departure: Status) -> bool:
        """A script may catch an exception and start another run, so only the process's end counts."""
        line = self._peers.to_next_rank if departure.rank == self._peers.next_rank else self._peers.to_store
        return line.is_cut()

    def _stall(self, reached: bool) -> Diagnosis | None:
        """This process has waited long. Each inquiry starts early enough to end when its limit is reached."""
        now, sampler = time.monotonic(), self.sampler
        # Inside DistributedDataParallel no wait shows, but a silent peer does.
        silence = 0.0 if self.notices.departure or self._missed_notices else now - self._heard_next
        stuck = max(sampler.waited, min(sampler.idle, silence))
        overdue = stuck - self._timeout
        if self.backend_error is not None:
            overdue = max(overdue, now - self.backend_error[0] - _CAUSE_SECONDS - _INQUIRY_SECONDS)
        position: list[object] = [self.own.calls, self.own.step]
        warning_due = stuck > self._warn_after - _INQUIRY_SECONDS and self._warned != position
        if stuck < 1 and self.backend_error is None:
            self._reading = None
            return None

        diagnosis = warning = None
        if not reached and self.notices.departure is not None:
            diagnosis = warning = self._diagnoses.gone(self.notices.departure)
        elif not reached:
            if now - self._heard_store > _INQUIRY_SECONDS:
                status, exact = self._peers.latest(self.notices.first_rank)
                diagnosis = warning = self._diagnoses.silent(status, exact=exact)
        elif overdue > -_INQUIRY_SECONDS:
            diagnosis = self._inquire(f"verdict/{self.own.calls}/{overdue // 4}")
        elif warning_due:
            warning = self._warning(position)
        if diagnosis is not None and overdue > 0:
            return diagnosis
        if warning is not None and warning_due and stuck > self._warn_after:
            self._warned = position
            closing = f"Still waiting. The job ends after {self._timeout:g} s of this (init's timeout)."
            self._log.warning("%s", warning.report(self.own, stuck, closing).rstrip())
        return None

    def _warning(self, position: list[object]) -> Diagnosis | None:
        if self.notices.warning is not None and self.notices.warning.about == position:
            return self.notices.warning
        if (warning := self._inquire(f"warning/{position}")) is not None:
            warning.about = position
            self._heartbeats.warn(warning)
        return warning

    def _inquire(self, task: str) -> Diagnosis | None:
        """One volunteer reads every status, for all who wait."""
        if self._reading is None:
            if self._heartbeats.take_task(task):
                self._reading = time.monotonic(), self._heartbeats.everyone()
            return None
        started, earlier = self._reading
        if time.monotonic() - started < _INQUIRY_SECONDS:
            return None
        self._reading = None
        return self._diagnoses.cause_of_wait(earlier, self._heartbeats.everyone(), self.own)
