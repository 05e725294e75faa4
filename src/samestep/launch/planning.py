"""From how a round has ended and who is there, the next round. No clock or network is asked."""

import math
import secrets
import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from samestep.launch.records import End, Entry, Failure, Host, Plan
from samestep.runtime.stop.signals import STOPPED
from samestep.text import printable

# Failures in a row that get no further, as when a step always runs out of memory, end the job.
MOST_FUTILE = 8
# A host that says nothing for this long is lost, and so is a process that is frozen.
SILENCE_SECONDS = 3.0


class Rules(NamedTuple):
    fewest: int = 1
    most: int = 1
    # None sets no limit.
    max_restarts: int | None = 0
    # False for a launcher that is alone by design.
    has_hosts: bool = False


def next_plan(rules: Rules, last: Plan, end: End | None, entries: Sequence[Entry]) -> Plan | None:
    """None while they must wait for more hosts. `entries` are of the hosts that are there, in order."""
    members = [entry for entry in entries if last.place_of(entry.host) is not None]
    knowing = [entry for entry in (*members, *entries) if entry.history is not None]
    plan = _for_newcomers(last, entries[0].host)
    if knowing:
        plan = replace(
            last, job=last.job or plan.job, hosts=[], only_saves=False, events=[], error=None, expelled=None
        )
        plan.history, plan.command = knowing[0].history, last.command or knowing[0].host.command
        plan.limit = min(filter(None, (last.limit, *(entry.limit for entry in members))), default=None)
    if members and (status := _status(rules, last, end, members, plan)) is not None:
        return _ended(plan, status, entries)
    is_unsaved = not last.only_saves and (end is not None or any(entry.was_paused for entry in members))
    staying = [entry for entry in entries if not entry.leaves_on and entry.host.id != plan.expelled]
    if is_over := not staying or any(entry.leaves_on and entry.serves for entry in entries):
        staying = members
    hub = max(hubs := Counter(entry.hub for entry in staying), key=hubs.__getitem__, default=None)
    group = [entry for entry in staying if entry.hub == hub]
    is_unsaved &= any(entry.has_memory for entry in group)
    if is_over and not is_unsaved:
        return _ended(plan, STOPPED, entries) if members else None
    plan.hosts, plan.store = _chosen(group, rules.most, plan.limit), group[0].store
    if knowing and not is_over:
        plan.events += _changes(last, end, entries, plan)
    if not is_over and (len(group) >= rules.fewest or plan.processes == plan.limit):
        return plan
    return replace(plan, only_saves=True) if is_unsaved else None


def has_room(rules: Rules, plan: Plan, limit: int | None) -> bool:
    return len(plan.hosts) < rules.most and plan.processes < (limit or math.inf)


def _for_newcomers(last: Plan, first: Host) -> Plan:
    if first.command != last.command:
        return Plan(secrets.token_hex(8), command=first.command)
    events = ["new hosts go on with the unfinished job of this --rdzv-id"]
    return Plan(last.job, command=last.command, notes=last.notes, events=events)


def _ended(plan: Plan, status: int, entries: Sequence[Entry]) -> Plan:
    """A scheduler's stop is a preemption. After Ctrl-C, the user may have changed any file."""
    is_final = any(each.leaves_on == "SIGINT" or (each.leaves_on and each.serves) for each in entries)
    goes_on = status == STOPPED and not is_final
    return replace(plan, status=status, command=plan.command if goes_on else None)


def _status(rules: Rules, last: Plan, end: End | None, members: Sequence[Entry], plan: Plan) -> int | None:
    """The job's, if it ends. It counts a failure in `plan`."""
    outcomes, is_whole = {entry.outcome for entry in members}, len(members) == len(last.hosts)
    if is_whole and outcomes == {"finished"}:
        return 0
    if last.only_saves or not is_whole or any(entry.leaves_on for entry in members if rules.has_hosts):
        return None
    if end is None:
        return None if any(entry.was_paused for entry in members) else STOPPED
    failures = [(entry, entry.failure) for entry in members if entry.failure]
    if end.kind == "limit" or (end.kind == "lost" and len({entry.hub for entry in members}) > 1):
        return None
    step = next((failure.step for _, failure in failures if failure.step is not None), None)
    plan.futile, plan.failed_at = last.futile + 1 if step in (None, last.failed_at) else 1, step
    if end.kind == "lost" or not failures:  # All are there again, as after a pause.
        plan.events = [f"{_named(last, end.host)} {end.words}"]
        plan.futile = plan.futile if not any(entry.has_stepped for entry in members) else 1
        return _given_up(plan, 1)
    # A death by a signal is likelier the cause than an exception, and that than an exit.
    entry, failure = min(failures, key=lambda f: (f[1].code > 0, not f[1].error, f[0].host.id != end.host))
    plan.events = [_described(failure, entry.host if rules.has_hosts else None)]
    if failure.code > 0 and not entry.has_trained and any(each.has_trained for each in members):
        plan.events, plan.expelled = (
            [f"{plan.events[0]} as it joined, so that host is left out"],
            entry.host.id,
        )
        return None
    plan.failures, status = last.failures + 1, failure.code if failure.code > 0 else 128 - failure.code
    plan.error = [failure.step, failure.error or failure.code] if failure.code > 0 else None
    if entry.leaves_on or plan.failures > (math.inf if rules.max_restarts is None else rules.max_restarts):
        plan.traceback = failure.traceback
        return status
    if failure.step is not None and plan.error is not None and plan.error == last.error:
        plan.events = [f"{plan.events[0]}, as it did before, so the job ends"]
        plan.traceback = failure.traceback
        return status
    # Without steps, nothing tells whether the script gets further, so a given count holds.
    return None if step is None and rules.max_restarts is not None else _given_up(plan, status)


def _given_up(plan: Plan, status: int) -> int | None:
    if plan.futile < MOST_FUTILE:
        return None
    plan.events = [f"{plan.events[0]}. {MOST_FUTILE} starts in a row have got no further, so the job ends"]
    return status


def _chosen(group: Sequence[Entry], most: int, limit: int | None) -> list[Host]:
    hosts, left = [], limit or sum(entry.host.processes for entry in group)
    for entry in group[:most]:
        if count := min(left, entry.host.processes):
            hosts.append(entry.host._replace(processes=count))
            left -= count
    return hosts


def _changes(last: Plan, end: End | None, entries: Sequence[Entry], plan: Plan) -> list[str]:
    there, events = {entry.host.id: entry for entry in entries}, []
    for host in (host for host in last.hosts if plan.place_of(host) is None):
        if (entry := there.get(host.id)) is None:
            events.append(f"{host} {end.words if end and end.host == host.id else 'fell silent'}")
        elif entry.leaves_on:
            events.append(f"{host} left on {printable(entry.leaves_on)}")
        elif host.id != plan.expelled and entry.hub != there[plan.hosts[0].id].hub:
            events.append(f"{host} was cut off from the others")
    if end is not None and end.kind == "limit":
        events.append(
            f"micro_batches={plan.limit} leaves no work for {last.processes - (plan.limit or 0)} processes"
        )
    return events + [f"{host} joined" for host in plan.hosts if last.place_of(host) is None]


def _named(plan: Plan, name: str) -> str:
    return next((str(host) for host in plan.hosts if host.id == name), "a host")


def _described(failure: Failure, host: Host | None) -> str:
    fate = (
        f"exited with status {failure.code}" if failure.code > 0 else f"was ended by signal {-failure.code}"
    )
    fate = f"was frozen for {SILENCE_SECONDS:g} s" if failure.code == -signal.SIGSTOP else fate
    fate = f"raised {printable(failure.error)}" if failure.error else fate
    where, when = (
        "" if host is None else f" on {host}",
        "" if failure.step is None else f" in step {failure.step}",
    )
    return f"rank {failure.rank}{where} {fate}{when}"
