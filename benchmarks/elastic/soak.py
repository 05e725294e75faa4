"""Kills, freezes, cuts off, stops and adds hosts at random, and compares with one undisturbed process.

sudo python benchmarks/elastic/soak.py step --faults 200
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from cluster import JOBS, Cluster, digests_in, set_last, steps_in, undisturbed, until

# Each one's share. A host that is not well also comes back by itself, after a while.
FAULTS = {"kill": 3, "kill a process": 4, "freeze": 2, "cut": 2, "stop": 1, "join": 6}
MOMENTS = {"in training": 6, "in a recovery": 3, "in a save": 2}
VARIABLES = {"STEP_SECONDS": "0.05", "SAVE_EVERY": "10"}
# What a save that is under way has made.
UNFINISHED = ("*/manifest.json.partial", "_samestep/new*", ".samestep-saving-*")


class Soak:
    def __init__(self, cluster, job, chance):
        self.cluster, self.job, self.chance, self.folder = cluster, job, chance, cluster.folder
        self.counts, self.moments = Counter(), Counter()

    def start(self, host):
        self.cluster.launch(host, self.job, 1 + (host.number == 0), **VARIABLES)

    def wait_for(self, moment):
        if moment == "in a recovery":
            time.sleep(self.chance.uniform(0, 1.5))
            return moment
        now = time.time()
        until(lambda: sum(each.time > now for each in steps_in(self.folder)[-5:]) >= 3)
        if moment == "in training":
            time.sleep(self.chance.uniform(0, 0.4))
            return moment
        deadline = time.monotonic() + 1.5
        while time.monotonic() < deadline:
            with suppress(OSError):
                if any(any((self.folder / "checkpoints").glob(each)) for each in UNFINISHED):
                    return moment
            time.sleep(0.001)
        return "in training"

    def strike(self, fault):
        """Returns whether it could. One host stays well, though it may not be in the job yet."""
        hosts = self.cluster.hosts
        well, others = [h for h in hosts if h.is_well], [h for h in hosts if not h.is_well]
        if fault == "join":
            if not others:
                return False
            (host := self.chance.choice(others)).heal()
            if not host.is_up:
                self.start(host)
            return True
        host = self.chance.choice(well)
        if fault == "kill a process":
            with suppress(psutil.Error, IndexError):
                self.chance.choice(host.workers()).kill()
                return True
            return False
        if len(well) < 2:
            return False
        if fault == "stop":
            host.launcher.send_signal(signal.SIGTERM)
            until(lambda: not host.is_up)
        else:
            getattr(host, fault)()
        return True

    def run(self, faults):
        for host in self.cluster.hosts:
            self.start(host)
        moment = "in training"
        while self.counts.total() < faults:
            moment = self.wait_for(moment)
            while not self.strike(fault := self.chance.choices([*FAULTS], [*FAULTS.values()])[0]):
                pass
            self.counts[fault] += 1
            self.moments[moment] += 1
            with (self.folder / "faults").open("a") as log:
                print(time.time(), fault, moment, [h.is_well for h in self.cluster.hosts], file=log)
            moment = self.chance.choices([*MOMENTS], [*MOMENTS.values()])[0]
        self.wait_for("in training")
        set_last(self.folder, last := max(each.steps for each in steps_in(self.folder)) + 30)
        for host in self.cluster.hosts:
            host.heal()
        until(lambda: not any(host.is_up for host in self.cluster.hosts))
        return last


def furthest_back(steps):
    """Training again from step 0 would give the right digest too."""
    known, furthest, back = set(), 0, 0
    for each in steps:
        if each.pid not in known:
            known.add(each.pid)
            back = max(back, furthest + 1 - each.steps)
        furthest = max(furthest, each.steps)
    return back


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", action="store_true", help="Keep the logs.")
    options, started = parser.parse_args(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="samestep-soak-"))
    print(f"The logs are in {folder}, which stays if the soak fails.", flush=True)
    set_last(folder, 10**6)
    with Cluster(folder, 3) as cluster:
        soak = Soak(cluster, options.job, random.Random(options.seed))
        last = soak.run(options.faults)
        logs = cluster.logs()
    taken, expected = len(steps_in(folder)), undisturbed(options.job, folder / "undisturbed", last)
    print(f"{options.job}: {dict(soak.counts)}, {dict(soak.moments)}")
    print(f"{last} steps and {taken - last} done again in {time.monotonic() - started:.0f} s.", end=" ")
    print(
        f"{logs.count(' in memory, on')} resumes from memory, and {logs.count(' on the disk')} from the disk."
    )
    print(f"No restart went back more than {(back := furthest_back(steps_in(folder)))} steps.")
    if back > 2 * int(VARIABLES["SAVE_EVERY"]):
        sys.exit("FAILED: a restart has passed over a checkpoint")
    if digests_in(folder) != {expected}:
        sys.exit(f"FAILED: {digests_in(folder)} is not {expected}")
    print(f"PASSED: {expected}")
    if not options.keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
