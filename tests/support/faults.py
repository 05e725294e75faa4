"""A training run in which one rank goes wrong at step 5. Also a script: faults.py FAULT [RANK [TIMEOUT]]."""

import multiprocessing
import os
import re
import signal
import sys
import time

import psutil
import torch
import torch.distributed as dist

import samestep as ss

STEP = 5


def a_long_nap():
    time.sleep(3600)


def a_bug():
    raise ValueError("a bad sample")


def all_reduce(size):
    dist.all_reduce(torch.ones(size))


IN_FORWARD = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "stall": a_long_nap,
    "pause": lambda: time.sleep(5),
    "hold the GIL": lambda: re.match(r"(a*)*b", "a" * 99),
    "raise": a_bug,
    "exit": lambda: sys.exit(0),
}


def mark(event, pid=None):
    print(f"{event} at {time.time():.3f} in pid {pid or os.getpid()}\n", end="", flush=True)


def marks(event, output):
    """The times and process ids of an event."""
    return [(float(when), int(pid)) for when, pid in re.findall(rf"{event} at (\S+) in pid (\d+)", output)]


def still_runs(pid):
    """Whether a process outlasts a few seconds."""
    for _ in range(60):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        time.sleep(0.05)
    return True


def loop(run, fault, guilty=1, steps=STEP + 5, workers=0, then=None, **options):
    model = torch.nn.Linear(4, 1)
    loader = ss.Loader(torch.randn(64, 4), batch_size=8, micro_batches=4, num_workers=workers)
    pending = [IN_FORWARD[fault]] if run.rank == guilty and fault in IN_FORWARD else []

    def loss_fn(model, inputs):
        if batch.step == STEP and pending:
            mark("fault")
            pending.pop()()
        return model(inputs).square().mean()

    step = ss.Step(model, torch.optim.SGD(model.parameters(), lr=0.01), loss_fn, **options)
    mark("training")
    for batch in loader.repeat(steps=steps + (fault == "extra step" and run.rank == guilty)):
        step(batch)
        for worker in multiprocessing.active_children() if batch.step == 0 else ():
            mark("worker", worker.pid)
        if batch.step == STEP and run.rank == guilty and fault == "evaluate":
            ss.evaluate(model, loader, lambda model, inputs: {"mean": model(inputs).mean()})
        if batch.step == STEP and run.rank == guilty and fault.startswith("all_reduce"):
            mark("fault")
            all_reduce(int(fault.split()[1]))
    if then is not None:
        then()
    return ss.digest(model)


def init(timeout=120, **options):
    if timeout < 60:
        ss.init(device="cpu").close()  # On a loaded machine, processes start further apart than the timeout.
    return ss.init(device="cpu", timeout=timeout, **options)


def train(fault, guilty=1, timeout=120, warn_after=60, **options):
    with init(timeout, warn_after=warn_after) as run:
        return loop(run, fault, guilty, **options)


if __name__ == "__main__":
    fault, guilty, timeout = [*sys.argv[1:], *["1", "120"][len(sys.argv) - 2 :]]
    endless = {"steps": 10**9} if fault == "none" else {}
    # Without `with`, so that the run is closed at exit.
    loop(init(float(timeout)), fault, int(guilty), workers=1, **endless)
