"""`spawn`: one function on several new processes, for notebooks.

They are fresh interpreters, because a fork of a process that has run torch's threads can hang.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from samestep.arguments import whole_number
from samestep.launch import spawned
from samestep.launchers.placement import LOOPBACK
from samestep.runtime.comm.errors import JobError
from samestep.runtime.join import network
from samestep.runtime.join.rendezvous import serve_store
from samestep.runtime.stop.die_with_parent import dying_with_parent

T = TypeVar("T")
# With `-m`, the notebook's classes would seem to come from a file of samestep's, which would be `__main__`.
_PROGRAM = f"from {spawned.__name__} import main; main()"
_STORE_SECONDS = 600
# For the other processes to report, once one has failed.
_GRACE_SECONDS = 5
_POLL_SECONDS = 0.05


def spawn(function: Callable[..., T], /, *args: Any, processes: int, **kwargs: Any) -> T:
    """Call `function(*args, **kwargs)` on new processes of this host, and return rank 0's result.

    It is the launcher for notebooks. The function calls `init` as a script would. Each process gets a copy of
    it, of its arguments and of the variables that it names, made by cloudpickle. What the processes print is
    shown here, and tensors in the result come back on the CPU.

    An interrupt goes on to the processes, so that an open `Checkpoints` saves. A second one kills them.

    Args:
        function: It may be defined in a cell.
        processes: How many to start.

    Raises:
        Exception: Whatever the first process to fail raised, with its traceback as a note.
        JobError: A process died or exited with a failure, or its exception cannot be copied.
    """
    size = whole_number("processes", processes, 1)
    if not callable(function):
        raise TypeError(f"spawn needs a function, not {type(function).__name__}. Pass train, not train().")
    with tempfile.TemporaryDirectory(prefix="samestep-spawn-") as name, ExitStack() as cleanup:
        folder = Path(name)
        spawned.write_call(folder, function, args, kwargs)
        job = _Job(folder, size, cleanup)
        try:
            failed = job.wait(_GRACE_SECONDS)
        except KeyboardInterrupt:
            for process in job.processes:
                process.send_signal(signal.SIGINT)
            job.wait(grace=float("inf"))
            raise
        cleanup.close()
        if failed is None:
            result: T = spawned.read_result(folder)
            return result
        status = job.processes[failed].returncode
        fate = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        raise spawned.read_first_error(folder) or JobError(f"Rank {failed} {fate}.")


class _Job:
    """The running processes. `cleanup` kills those that are left."""

    def __init__(self, folder: Path, size: int, cleanup: ExitStack) -> None:
        self._store = serve_store(LOOPBACK, _STORE_SECONDS)
        cleanup.callback(delattr, self, "_store")  # A notebook keeps the last traceback, and so this object.
        paths = folder / "stdout", folder / "stderr"
        stdout, stderr = (cleanup.enter_context(path.open("ab")) for path in paths)
        self._outputs = [cleanup.enter_context(path.open(errors="replace", newline="")) for path in paths]
        self.processes: list[subprocess.Popen[bytes]] = []
        for rank in range(size):
            process = subprocess.Popen(
                dying_with_parent(sys.executable, "-u", "-P", "-c", _PROGRAM, str(folder)),
                env=_environment(rank, size, self._store.port),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                # Jupyter interrupts its whole process group, which would make one interrupt count twice.
                start_new_session=True,
            )
            cleanup.callback(_kill, process)
            self.processes.append(process)

    def wait(self, grace: float) -> int | None:
        """Show their output until all end, or for `grace` seconds after one fails. Returns that rank."""
        failed, deadline = None, float("inf")
        while True:
            codes = [process.poll() for process in self.processes]
            for output, shown in zip(self._outputs, (sys.stdout, sys.stderr), strict=True):
                if text := output.read():
                    print(text, end="", file=shown, flush=True)
            if failed is None and any(codes):
                # A death by a signal is likelier the cause than an exit with an error.
                _, failed = min((code, rank) for rank, code in enumerate(codes) if code)
                deadline = time.monotonic() + grace
            if None not in codes or time.monotonic() > deadline:
                return failed
            time.sleep(_POLL_SECONDS)


def _environment(rank: int, size: int, port: int) -> dict[str, str]:
    """torchrun's variables, for a store that the launcher serves."""
    return {
        "OMP_NUM_THREADS": "1",
        **os.environ,
        **network.choose_interfaces(LOOPBACK),
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With its loader workers."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
