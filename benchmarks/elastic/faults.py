"""The seconds that each fault costs three hosts, beside torchrun with disk checkpoints and beside torchft.

sudo python benchmarks/elastic/faults.py

A fault's cost is how much later than without it the run is 5 steps further. torchft needs
`pip install torchft==0.2.0 opentelemetry-sdk==1.39.0`.
"""

import argparse
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from cluster import HERE, Cluster, Host, command_of, set_last, steps_in, until

STEP_SECONDS, SAVE_EVERY, FURTHER, PATIENCE = 0.4, 20, 5, 90
VARIABLES = {"STEP_SECONDS": str(STEP_SECONDS), "SAVE_EVERY": str(SAVE_EVERY)}
FAULTS = {
    "A process is killed": lambda host: max(host.workers(), key=psutil.Process.create_time).kill(),
    "A host is killed": Host.kill,
    "A host freezes": Host.freeze,
    "A host is cut off": Host.cut,
    "A host is told to stop": lambda host: host.launcher.send_signal(signal.SIGTERM),
}
JOIN = "A host joins"
TORCHRUN = ["-m", "torch.distributed.run", "--max-restarts=100", "--monitor-interval=0.1"]


def with_samestep(cluster, host):
    cluster.launch(host, "step", **VARIABLES)


def with_torchrun(cluster, host):
    """With timeouts far below its defaults, under which a silent host costs ten minutes."""
    settings = (
        f"is_host={int(not host.number)},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
    )
    meeting = ["--nnodes=1:3", "--rdzv-backend=c10d", "--rdzv-endpoint=10.214.0.1", f"--rdzv-conf={settings}"]
    variables = VARIABLES | {"TIMEOUT": "8", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3"}
    script = command_of("step", cluster.folder)
    host.start(
        *TORCHRUN,
        *meeting,
        f"--local-addr={host.address}",
        *script,
        **variables,
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
    )


def with_torchft(cluster, host):
    script, variables = [HERE / "with_torchft.py", cluster.folder], VARIABLES | {"TIMEOUT": "3"}
    if not (lighthouse := cluster.hosts[3]).is_up:
        lighthouse.start(*script, "lighthouse", **variables)
    variables |= {"ADDRESS": host.address, "TORCHFT_LIGHTHOUSE": f"http://{lighthouse.address}:29510"}
    host.start(
        *TORCHRUN, f"--master-addr={host.address}", f"--local-addr={host.address}", *script, **variables
    )


def progress(folder):
    """When the run first got to each step."""
    first = {}
    for each in steps_in(folder):
        first.setdefault(each.steps, each)
    return first


def cost_of(folder, strike, processes):
    """Halfway between two saves, and through a step. The run must then go on on so many `processes`."""
    begun = max(progress(folder))
    start = begun + 4 + (SAVE_EVERY // 2 - begun - 4) % SAVE_EVERY
    until(lambda: start in progress(folder), PATIENCE)
    time.sleep(STEP_SECONDS / 2)
    strike()
    with suppress(TimeoutError):
        back = until(
            lambda: next(
                (s for s, each in progress(folder).items() if s > start + 1 and each.processes == processes),
                0,
            ),
            PATIENCE,
        )
        until(lambda: back + FURTHER in progress(folder), PATIENCE)
        reached = progress(folder)
        pace = statistics.median(reached[s].time - reached[s - 1].time for s in range(start - 2, start + 1))
        return reached[back + FURTHER].time - reached[start].time - (back + FURTHER - start) * pace
    return float("inf")


def measure(start, turns):
    costs = defaultdict(list)
    with (
        tempfile.TemporaryDirectory(prefix="samestep-faults-") as name,
        Cluster(folder := Path(name), 4) as cluster,
    ):
        set_last(folder, 10**6)
        for host in cluster.hosts[:3]:
            start(cluster, host)
        try:
            until(lambda: any(each.processes == 3 for each in steps_in(folder)))
            for fault, strike in [*FAULTS.items()] * turns:
                stays = fault == "A process is killed"
                costs[fault].append(cost_of(folder, lambda strike=strike: strike(host), 2 + stays))
                if not stays:
                    host.kill()
                    host.heal()
                    costs[JOIN].append(cost_of(folder, lambda: start(cluster, host), 3))
        except TimeoutError:
            print(cluster.logs()[-6000:])
    return costs


def main():
    contenders = {"samestep": with_samestep, "torchrun": with_torchrun, "torchft": with_torchft}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=contenders, default=[*contenders])
    parser.add_argument("--turns", type=int, default=1)
    options = parser.parse_args()
    for name in options.only:
        for fault, costs in measure(contenders[name], options.turns).items():
            print(
                f"{name:9} {fault:23} {statistics.median(costs):5.1f} s",
                [round(each, 1) for each in costs],
                flush=True,
            )


if __name__ == "__main__":
    main()
