"""Keeps glibc's allocator from costing a CPU step time or memory. No bit of a result depends on it."""

import ctypes
import platform
import time

import numpy as np
import psutil

from samestep.runtime.run import active_context

# Just under the most that glibc's own tuning accepts.
_LARGEST_REUSED_BYTES = 31 * 2**20
_LEAST_GROWTH_BYTES = 32 * 2**20
_LEAST_GROWTH_SHARE = 1 / 16
_SECONDS_BETWEEN_LOOKS = 0.1


class Heap:
    """A step frees each gradient as soon as it is folded, which glibc handles badly in two ways."""

    def __init__(self, *, holds_gradients: bool) -> None:
        context = active_context()
        wanted = holds_gradients and (context is None or context.settings.tune_heap)
        self._libc = ctypes.CDLL(None) if wanted and platform.libc_ver()[0] == "glibc" else None
        self._process, self._next_look = psutil.Process(), 0.0
        # The most that a step has needed right after a trim.
        self._needed, self._just_trimmed = 0, True
        if self._libc is not None:
            # glibc returns free memory to the kernel, to fault it in again in the next backward, unless it
            # has seen a block of half that size freed. This one is never touched.
            np.empty(_LARGEST_REUSED_BYTES, dtype=np.uint8)

    def release_holes(self) -> None:
        """Call it between steps.

        An aligned tensor does not fit the hole that one of its own size left, once small objects settle
        around it. Such holes can pile up at one a step, so their pages go back when memory has grown.
        """
        if self._libc is None or (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        memory = self._process.memory_info()
        private = memory.rss - memory.shared
        if self._just_trimmed:
            self._needed, self._just_trimmed = max(self._needed, private), False
        elif private - self._needed > max(_LEAST_GROWTH_BYTES, self._needed * _LEAST_GROWTH_SHARE):
            self._libc.malloc_trim(0)
            self._just_trimmed = True
