"""Runs real launchers, with nothing exported for them, and watches what they start."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from support.processes import ROOT

DIGITS = [sys.executable, str(ROOT / "examples/digits.py")]
FAULTS = [sys.executable, str(ROOT / "tests/support/faults.py")]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
_EXPORTED_FOR_OTHER_TESTS = ("MASTER_ADDR", "GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS")


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if name not in _EXPORTED_FOR_OTHER_TESTS}
    return {**inherited, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **variables}


class Launch:
    """A command in the background. Leaving the block ends it, with all that it started."""

    def __init__(self, *command, cwd=None, **variables):
        self._log = tempfile.NamedTemporaryFile("a", prefix="samestep-launch-")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            cwd=cwd,
            env=environment(**variables),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait(self, timeout=300):
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(timeout)
        raise AssertionError(f"still runs after {timeout} s:\n{self.output}")

    def wait_for(self, text, count=1):
        until(lambda: self.output.count(text) >= count or self.process.poll() is not None)
        assert self.output.count(text) >= count, self.output


def output_of(*command, **options):
    with Launch(*command, **options) as launch:
        assert launch.wait() == 0, launch.output
        return launch.output


def digest_in(output):
    [digest] = re.findall(r"\bdigest (\w+)", output)
    return digest


def until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
