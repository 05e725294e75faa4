"""For processes that samestep starts."""

import multiprocessing
import os
import threading


def end_with_parent() -> None:
    """Call it in a child of `multiprocessing`, which then exits as soon as its parent is gone."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, name="samestep-parent", daemon=True).start()
