"""Real processes for tests."""

import faulthandler
import importlib
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from support.forking import fork

ROOT = Path(__file__).parents[2]
# Seconds after which a job counts as hung.
PATIENCE = float(os.environ.get("SAMESTEP_TEST_PATIENCE", 240))
# As `env`, or in pytest's own environment, it puts a job under NCCL's rules: see strict.py.
STRICT = {"SAMESTEP_TEST_BACKEND": "strict"}


@dataclass
class Outcome:
    value: object
    error: str | None  # The traceback, if the function raised.
    status: int
    output: str


class Job:
    """`function(*args, **kwargs)` on `size` processes that see torchrun's variables.

    `hosts` names each rank's host, such as "abab"; `env` adds variables.
    """

    def __init__(self, size, function, *args, env=None, hosts=None, **kwargs):
        self._folder = tempfile.TemporaryDirectory(prefix="samestep-job-")
        self._paths = [Path(self._folder.name, str(rank)) for rank in range(size)]
        port = free_port()
        self.processes = []
        for rank, path in enumerate(self._paths):
            variables = {**os.environ, **_placement(rank, size, port, hosts), **(env or {})}
            self.processes.append(fork(function, _main, function, args, kwargs, variables, path))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def output(self, rank):
        log = self._paths[rank].with_suffix(".log")
        return log.read_text() if log.exists() else ""

    def wait_for(self, words, rank=0):
        """Until that rank has printed them."""
        deadline = time.monotonic() + PATIENCE
        while words not in self.output(rank):
            running = self.processes[rank].is_alive() and time.monotonic() < deadline
            assert running or words in self.output(rank), self._stacks()
            time.sleep(0.05)

    def wait(self, timeout=PATIENCE):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        outcomes = []
        for rank, (process, path) in enumerate(zip(self.processes, self._paths, strict=True)):
            assert not process.is_alive(), f"rank {rank} still runs after {timeout} s:\n{self._stacks()}"
            value, error = pickle.loads(path.read_bytes()) if path.exists() else (None, None)
            outcomes.append(Outcome(value, error, process.exitcode, self.output(rank)))
        return outcomes

    def _stacks(self):
        """Every log, after each process that is left, and its workers, has said where it is."""
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                if process.is_alive():
                    for member in (parent := psutil.Process(process.pid), *parent.children()):
                        member.send_signal(signal.SIGUSR2)
                        time.sleep(0.1)
        return "\n".join(f"rank {rank}:\n{self.output(rank)}" for rank in range(len(self.processes)))


def outcomes_on(size, function, *args, patience=PATIENCE, **kwargs):
    with Job(size, function, *args, **kwargs) as job:
        return job.wait(patience)


def run_on(size, function, *args, **kwargs):
    """What each rank returned. Every rank must succeed."""
    outcomes = outcomes_on(size, function, *args, **kwargs)
    report = "\n".join(f"rank {rank}, status {o.status}:\n{o.output}" for rank, o in enumerate(outcomes))
    assert all(outcome.status == 0 for outcome in outcomes), report
    return [outcome.value for outcome in outcomes]


def agreed_on(size, function, *args, **kwargs):
    """The one value that every rank returned."""
    first, *others = run_on(size, function, *args, **kwargs)
    assert all(other == first for other in others), [first, *others]
    return first


def errors_on(size, function, *args, **kwargs):
    """What each rank printed. Every rank must fail."""
    outcomes = outcomes_on(size, function, *args, **kwargs)
    assert all(outcome.status != 0 for outcome in outcomes), outcomes
    return [outcome.output for outcome in outcomes]


def all_at_once(**cases):
    """What each function returned, by name. For jobs that mostly wait."""
    with ThreadPoolExecutor(len(cases)) as pool:
        futures = {name: pool.submit(case) for name, case in cases.items()}
    return {name: future.result() for name, future in futures.items()}


def samestep(*arguments, **options):
    """Run the real command."""
    command = [sys.executable, "-m", "samestep", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **{"timeout": 500, **options})


def free_port():
    """Below the range that the kernel hands out, where another test's sockets could take it first."""
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _placement(rank, size, port, hosts):
    names = hosts or "a" * size
    variables = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": names[:rank].count(names[rank]),
        "LOCAL_WORLD_SIZE": names.count(names[rank]),
        "MASTER_PORT": port,
        **({"SAMESTEP_HOST": names[rank]} if hosts else {}),
    }
    return {name: str(value) for name, value in variables.items()}


def _main(function, args, kwargs, variables, path):
    os.environ.clear()
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)  # For loader workers.
    with path.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.register(signal.SIGUSR2, 2)
    try:
        if os.environ.get("SAMESTEP_TEST_BACKEND") == "strict":
            importlib.import_module("support.strict").install()
        path.write_bytes(pickle.dumps((function(*args, **kwargs), None)))
    except Exception:
        path.write_bytes(pickle.dumps((None, traceback.format_exc())))
        raise
