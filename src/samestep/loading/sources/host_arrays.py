"""Arrays that one process of a host works out, and that the others map."""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from filelock import FileLock
from numpy.typing import NDArray

from samestep.order.seeds import fingerprint
from samestep.runtime.run import active_context
from samestep.shards.disk import default_cache

Arrays = Sequence[NDArray[Any]]

_calls: Counter[str] = Counter()


def once_per_host(key: str, make: Callable[[], Arrays]) -> Arrays:
    """The nth call with one key gives the same arrays on all of a host's processes.

    It is no joint call, so it also serves inside `main_first`, or where only some processes ask.
    """
    context = active_context()
    if context is None or len(context.group.neighbours) == 1:
        return make()
    _calls[key] += 1
    first = context.group.members[context.group.neighbours[0]]
    host = Path(default_cache()).expanduser() / "plans" / fingerprint(repr(first.host_key).encode())
    try:
        job = host / f"{first.pid}-{_started(first.pid)}"
        folder = job / fingerprint(f"{key}/{_calls[key]}".encode())
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "lock").acquire()
    except (OSError, psutil.Error, NotImplementedError):
        return make()  # Sharing only saves time.
    context.cleanup.callback(partial(shutil.rmtree, job, ignore_errors=True))
    with lock:
        with suppress(OSError):
            count = int((folder / "count").read_text())
            return [np.asarray(np.load(folder / f"{n}.npy", mmap_mode="r")) for n in range(count)]
        arrays = make()
        with suppress(OSError):
            _remove_ended(host)
            for number, array in enumerate(arrays):
                np.save(folder / f"{number}.npy", array, allow_pickle=False)
            (folder / "part").write_text(str(len(arrays)))
            (folder / "part").rename(folder / "count")
        return arrays


def _started(pid: int) -> int:
    """Tells a process from an earlier one with its id."""
    return round(100 * float(psutil.Process(pid).create_time() - psutil.boot_time()))


def _remove_ended(host: Path) -> None:
    """A job that was killed has left its folder."""
    for job in host.iterdir():
        pid = job.name.partition("-")[0]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(job, ignore_errors=True)
