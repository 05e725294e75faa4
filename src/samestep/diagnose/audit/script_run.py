"""Starts the script's processes with an observer inside, and collects what it wrote."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from samestep.diagnose.audit.sandbox import AuditError, Sandbox
from samestep.runtime.stop.die_with_parent import dying_with_parent

Event = dict[str, Any]
# For the other processes to say what they saw, once one has failed.
_GRACE_SECONDS = 3
_POLL_SECONDS = 0.02
_SHOWN_LINES = 40
_CHILD = (sys.executable, "-u", "-P", "-m", "samestep.diagnose.audit.child")
_FORBIDDEN = re.compile("Permission denied|Read-only file|Value too large|cannot be opened|cross-device")


def observe(
    command: Sequence[str],
    processes: int,
    folder: Path,
    options: Mapping[str, object],
    sandbox: Sandbox,
    on_start: Callable[[Event], None] | None = None,
) -> list[list[Event]]:
    """Each rank's events. `folder` is new, and takes the logs; `options` go to `child.py`.

    `on_start` gets rank 0's first event while the script still runs.
    """
    folder.mkdir()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Fresh interpreters, unlike forks, also differ in their string hashes, as the runs of a real job do.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    sizes = {
        "WORLD_SIZE": processes,
        "LOCAL_WORLD_SIZE": processes,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    traces = [folder / f"{rank}.jsonl" for rank in range(processes)]
    with ExitStack() as cleanup:
        started = []
        for rank, trace in enumerate(traces):
            trace.touch()
            placement = {
                name: str(value) for name, value in {**sizes, "RANK": rank, "LOCAL_RANK": rank}.items()
            }
            own_options = json.dumps({**options, "trace": str(trace)})
            process = subprocess.Popen(
                [*sandbox.prefix, *dying_with_parent(*_CHILD, own_options, *command)],
                env={"OMP_NUM_THREADS": "1", **inherited, **placement},
                stdin=subprocess.DEVNULL,
                stdout=cleanup.enter_context(trace.with_suffix(".log").open("wb")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            started.append(process)
        while on_start is not None and all(process.poll() is None for process in started):
            first, whole, _ = traces[0].read_text().partition("\n")
            if whole:
                on_start(json.loads(first))
                break
            time.sleep(_POLL_SECONDS)
        failed = _wait(started)
    events = [[json.loads(line) for line in trace.read_text().splitlines()] for trace in traces]
    if failed is not None and not any(event["kind"] == "killed" for own in events for event in own):
        log = traces[failed].with_suffix(".log").read_text(errors="replace").splitlines()[-_SHOWN_LINES:]
        status = started[failed].returncode
        if sandbox.advice and any(map(_FORBIDDEN.search, log)):
            log.append(sandbox.advice)
        raise AuditError(
            "\n".join([f"The script failed on rank {failed} of {processes}, with status {status}:", *log])
        )
    return events


def _wait(processes: list[subprocess.Popen[bytes]]) -> int | None:
    """The rank that failed first, if any did."""
    failed, deadline = None, float("inf")
    while True:
        codes = [process.poll() for process in processes]
        if failed is None and any(codes):
            failed = next(rank for rank, code in enumerate(codes) if code)
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in codes or time.monotonic() > deadline:
            return failed
        time.sleep(_POLL_SECONDS)
