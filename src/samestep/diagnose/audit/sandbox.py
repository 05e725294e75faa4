"""Keeps an audited script from changing the user's files, whatever it writes them with.

torch.save, safetensors and child processes open files where Python cannot see it, so the kernel has to.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from samestep.diagnose.audit import confine
from samestep.shards.disk import default_cache
from samestep.text import PrintableError

_CONFINE = [sys.executable, "-I", "-S", confine.__file__]
_WAY_OUT = (
    "To let it write where it would, pass --in-place, and give it other output paths than a real run's."
)


class AuditError(PrintableError, RuntimeError):
    """The script could not be checked."""


class Sandbox(NamedTuple):
    # What goes before each process's command line.
    prefix: Sequence[str] = ()
    # What to say if the script fails for want of leave to write.
    advice: str = ""


@contextmanager
def sandboxed(command: Sequence[str], scratch: Path, *, in_place: bool) -> Iterator[Sandbox]:
    """Processes in one sandbox see each other's writes, which go when it does. Those to `scratch` stay."""
    if in_place:
        yield Sandbox()
        return
    # Or each run would download its data and models again.
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"), default_cache()
    writable = [os.path.realpath(path) for path in (scratch, *caches) if path.is_dir()]
    named = [word.rpartition("=")[2] for word in command]
    likely = [os.path.realpath(path) for path in (".", str(Path.home()), tempfile.gettempdir(), *named)]
    with (
        tempfile.TemporaryDirectory(dir=scratch) as layers,
        subprocess.Popen(
            [*_CONFINE, "overlay", os.path.realpath(layers), *writable, "--", *likely],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as holder,
    ):
        assert holder.stdout is not None
        if (said := holder.stdout.readline().strip()) == confine.READY:
            yield Sandbox(
                [*_CONFINE, "enter", str(holder.pid), "--"],
                f"Some folders are read-only, or cannot be renamed. {_WAY_OUT}",
            )
        elif confine.can_forbid():
            advice = (
                f"This system gives it no view of the files of its own ({said}), so it may only read them."
            )
            yield Sandbox([*_CONFINE, "forbid", layers, *writable, "--"], f"{advice} {_WAY_OUT}")
        else:
            raise AuditError(
                f"This system cannot keep the script from changing your files ({said}). {_WAY_OUT}"
            )
