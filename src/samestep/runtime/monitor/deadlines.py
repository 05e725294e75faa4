"""Ends a process whose main thread cannot: one that does not follow a stop request, or is stuck in `init`."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from samestep.runtime.comm.group import Group
from samestep.runtime.monitor.blame import Diagnoses, stack_lines, text_of
from samestep.runtime.monitor.exits import exit_now
from samestep.runtime.monitor.stalls import MainThread, repeating
from samestep.runtime.monitor.status import Stopwatch, stack_of
from samestep.runtime.monitor.wakeup import Wakeup
from samestep.runtime.stop.signals import StopRequest, is_interactive

# For the script's own handlers, however long the process had been stuck before the signal.
_LEAST_SECONDS = 2.0
_LEAST_LOADING_SECONDS = 10.0
# A wait that has a timeout of its own names the process at fault, so it gets the time to.
_SLACK_SECONDS = 8.0


@contextmanager
def enforcing(request: StopRequest, group: Group) -> Iterator[None]:
    """After a stop request, the loop has `timeout` seconds to come to where it can save."""
    main, since_advance = MainThread(group), Stopwatch()

    def look() -> None:
        wakeup.sleep(0, ())
        still = main.still_for()
        late = since_advance.read((request.signal, group.activity.advances))
        if request.signal is None or late < _LEAST_SECONDS:
            return
        if request.signal == "SIGINT" and is_interactive():
            return  # A second Ctrl-C raises there, and spares the session.
        limit = still_limit = group.timeout + _SLACK_SECONDS * main.waits_for_others()
        if group.activity.phase == "loading" and not main.waits_for_others():
            still_limit = min(limit, max(group.warn_after, _LEAST_LOADING_SECONDS))
        if late > limit or still > still_limit:
            status, waited = main.status(), time.monotonic() - request.received_at
            diagnosis = Diagnoses(group.members).unstoppable(status, request.signal, waited)
            if group.monitor is not None:
                group.monitor.end_job(diagnosis.lines)
                time.sleep(_SLACK_SECONDS)
            exit_now(text_of([*diagnosis.lines, "The job ends."]))

    with ExitStack() as cleanup:
        wakeup = Wakeup()
        cleanup.callback(wakeup.close)
        cleanup.callback(wakeup.uninstall)
        cleanup.enter_context(repeating("samestep-stop", look))
        yield


@contextmanager
def bounded(rank: int, doing: str, timeout: float) -> Iterator[None]:
    """For a part of `init`. A store's client ignores its timeout while the store's host is frozen."""
    thread, watch = threading.get_ident(), Stopwatch()

    def look() -> None:
        if (seconds := watch.read()) > timeout + _SLACK_SECONDS:
            lines = [
                f"rank {rank} has been {doing} for {seconds:.0f} s in init().",
                "Rank 0, its launcher or the name service does not answer. Check that host and its network.",
                *stack_lines(stack_of(thread)),
            ]
            exit_now(text_of([*lines, "The job ends."]))

    with repeating("samestep-init", look):
        yield
