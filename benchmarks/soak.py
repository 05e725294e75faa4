"""Breaks a run again and again, on a new process count each time, and compares it with an unbroken run.

python benchmarks/soak.py --faults 200

After any fault but a kill, the job must end by itself.
"""

import argparse
import errno
import multiprocessing.connection
import os
import random
import resource
import signal
import socket
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import samestep as ss
from samestep.checkpoint.save.step_record import read_record
from samestep.checkpoint.store.folder import Folder

# Forks of a server that has imported torch start at once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "samestep.checkpoint.checkpoints", "samestep.runtime.start"])
MICRO_BATCHES = 6
PATIENCE = 240
# The job's `timeout` when it is to stall, and the seconds after any fault within which it must have ended.
STALL_TIMEOUT, HUNG_AFTER = 3, 30
# Each fault's share. Stalls are few because each takes the timeout.
FAULTS = {
    "kill": 104,
    "exit from a handler": 36,
    "stop signal": 14,
    "failing sync": 14,
    "full disk": 14,
    "stalled disk": 6,
    "stalled process": 6,
    "frozen process": 6,
}


class Noisy:
    def __len__(self):
        return 203

    def __getitem__(self, index):
        return torch.linspace(0, index, 32).sin() + torch.randn(32) * random.random(), index % 5


def hang(*_):
    time.sleep(3600)


def fail_to_sync(descriptor):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


# What a process does to itself on SIGUSR2, wherever that finds it.
INJURIES = {
    "exit from a handler": sys.exit,
    "failing sync": lambda: setattr(os, "fsync", fail_to_sync),
    # Below the smallest part of a checkpoint, which holds only the states of the generators.
    "full disk": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8_000, 8_000)),
    "stalled disk": lambda: setattr(os, "fsync", hang),
    "stalled process": hang,
}


def stalls(fault):
    return fault in ("stalled disk", "stalled process", "frozen process")


def train(folder, steps, every, workers, fault, report):
    if fault in INJURIES:
        signal.signal(signal.SIGUSR2, lambda *_: INJURIES[fault]())
    if stalls(fault):
        ss.init(device="cpu").close()  # Processes may start further apart than the short timeout.
    with ss.init(seed=3, device="cpu", timeout=STALL_TIMEOUT if stalls(fault) else PATIENCE) as run:
        model = nn.Sequential(
            nn.Linear(32, 256),
            nn.BatchNorm1d(256),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(256, 256),
            nn.Linear(256, 5),
        )
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 17)
        step = ss.Step(
            model, optimizer, lambda m, xy: cross_entropy(m(xy[0]), xy[1]), scheduler=scheduler, clip_norm=1.0
        )
        loader = ss.Loader(Noisy(), batch_size=24, micro_batches=MICRO_BATCHES, num_workers=workers)
        with ss.Checkpoints(folder, step, loader, average, every=every, keep=2) as checkpoints:
            for number, batch in enumerate(loader.repeat(steps=steps)):
                step(batch)
                average.update_parameters(model)
                checkpoints.maybe_save()
                if number == 0 and run.is_main:
                    report.send("training")
        if run.is_main:
            report.send(f"{ss.digest(model)[:32]} {ss.digest(average)[:32]}")


def rank_main(variables, log, *arguments):
    os.environ.update(variables)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)  # Survivors of a kill have much to say.
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("error", "Resuming from the earlier")  # A kill must never damage a checkpoint.
    train(*arguments)


@contextmanager
def job(size, folder, *arguments):
    """The processes, and a function that waits for rank 0's next message."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    inbox, report = CONTEXT.Pipe(duplex=False)
    folder.with_suffix(".log").write_text("")
    processes = []
    for rank in range(size):
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        variables = {name: str(value) for name, value in variables.items()}
        processes.append(
            CONTEXT.Process(
                target=rank_main, args=(variables, folder.with_suffix(".log"), folder, *arguments, report)
            )
        )
        processes[-1].start()

    def receive():
        if inbox not in multiprocessing.connection.wait([inbox, processes[0].sentinel], PATIENCE):
            fail(folder)
        return inbox.recv()

    try:
        yield processes, receive
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def fail(folder, what="ended or hung by itself"):
    sys.exit(f"FAILED: the job {what}.\n{folder.with_suffix('.log').read_text()}")


def finish(size, folder, steps):
    with job(size, folder, steps, None, 0, None) as (processes, receive):
        receive()
        digests = receive()
        for process in processes:
            process.join(PATIENCE)
        return digests


def deal(shares, count, chance):
    """`count` faults in a random order, as near to their shares as can be."""
    deck = [fault for fault, share in shares.items() for _ in range(share)]
    faults = [deck[(2 * turn + 1) * len(deck) // (2 * count)] for turn in range(count)]
    return chance.sample(faults, count)


def inflict(fault, processes, chance):
    """Returns whether the job is over, or may be broken."""
    victims = [chance.choice(processes)]
    if fault == "kill":
        victims[0].kill()
        time.sleep(chance.choice([0, 0.01]))  # The others outlive it by a moment, as under a launcher.
        return True
    if fault != "frozen process" and chance.random() < 0.5:
        victims = processes
    number = {"stop signal": signal.SIGTERM, "frozen process": signal.SIGSTOP}.get(fault, signal.SIGUSR2)
    send(number, victims)
    if stalls(fault) and len(victims) == len(processes):
        # No process waits for another, so the job goes on until it is asked to stop.
        time.sleep(0.5)
        send(signal.SIGTERM, processes)
    if fault == "exit from a handler" and not have_ended(processes, 10):
        send(number, victims)  # Python drops an exit that interrupts a finalizer.
    return have_ended(processes, HUNG_AFTER)


def send(number, processes):
    for process in processes:
        if process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)


def have_ended(processes, seconds):
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    return not any(process.is_alive() for process in processes)


def soak(folder, faults, most_processes, chance):
    """Returns the seconds from each fault to the end of its job, by kind."""
    seconds, start_up = defaultdict(list), 0.5
    for count, fault in enumerate(faults, start=1):
        # Only another process can end a frozen one.
        fewest = 2 if fault == "frozen process" else 1
        size, early = chance.randint(fewest, max(fewest, most_processes)), chance.random() < 0.15
        early &= fault == "kill"
        every, workers = chance.randint(1, 3), chance.choice([0, 0, 1])
        with job(size, folder, None, every, workers, fault) as (processes, receive):
            started = time.monotonic()
            if not early:
                receive()
                start_up = time.monotonic() - started
            time.sleep(chance.uniform(0, start_up if early else 0.25))
            if not all(process.is_alive() for process in processes):
                fail(folder)
            started = time.monotonic()
            if not inflict(fault, processes, chance):
                fail(folder, f"of {size} processes hung after this fault: {fault}")
            if fault == "stop signal" and {process.exitcode for process in processes} != {75}:
                fail(folder, "did not save and stop on SIGTERM")
        if fault == "kill":
            unfinished = not all(Folder(folder).slots().values())
            fault += " while " + ("starting" if early else "writing or pruning" if unfinished else "training")
        seconds[fault].append(time.monotonic() - started)
        if count % 20 == 0:
            print(f"{count} faults, at step {newest_step(folder)}", flush=True)
    return seconds


def newest_step(folder):
    return max((slot.step for slot in Folder(folder).published()), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=200)
    parser.add_argument("--only", choices=FAULTS, action="append", help="These faults, in equal shares.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--most-processes", type=int, default=MICRO_BATCHES, choices=range(1, MICRO_BATCHES + 1)
    )
    args = parser.parse_args()
    chance = random.Random(args.seed)
    with tempfile.TemporaryDirectory(prefix="samestep-soak-") as scratch:
        broken, unbroken = Path(scratch, "broken"), Path(scratch, "unbroken")
        shares = dict.fromkeys(args.only, 1) if args.only else FAULTS
        seconds = soak(broken, deal(shares, args.faults, chance), args.most_processes, chance)
        steps = newest_step(broken) + 50
        digests = finish(chance.randint(1, args.most_processes), broken, steps), finish(1, unbroken, steps)
        records = [
            {
                (entry["step"], entry["fingerprint"])
                for entry in read_record(Folder(folder))
                if entry["step"] < steps
            }
            for folder in (broken, unbroken)
        ]
    print(f"{args.faults} faults over {steps} steps, and no hang:")
    for name, times in sorted(seconds.items()):
        print(f"{len(times):5} {name:36} the job was over after at most {max(times):4.1f} s")
    print(f"broken    {digests[0]}\nunbroken  {digests[1]}")
    if disagreements := records[0] ^ records[1]:
        sys.exit(f"FAILED: the records first differ at step {min(disagreements)[0]}.")
    if digests[0] != digests[1]:
        sys.exit("FAILED: the digests differ.")
    print("PASSED: the same weights, the same running average and the same record of every step.")


if __name__ == "__main__":
    main()
