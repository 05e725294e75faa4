"""Ends this process, from any thread and whatever its main thread is doing."""

import ctypes
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn


def die_of_sigterm() -> None:
    """As the process would have without us."""
    _restore_default(signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGTERM)


def die_within(seconds: int) -> None:
    """For an interpreter that hangs on its way out, when no thread is left to end it."""
    _restore_default(signal.SIGALRM)
    signal.alarm(seconds)


def write_report(report: str) -> None:
    """Past Python's buffers, whose locks the main thread may hold."""
    with suppress(OSError):
        os.write(2, report.encode())


def exit_now(report: str = "") -> NoReturn:
    """From any thread, and with the loader's workers."""
    die_within(3)
    write_report(report)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(1)


def _restore_default(number: int) -> None:
    """`signal.signal` works on the main thread only."""
    ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_DFL))
