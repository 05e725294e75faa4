"""For processes that samestep starts."""

import gc
import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_starting = 0


@contextmanager
def starting_children() -> Iterator[None]:
    """A process that forks inside the block never collects its parent's garbage.

    That may hold what only the parent's threads can finalize, such as a backend, and crash or hang it.
    """
    global _starting
    _starting += 1
    try:
        yield
    finally:
        _starting -= 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: gc.freeze() if _starting else None)


def end_with_parent() -> None:
    """Call it in a child of `multiprocessing`, which then exits as soon as its parent is gone."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, name="samestep-parent", daemon=True).start()
