"""Kills a run again and again, on a new process count each time, and compares it with an unbroken run.

python benchmarks/soak.py --kills 200
"""

import argparse
import multiprocessing.connection
import os
import random
import socket
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import samestep as ss
from samestep.checkpoint.folder import Folder
from samestep.checkpoint.record import read_record

# Forks of a server that has imported torch start at once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "samestep.checkpoint.checkpoints", "samestep.runtime.start"])
MICRO_BATCHES = 6
PATIENCE = 240


class Noisy:
    def __len__(self):
        return 203

    def __getitem__(self, index):
        return torch.linspace(0, index, 32).sin() + torch.randn(32) * random.random(), index % 5


def train(folder, steps, every, workers, report):
    with ss.init(seed=3, device="cpu") as run:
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


def fail(folder):
    sys.exit(f"FAILED: the job ended or hung by itself.\n{folder.with_suffix('.log').read_text()}")


def finish(size, folder, steps):
    with job(size, folder, steps, None, 0) as (processes, receive):
        receive()
        digests = receive()
        for process in processes:
            process.join(PATIENCE)
        return digests


def soak(folder, kills, most_processes, chance):
    """Returns how many kills came in which phase."""
    phases, start_up = Counter(), 0.5
    for kill in range(1, kills + 1):
        size, early = chance.randint(1, most_processes), chance.random() < 0.15
        every, workers = chance.randint(1, 3), chance.choice([0, 0, 1])
        with job(size, folder, None, every, workers) as (processes, receive):
            started = time.monotonic()
            if not early:
                receive()
                start_up = time.monotonic() - started
            time.sleep(chance.uniform(0, start_up if early else 0.25))
            if not all(process.is_alive() for process in processes):
                fail(folder)
            # The others outlive the first by a moment, as they do under a launcher.
            chance.choice(processes).kill()
            time.sleep(chance.choice([0, 0.01]))
        unfinished = not all(Folder(folder).slots().values())
        phases["starting or resuming" if early else "writing or pruning" if unfinished else "training"] += 1
        if kill % 20 == 0:
            print(f"{kill} kills, at step {newest_step(folder)}", flush=True)
    return phases


def newest_step(folder):
    return max((slot.step for slot in Folder(folder).published()), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--most-processes", type=int, default=MICRO_BATCHES, choices=range(1, MICRO_BATCHES + 1)
    )
    args = parser.parse_args()
    chance = random.Random(args.seed)
    with tempfile.TemporaryDirectory(prefix="samestep-soak-") as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")
        phases = soak(killed, args.kills, args.most_processes, chance)
        steps = newest_step(killed) + 50
        digests = finish(chance.randint(1, args.most_processes), killed, steps), finish(1, unbroken, steps)
        records = [
            {
                (entry["step"], entry["fingerprint"])
                for entry in read_record(Folder(folder))
                if entry["step"] < steps
            }
            for folder in (killed, unbroken)
        ]
    print(
        f"{args.kills} kills over {steps} steps: "
        + ", ".join(f"{n} while {p}" for p, n in phases.most_common())
    )
    print(f"killed    {digests[0]}\nunbroken  {digests[1]}")
    if disagreements := records[0] ^ records[1]:
        sys.exit(f"FAILED: the records first differ at step {min(disagreements)[0]}.")
    if digests[0] != digests[1]:
        sys.exit("FAILED: the digests differ.")
    print("PASSED: the same weights, the same running average and the same record of every step.")


if __name__ == "__main__":
    main()
