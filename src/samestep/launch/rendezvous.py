"""How launchers find each other, notice that one has gone, and agree on the next round.

While a round runs, each host pings the next and looks for the round's end, whatever their number. Then the
first host that all reach reads every entry, and offers a plan. The first plan on the board holds.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from samestep.launch.board import Board, Unreachable
from samestep.launch.ledger import counted, say
from samestep.launch.pings import Pings
from samestep.launch.planning import SILENCE_SECONDS, Rules, has_room, next_plan
from samestep.launch.records import End, Entry, Host, Plan
from samestep.launchers.placement import LaunchError
from samestep.runtime.join.rendezvous import serve_store
from samestep.runtime.monitor.status import Stopwatch
from samestep.runtime.stop.signals import STOPPED

# Once a round has ended: for the host that was blamed to speak, and for a host to answer a ping.
_BRIEF_SECONDS = 1.0
# At a job's start, for more hosts to come.
_LAST_CALL_SECONDS = 2.0
# For a board that does not answer, as torchrun waits.
_BOARD_SECONDS = 600
# For a host that leaves to see the others go on, and for the store's host to see them go.
_LINGER_SECONDS = 10.0
_LOOK_SECONDS = 0.05
_BEAT_SECONDS = 0.25
_STORE_SECONDS = 600


class Hosts(RendezvousHandler):
    """
    Attributes:
        entry: This host's, which the agent keeps up to date.
        number: Of the round, and `plan` is that round's.
        end: Why its processes must be killed, if they must.
        is_paused: A host waits to join.
        notes: Rank 0's in this round. They stand on the board by themselves, to outlast its host.
    """

    end: End | None
    is_paused: bool
    notes: dict[str, Any]

    def __init__(
        self, board: Board, host: Host, rules: Rules, run_id: str, prepare: Callable[[], bool]
    ) -> None:
        """`prepare` is called between rounds, and says whether this host's processes can start."""
        self._board, self.host, self._rules, self._run_id, self._prepare = board, host, rules, run_id, prepare
        self._pings, self._identity = Pings(), None
        self._stores: list[dist.TCPStore] = []
        self.entry = Entry(host)
        self._enter(0, Plan())

    @property
    def place(self) -> int | None:
        return self.plan.place_of(self.host)

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        """Returns once this host has a part in a round."""
        self._stores = [*self._stores[-1:], serve_store(self.host.address, _STORE_SECONDS)]
        silence, leaving, number, has_warned = Stopwatch(), Stopwatch(), self.number, False
        while self.number == number or (self.place is None and self.plan.status is None):
            self.entry.is_ready, self.entry.store = self._prepare(), self._stores[-1].port
            is_due = self.place is None or leaving.read(self.entry.leaves_on) > _LINGER_SECONDS
            if self.plan.expelled == self.host.id:
                self.plan.status = 1
            if self.is_closed() or (self.entry.leaves_on and is_due):
                break
            try:
                number = self._meet(number)
                silence, has_warned = Stopwatch(), False
            except Unreachable as error:
                waited = silence.read()
                if waited > _LINGER_SECONDS and self.entry.outcome == "finished":
                    self.plan.status = 0
                if waited > _BOARD_SECONDS:
                    raise LaunchError(
                        f"{self._board.name} has not answered for {waited:.0f} s: {error}."
                    ) from None
                if waited > 2 * SILENCE_SECONDS and not has_warned:
                    has_warned = True
                    say(f"{self._board.name} does not answer ({error}). Waiting up to {_BOARD_SECONDS} s.")
            time.sleep(_BEAT_SECONDS if self._said else _LOOK_SECONDS * self._rules.has_hosts + 0.002)
        if self.is_closed() or self.number == number or (place := self.place) is None:
            if not self.is_closed():
                self.set_closed()
            raise RendezvousGracefulExitError
        leader = RendezvousStoreInfo(self.plan.hosts[0].address, self.plan.store)
        return RendezvousInfo(self._stores[-1], place, len(self.plan.hosts), leader)

    def look(self) -> bool:
        """While this host's processes run. Returns whether the board shows that the round goes on."""
        self._watch_next()
        try:
            self._exchange()
            self.is_paused = self.is_paused or self._board.get(self._key("pause")) is not None
        except Unreachable as error:
            self._say(
                f"{self._board.name} does not answer ({error}). Saves and changes of hosts may wait for it."
            )
            return False
        return self.end is None

    def end_round(self, kind: str, host: Host, words: str = "") -> None:
        self.end = self.end or End(kind, host.id, words)

    def num_nodes_waiting(self) -> int:
        """The agent restarts on any, so it hears of one only when its processes have ended."""
        return int(self.entry.is_ready)

    def get_backend(self) -> str:
        return "samestep"

    def get_run_id(self) -> str:
        return self._run_id

    def is_closed(self) -> bool:
        return self.plan.status is not None

    def set_closed(self) -> None:
        self.plan.status = STOPPED

    def shutdown(self) -> bool:
        """The store ends with its host, which first lets the others read their last plan."""
        with suppress(Unreachable):
            self._board.delete(self._key(f"hosts/{self.host.id}"))
            folder, waited = f"{self.number - 1}/hosts", Stopwatch()
            while self._board.server is not None and waited.read() < SILENCE_SECONDS:
                if not any(self._board.get(f"{folder}/{name}") for name in self._board.names(folder)):
                    break
                time.sleep(_LOOK_SECONDS)
        return True

    def _enter(self, number: int, plan: Plan) -> None:
        self.number, self.plan, self.entry = (
            number,
            plan,
            Entry(self.host, leaves_on=self.entry.leaves_on, serves=self._board.server is not None),
        )
        self.end, self.notes, self._noted = None, {}, dict[str, Any]()
        self.is_paused = self._has_told_end = False
        self._written: tuple[float, Entry | None] = 0.0, None
        self._beats: dict[str, Stopwatch] = {}
        self._arrivals, self._said = Stopwatch(), ""
        self._pings.keep(())

    def _meet(self, number: int) -> int:
        """One look between rounds. Returns the round that counts as over."""
        if (identity := self._board.get("identity")) is None or identity != self._identity:
            return self._arrive()
        if (following := self._board.get(self._key("next"))) is not None:
            self._board.delete(self._key(f"hosts/{self.host.id}"))
            self._board.put("latest", self.number + 1)
            plan = Plan.read(following)
            if plan.status == STOPPED and plan.command and self.place is None and not self.entry.leaves_on:
                return self._arrive()  # The last hosts have left before this one could take over.
            self._enter(self.number + 1, plan)
            # A host that has slept through its own round has no part in that.
            is_over = self.plan.status is None and self._board.get(self._key("end")) is not None
            return self.number if is_over else number
        if self.place is not None and self.end is None:
            self._watch_next()
        self._exchange()
        if self.end is None and self.place is None and self.plan.hosts and self._is_running():
            self._wait_as_spare()
        elif self.entry.is_ready:
            self._form()
        return number

    def _arrive(self) -> int:
        """At first, and when the board is a new one, as after its host has restarted."""
        self._board.create("identity", secrets.token_hex(8))
        identity, number = self._board.get("identity"), self._board.get("latest") or 0
        while self._board.get(f"{number}/next") is not None:
            number += 1
        plan = Plan() if (last := self._board.get(f"{number - 1}/next")) is None else Plan.read(last)
        if plan.status is not None:
            plan = Plan(plan.job, command=plan.command, notes=plan.notes)
        self._identity = identity
        self._enter(number, plan)
        return number

    def _exchange(self) -> None:
        """Writes this host's entry, and learns of the round's end or tells of it."""
        if self.notes != self._noted:
            self._board.put(self._key("notes"), self.notes)
            self._noted = self.notes
        at, written = self._written
        now = replace(self.entry, history=None)
        if written != now or time.monotonic() > at + _BEAT_SECONDS * (1 if now.is_ready or self.end else 3):
            self.entry.beat = now.beat = now.beat + 1
            self._board.put(self._key(f"hosts/{self.host.id}"), asdict(self.entry))
            self._written = time.monotonic(), now
        if self._has_told_end:
            return
        if self.end is not None:
            self._board.create(self._key("end"), self.end)
        if (end := self._board.get(self._key("end"))) is not None:
            self.end, self._has_told_end = End(*end), True

    def _watch_next(self) -> None:
        if (host := self.plan.hosts[((self.place or 0) + 1) % len(self.plan.hosts)]).id == self.host.id:
            return
        if self._pings[host].has_ended:
            self.end_round("lost", host, "was killed")
        elif self._pings[host].silent_for() > SILENCE_SECONDS:
            self.end_round("lost", host, f"did not answer for {SILENCE_SECONDS:g} s")

    def _is_running(self) -> bool:
        """For a spare. A round whose hosts are all lost has nobody else to end it."""
        for host in self.plan.hosts:
            if (entry := self._entry_of(host.id)) is not None:
                return not entry.is_ready
        return False

    def _wait_as_spare(self) -> None:
        ends = [self._pings[host] for host in (self.plan.hosts[0], self.plan.hosts[-1])]
        first = self._entry_of(self.plan.hosts[0].id)
        if not self.entry.is_ready or first is None or self.plan.only_saves:
            return
        if not has_room(self._rules, self.plan, first.limit or self.plan.limit):
            self._say("the job has all the hosts that it can use, so this one waits as a spare.")
        elif all(ping.answers and ping.silent_for() < _BRIEF_SECONDS for ping in ends):
            self._board.create(self._key("pause"), self.host.id)
        elif any(ping.silent_for() > SILENCE_SECONDS for ping in ends):
            self._say(f"this host cannot reach {self.plan.hosts[0]}. Check the network, and --local-addr.")

    def _form(self) -> None:
        self.entry.hub = self._find_hub()
        if self.entry.hub != self.host.id:
            return
        self._exchange()
        entries = list(self._entries())
        if not all(each.is_ready and each.hub for each in entries if self._is_awaited(each)):
            return
        entries = [each for each in entries if each.is_ready and each.hub]
        there = {each.host.id for each in entries}
        if self.end is None and (lost := [host for host in self.plan.hosts if host.id not in there]):
            self.end_round("lost", lost[0], "fell silent")
            self._exchange()
        quiet = self._arrivals.read(sorted(there))
        is_start = not any(self.plan.place_of(each.host) is not None for each in entries)
        if is_start and len(entries) < self._rules.most and quiet < _LAST_CALL_SECONDS:
            return
        last = replace(self.plan, notes=self.plan.notes | (self._board.get(self._key("notes")) or {}))
        if (plan := next_plan(self._rules, last, self.end, entries)) is not None:
            self._board.create(self._key("next"), asdict(plan))
        elif quiet > _LAST_CALL_SECONDS:
            here = counted(sum(not each.leaves_on and each.hub == self.host.id for each in entries), "host")
            self._say(f"waiting with {here} for the {self._rules.fewest} that --nnodes asks for.")

    def _is_awaited(self, entry: Entry) -> bool:
        """A newcomer that is still importing is waited for only at the start."""
        is_member = self.plan.place_of(entry.host) is not None
        return is_member or entry.is_ready or not self.plan.hosts

    def _find_hub(self) -> str | None:
        """None while that is not known."""
        for entry in self._entries():
            if entry.host.id == self.host.id:
                return self.host.id
            if not self._is_awaited(entry):
                continue
            ping = self._pings[entry.host]
            if ping.silent_for() < _BRIEF_SECONDS and not ping.has_ended:
                return entry.host.id if ping.answers else None
        return self.host.id

    def _entries(self) -> Iterator[Entry]:
        """Of those that are there, the round's own first. They are read as they are needed."""
        members = [host.id for host in self.plan.hosts]
        yield from filter(None, map(self._entry_of, members))
        others = sorted({*self._board.names(self._key("hosts"))}.difference(members))
        yield from filter(None, map(self._entry_of, others))

    def _entry_of(self, name: str) -> Entry | None:
        """None once it has stopped changing."""
        value = self._board.get(self._key(f"hosts/{name}"))
        member = next((host for host in self.plan.hosts if host.id == name), None)
        if value is None and member is None:
            return None
        entry = Entry(member) if value is None else Entry.read(value)  # type: ignore[arg-type]
        still = self._beats.setdefault(name, Stopwatch()).read(entry.beat)
        is_blamed = self.end is not None and (self.end.kind, self.end.host) == ("lost", name)
        if (
            name != self.host.id
            and (is_blamed or still > _BRIEF_SECONDS / 2)
            and self._pings[entry.host].has_ended
        ):
            return None
        return entry if still < (_BRIEF_SECONDS if is_blamed else SILENCE_SECONDS) else None

    def _say(self, text: str) -> None:
        if text != self._said:
            self._said = text
            say(text)

    def _key(self, name: str) -> str:
        return f"{self.number}/{name}"
