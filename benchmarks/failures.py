"""The seconds from a fault on one of 3 processes until the last of them has ended. Run it on an idle host."""

import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import faults
from support.processes import outcomes_on

TIMEOUT, REPEATS = 3, 3
# Only the last three wait for `init(timeout=...)`.
FAULTS = {
    "kill": "SIGKILL",
    "terminate": "SIGTERM",
    "raise": "An exception",
    "exit": "sys.exit inside a step",
    "stall": "A stall",
    "stop": "SIGSTOP",
    "hold the GIL": "Native code that holds the GIL",
}


def seconds_to_end(fault):
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    outcomes = outcomes_on(3, faults.train, fault, timeout=TIMEOUT, env=loopback)
    ended = time.time()
    [(began, _)] = faults.marks("fault", outcomes[1].output)
    assert "The job ends." in outcomes[0].output, outcomes[0].output
    return ended - began


if __name__ == "__main__":
    print(f"| Fault, with timeout={TIMEOUT} | Median seconds of {REPEATS} | Most |\n| --- | --- | --- |")
    for fault in sys.argv[1:] or FAULTS:
        seconds = [seconds_to_end(fault) for _ in range(REPEATS)]
        print(f"| {FAULTS[fault]} | {statistics.median(seconds):.1f} | {max(seconds):.1f} |", flush=True)
