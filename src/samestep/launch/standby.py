"""A process that has done the script's imports, and forks the job's processes, so that a restart is quick.

Its arguments are a socket's descriptor, the launcher's id, the imports to leave out, and the command.
"""

import builtins
import gc
import json
import os
import random
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import samestep
from samestep.launch.imports import leading_imports
from samestep.runtime import link
from samestep.runtime.stop.die_with_parent import die_with_parent

# What a library must not read as it is imported, since the next round has other values.
_OF_A_ROUND = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_PORT"})
# Lightning and torchmetrics keep it as this function's `rank`, which can be set again: here, from which one.
_RANK_KEEPER = "rank_zero_only"
_kept_ranks: dict[Any, str] = {}
_KEEPING = (".utilities.rank_zero", "torchmetrics.utilities.prints")
# The first word of the state that NumPy takes from the system.
_UNSEEDED = 2**31
_LONGEST_TRACEBACK = 8000
# What a first step imports.
_LATER = (
    *(f"from samestep import {name}" for name in ("init", "Step", "Loader", "Checkpoints")),
    *(f"import samestep.diagnose.checks.{name}" for name in ("data", "passes")),
    "import torch._dynamo",
)


def main() -> None:
    descriptor, launcher, left_out, *command = sys.argv[1:]
    line, script = socket.socket(fileno=int(descriptor)), Path(command[0])
    sys.argv = command
    (statements, is_settled), unseeded = leading_imports(script), random.getstate()
    is_ours = is_settled and any("torch" in each or samestep.__name__ in each for each in statements)
    sys.path.insert(0, str(script.resolve().parent))
    for statement in (*statements, *_LATER * is_ours):
        if statement not in json.loads(left_out) and not _import(statement):
            others = [*json.loads(left_out), statement]
            os.execv(sys.executable, [*sys.orig_argv[: -len(command) - 1], json.dumps(others), *command])
    state = random.getstate()
    gc.freeze()  # Or a collection in a fork would copy every page.
    link.send(line, {"kind": "ready"})
    for message, file in link.messages(line):
        if _fork(line, int(launcher)):
            line.close()
            _seed_anew(None if state == unseeded else state)
            _run(script, message["variables"], file)
            return
        if file is not None:
            os.close(file)


def _import(statement: str) -> bool:
    """Returns whether forks can still be made. What fails here fails again in the script."""
    devices = _open_devices()
    try:
        with _noting_variables() as read:
            exec(statement, {})
    except BaseException:
        return False
    # CUDA, once it has opened its device, does not work in a fork.
    return not read & _OF_A_ROUND and threading.active_count() == 1 and _open_devices() == devices


@contextmanager
def _noting_variables() -> Iterator[set[str]]:
    """Those that are asked for by name."""
    read: set[str] = set()

    class Noting(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            if not str((reader := _reader()).f_globals.get("__name__")).endswith(_KEEPING):
                read.add(name)
            elif name in _OF_A_ROUND:
                _kept_ranks.setdefault(reader.f_globals[_RANK_KEEPER], name)
            return str(super().__getitem__(name))

    plain, os.environ.__class__ = type(os.environ), Noting
    try:
        yield read
    finally:
        os.environ.__class__ = plain


def _reader() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen "):
        frame = frame.f_back
    return frame


def _open_devices() -> set[str]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{name}"))
    return {path for path in found if path.startswith("/dev/") and not path.endswith(("null", "random"))}


def _fork(line: socket.socket, launcher: int) -> bool:
    """Twice, so that the launcher is the parent. Returns True in the new process."""
    if between := os.fork():
        os.waitpid(between, 0)
        return False
    parent = os.getpid()
    if child := os.fork():
        link.send(line, {"kind": "started", "pid": child})
        os._exit(0)
    os.setsid()
    while os.getppid() == parent:
        time.sleep(0.001)
    die_with_parent(launcher)
    return True


def _run(script: Path, variables: dict[str, Any], file: int | None) -> None:
    """As `python script` does."""
    variables[link.VARIABLE] = json.dumps([file, *variables[link.VARIABLE]])
    os.environ.update(variables)
    for keeper, name in _kept_ranks.items():
        keeper.rank = int(os.environ[name])
    sys.modules["__main__"] = module = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path := os.path.abspath(script))
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.excepthook = _reporting(sys.excepthook)
    exec(compile(script.read_bytes(), path, "exec", dont_inherit=True), vars(module))


def _seed_anew(state: Any) -> None:
    """A new process has generators of its own, unless an import has seeded them, as to this `state`."""
    if state is not None:  # Python has seeded its own for the fork.
        random.setstate(state)
    if (numpy := sys.modules.get("numpy.random")) and numpy.get_state()[1][0] == _UNSEEDED:
        numpy.seed()


def _reporting(hook: Any) -> Any:
    def report(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        while trace.tb_next and trace.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            trace = trace.tb_next
        hook(kind, error.with_traceback(trace), trace)
        if (line := link.current_link()) is not None:
            text = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]
            line.tell("error", error=kind.__name__, traceback=text, step=line.step)

    return report


if __name__ == "__main__":
    main()
