"""Step time and peak memory beside the peers: `python benchmarks/steps.py [ROW ...]`.

samestep and one other contender at a time take turns. A speed is the median, over the turns, of the
other's time divided by samestep's, so drift in the machine's speed cancels. With `--against COMMIT`, the
samestep of that commit is one more contender.
"""

import argparse
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from contenders import GATHERING, LIMIT, ONE_BATCH, OURS, OWN_LOOP, PEERS, PLAIN
from contestant import Contestant
from works import WORKS

ROOT = Path(__file__).parents[1]
TWO_HOSTS = ROOT / "tests/cluster/two-hosts"
COLLECTIVES = "samestep, with the accelerators' exchange"
EVERYONE = (LIMIT, *PEERS, ONE_BATCH)
# The first steps of a run are checked, which checks.py measures.
WARM_UP_TURNS, FEWEST_TURNS = 4, 7


class Race(NamedTuple):
    work: str
    where: str
    others: tuple[str, ...]
    processes: int = 2
    namespaces: bool = False
    # Of turns with each other contender. A close race needs more.
    seconds: float = 6


RACES = {
    "mlp": Race("mlp", "2 processes", (*EVERYONE, OWN_LOOP, COLLECTIVES), seconds=5),
    "encoder": Race("encoder", "2 processes", (*EVERYONE, OWN_LOOP, COLLECTIVES), seconds=12),
    "distilgpt2": Race("distilgpt2", "2 processes", EVERYONE),
    "resnet18": Race("resnet18", "2 processes", EVERYONE),
    "contrastive": Race("contrastive", "2 processes", (GATHERING,), seconds=20),
    "namespaces": Race(
        "encoder", "across two network namespaces", (*PEERS, COLLECTIVES), namespaces=True, seconds=12
    ),
    "alone": Race("encoder", "1 process", (PLAIN,), processes=1, seconds=30),
}


@contextmanager
def two_hosts():
    name = f"bench{os.getpid()}-"
    subprocess.run([TWO_HOSTS, "up", name], check=True, stdout=subprocess.DEVNULL)
    try:
        yield [f"{name}0", f"{name}1"]
    finally:
        subprocess.run([TWO_HOSTS, "down", name], check=True)


@contextmanager
def source_at(commit):
    """The variables under which a process imports that commit's samestep."""
    with tempfile.TemporaryDirectory(prefix="samestep-bench-") as folder:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "src"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield {"PYTHONPATH": f"{folder}/src"}


def warmed(contestant):
    for _ in range(WARM_UP_TURNS):
        contestant.turn()
    return contestant


def spread(values, digits):
    low, middle, high = quantiles(values, n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_row(name, turns, speeds=None):
    times = [1000 * turn.seconds for turn in turns]
    step = spread(times, 2 if median(times) < 100 else 0)
    speed = spread(speeds, 2) if speeds else ""
    print(f"| {name} | {step} | {speed} | {turns[-1].peak_bytes / 2**20:,.0f} |", flush=True)


def take_turns(ours, other, seconds):
    pairs, deadline = [], time.monotonic() + seconds
    while len(pairs) < FEWEST_TURNS or time.monotonic() < deadline:
        pairs.append((ours.turn(), other.turn()))
    return pairs


def run_race(race, hosts, seconds, only, earlier):
    """`earlier` has the variables of each earlier samestep, by its name."""
    variants = {COLLECTIVES: {"SAMESTEP_EXCHANGE": "backend"}} | earlier
    print(f"\n{WORKS[race.work].title}; {race.where}\n")
    print("| Contender | Step, ms | samestep's speed, times this | Peak MiB |\n| --- | --- | --- | --- |")
    own_turns, speeds = [], {}
    with Contestant(OURS, race.work, hosts) as ours:
        warmed(ours)
        for name in [*(name for name in race.others if only is None or name in only), *earlier]:
            contender = OURS if name in variants else name
            with Contestant(contender, race.work, hosts, variables=variants.get(name)) as other:
                pairs = take_turns(ours, warmed(other), seconds or race.seconds)
            own_turns += [own for own, _ in pairs]
            speeds[name] = [theirs.seconds / own.seconds for own, theirs in pairs]
            print_row(name, [theirs for _, theirs in pairs], speeds[name])
    print_row(OURS, own_turns)
    if peers := {name: median(speeds[name]) for name in (*PEERS, PLAIN, GATHERING) if name in speeds}:
        fastest = min(peers, key=peers.get)
        print(f"\n{peers[fastest]:.2f}x the fastest peer ({fastest}).")
    if LIMIT in speeds:
        print(f"{1 / median(speeds[LIMIT]) - 1:+.1%} over the time of forward and backward alone.")


def last_turn(name, work, hosts, micro_batches=4, turns=1):
    with Contestant(name, work, hosts, micro_batches) as contestant:
        warmed(contestant)
        return [contestant.turn() for _ in range(turns)][-1]


def link_bytes(work):
    """A step's bytes between 2 hosts of 2 processes, for samestep and DDP."""
    with two_hosts() as (first, second):
        return [last_turn(name, work, [first, first, second, second]).link_bytes for name in (OURS, "DDP")]


def print_link():
    ours, theirs = link_bytes("encoder")
    print(f"\nEncoder, 2 hosts of 2 processes: {ours / 2**20:.1f} MiB a step on the link,", end=" ")
    print(f"{ours / theirs:.2f}x DDP's {theirs / 2**20:.1f} MiB.")


def print_memory():
    print(
        "\nEncoder, 2 processes\n\n| Micro-batches a process | Steps | samestep, peak MiB | DDP, peak MiB |"
    )
    print("| --- | --- | --- | --- |")
    for held, steps in ((1, 6), (2, 6), (2, 100), (4, 6), (8, 6)):
        turns = [
            last_turn(name, "encoder", [None] * 2, 2 * held, steps - WARM_UP_TURNS) for name in (OURS, "DDP")
        ]
        print(f"| {held} | {steps} |", *(f"{turn.peak_bytes / 2**20:,.0f} |" for turn in turns), flush=True)


def main():
    rows = [*RACES, "link", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=rows, help=f"any of {', '.join(rows)}")
    parser.add_argument("--seconds", type=float, help="of turns with each other contender")
    parser.add_argument(
        "--only",
        nargs="*",
        choices=[*EVERYONE, PLAIN, OWN_LOOP, GATHERING, COLLECTIVES],
        help="the other contenders",
    )
    parser.add_argument("--against", nargs="+", default=[], metavar="COMMIT", help="race these commits too")
    args = parser.parse_args()
    with ExitStack() as sources:
        earlier = {f"samestep at {each}": sources.enter_context(source_at(each)) for each in args.against}
        run_rows(args, earlier)


def run_rows(args, earlier):
    for row in args.rows:
        if row in ("namespaces", "link") and os.geteuid() != 0:
            print(f"\n{row}: not run, because network namespaces need root.")
        elif row in ("link", "memory"):
            print_link() if row == "link" else print_memory()
        elif RACES[row].namespaces:
            with two_hosts() as hosts:
                run_race(RACES[row], hosts, args.seconds, args.only, earlier)
        else:
            run_race(RACES[row], [None] * RACES[row].processes, args.seconds, args.only, earlier)


if __name__ == "__main__":
    main()
