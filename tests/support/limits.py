"""Runs code that hostile input must not be able to keep busy."""

import subprocess
import sys

_CAPS = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
"""


def output_under_caps(code, *arguments):
    """In a new interpreter with 1 GiB of memory and 20 s of processor time. The code must not need torch."""
    command = [sys.executable, "-c", _CAPS + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.splitlines()
