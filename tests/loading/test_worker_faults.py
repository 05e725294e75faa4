"""Whatever goes wrong in a worker reaches the loop as an error, and what it starts is an ordinary program."""

import gc
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import samestep as ss
from samestep.loading import isolation
from support import faults
from support.processes import agreed_on, outcomes_on, run_on

pytestmark = pytest.mark.timeout(120)


class Samples:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read()


class Stream:
    def __init__(self, read):
        self.read = read

    def __iter__(self):
        return (self.read() for _ in range(8))


def load(dataset, **options):
    return ss.Loader(dataset, batch_size=1, micro_batches=1, num_workers=1, collate_fn=list, **options)


class OneWay:
    def __reduce__(self):
        return int, ("not a number",)


def raise_a_local_class():
    class Unnamed(Exception):
        pass

    raise Unnamed("a bad sample")


CANNOT_TRAVEL = [
    (threading.Lock, "cannot pickle a micro-batch.*_thread.lock.*num_workers=0"),
    (lambda: torch.ones(1, requires_grad=True) * 2, "cannot pickle a micro-batch.*non-leaf"),
    (OneWay, "cannot be unpickled.*not a number"),
    (raise_a_local_class, "Unnamed: a bad sample"),
]


def expect_errors(kind):
    with ss.init(device="cpu"):
        for read, words in CANNOT_TRAVEL:
            with pytest.raises(RuntimeError, match=words):
                list(load(kind(read)))


@pytest.mark.parametrize("kind", [Samples, Stream])
def test_what_cannot_travel_is_an_error(kind):
    [outcome] = outcomes_on(1, expect_errors, kind)
    assert outcome.status == 0, outcome.output


def lose_a_worker(kind, how):
    """Its tensors are still in the queue, and can no longer be fetched from it."""
    with ss.init(device="cpu"):
        batches = iter(load(kind(lambda: torch.ones(3))))
        next(batches)
        time.sleep(0.3)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # As when the loop does not run on the main thread.
        [worker] = multiprocessing.active_children()
        os.kill(worker.pid, how)
        list(batches)


@pytest.mark.parametrize("kind", [Samples, Stream])
def test_a_dead_worker_is_named(kind):
    [outcome] = outcomes_on(1, lose_a_worker, kind, signal.SIGKILL)
    assert "RuntimeError: A loader worker (pid " in outcome.error
    assert "died: it got SIGKILL" in outcome.error


@pytest.mark.parametrize("kind", [Samples, Stream])
def test_the_workers_of_a_loader_in_a_cycle_end_by_themselves(kind):
    others = set(multiprocessing.active_children())
    loader = load(kind(int))
    next(iter(loader))
    [worker] = set(multiprocessing.active_children()) - others
    loader.cycle = loader
    del loader
    gc.collect()
    assert worker.exitcode == 0  # Not killed, as one is that torch has waited for in vain.


def test_a_pytorch_that_keeps_its_worker_info_elsewhere_is_an_error(monkeypatch):
    monkeypatch.setattr(isolation, "worker", SimpleNamespace())
    with pytest.raises(RuntimeError, match="cannot use loader workers with PyTorch"):
        list(load(Samples(int)))


def end_programs():
    statuses = []
    for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
        program = subprocess.Popen(["sleep", "5"])
        program.send_signal(number)
        statuses.append(program.wait() == -number)
    if (fork := os.fork()) == 0:
        time.sleep(5)
        os._exit(0)
    os.kill(fork, signal.SIGTERM)
    return [*statuses, os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]) == -signal.SIGTERM]


def test_a_program_that_the_dataset_starts_obeys_signals(run):
    assert list(next(iter(load(Samples(end_programs))))) == [[[True] * 4]]


class HoldsTheGilLater(Samples):
    def __getitem__(self, index):
        time.sleep(0.5 * bool(index))  # For the first to be sent.
        return sum(range(10**15 if index else 0))


def leave_a_stuck_worker():
    with ss.init(device="cpu"):
        leave_a_stuck_worker.loader = load(HoldsTheGilLater(None), shuffle=False)
        batches = iter(leave_a_stuck_worker.loader)
        next(batches)
        time.sleep(1)
        return multiprocessing.active_children()[0].pid


def test_a_stuck_worker_does_not_hold_up_the_exit():
    assert not faults.still_runs(agreed_on(1, leave_a_stuck_worker))


class EndsAChild:
    def __init__(self):
        self.cycle, self.home = self, os.getpid()

    def __del__(self):
        if os.getpid() != self.home:
            os._exit(3)


def read_beside_garbage():
    loader = ss.Loader(list(range(4)), batch_size=4, micro_batches=1, num_workers=1)
    gc.disable()
    EndsAChild()
    os.register_at_fork(after_in_child=gc.collect)
    return [batch.size for batch in loader]


def test_a_worker_never_collects_its_parents_garbage():
    assert run_on(1, read_beside_garbage) == [[4]]
