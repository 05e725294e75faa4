"""One contender in processes of its own, which take a turn when told to and are idle otherwise."""

import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple


class Turn(NamedTuple):
    seconds: float  # A step.
    link_bytes: float  # A step, both ways, on the link between two namespaces.
    peak_bytes: int  # Resident, with every shared page that the process touched.


class Contestant:
    def __init__(self, name, work, hosts, micro_batches=0, script=__file__, variables=None):
        """`hosts` has each rank's network namespace, or None for this one. `script` goes through `turns`."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._folder = tempfile.TemporaryDirectory(prefix="samestep-bench-")
        self._log = Path(self._folder.name, "log").open("w+")  # noqa: SIM115
        self._connections, self._processes = [], []
        for rank, host in enumerate(hosts):
            ours, theirs = Pipe()
            command = [sys.executable, script, name, work, str(micro_batches), str(theirs.fileno())]
            process = subprocess.Popen(
                ["ip", "netns", "exec", host, *command] if host else command,
                env=os.environ | _variables(rank, hosts, port) | (variables or {}),
                cwd=self._folder.name,
                pass_fds=[theirs.fileno()],
                stdout=self._log,
                stderr=self._log,
            )
            theirs.close()
            self._connections.append(ours)
            self._processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()
        self._log.close()
        self._folder.cleanup()

    def turn(self):
        try:
            for connection in self._connections:
                connection.send(None)
            turns = [connection.recv() for connection in self._connections]
        except (EOFError, OSError):
            self._log.seek(0)
            raise RuntimeError(f"A contender failed:\n{self._log.read()}") from None
        return Turn(*map(max, zip(*turns, strict=True)))


def _variables(rank, hosts, port):
    host = hosts[rank]
    variables = {
        "RANK": rank,
        "WORLD_SIZE": len(hosts),
        "LOCAL_RANK": hosts[:rank].count(host),
        "LOCAL_WORLD_SIZE": hosts.count(host),
        "GROUP_RANK": list(dict.fromkeys(hosts)).index(host),
        "MASTER_ADDR": "10.213.0.1" if host else "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "veth0" if host else "lo",
        "OMP_NUM_THREADS": 1,
        "DS_ACCELERATOR": "cpu",
    }
    return {name: str(value) for name, value in variables.items()}


def _link_bytes():
    counters = Path("/sys/class/net/veth0/statistics").glob("[rt]x_bytes")
    return sum(int(counter.read_text()) for counter in counters)


def turns(descriptor, steps):
    """In a contender's process. What runs between two items is a turn of that many steps."""
    import torch.distributed as dist

    connection = Connection(int(descriptor))
    while connection.recv() is None:
        dist.barrier()
        sent, started = _link_bytes(), time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        dist.barrier()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        connection.send((seconds / steps, (_link_bytes() - sent) / steps, peak))


def _serve(name, work_name, micro_batches, descriptor):
    from dataclasses import replace

    import torch
    import torch.distributed as dist

    from contenders import CONTENDERS, OURS, OWN_LOOP
    from works import WORKS

    work = replace(WORKS[work_name], micro_batches=int(micro_batches) or WORKS[work_name].micro_batches)
    heap = None
    if name not in (OURS, OWN_LOOP):
        from samestep.runtime.heap import Heap

        heap = Heap(holds_gradients=True)  # What a Step does to its own process's allocator.
        torch.manual_seed(0)
        dist.init_process_group("gloo")
    with ExitStack() as cleanup:
        step = CONTENDERS[name](work, cleanup)
        for _ in turns(descriptor, work.steps_a_turn):
            for _ in range(work.steps_a_turn):
                step()
                if heap is not None:
                    heap.release_holes()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
