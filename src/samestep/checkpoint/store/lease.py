"""One job to a folder.

A lock turns a second job away at once, and the kernel frees it however its holder dies. An object store has
no such lock, and a lease would delay every resume, so there the later job takes over and the earlier one
stops before it writes again. So does a later round of one job, whose earlier host may still live.
"""

import errno
import fcntl
import json
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from samestep.checkpoint.store.folder import Folder, Slot
from samestep.checkpoint.store.joint import jointly
from samestep.checkpoint.store.options import Options
from samestep.errors import CheckpointError
from samestep.runtime.comm.errors import name_ranks
from samestep.runtime.comm.group import Group
from samestep.runtime.link import confirm_round, current_link

_LOCK, _OWNER = ".samestep-lock", ".samestep-owner"
# Seconds for a killed job to let go, and for a file system to show a new file.
PATIENCE = 5.0
# So many times that between hosts. NFS caches a folder for 60 s, and keeps a dead host's lock for 90 s.
_BETWEEN_HOSTS = 20
_MOST_AVOIDED = 64
# Linux's type, whence, start and length. A length of 0 is the whole file.
_FLOCK = struct.Struct("hhqq40x")
_locked_here: dict[Path, IO[bytes]] = {}


def open_folder(group: Group, options: Options, cleanup: ExitStack) -> tuple[bytes | None, list[Slot]]:
    """Take the folder until `cleanup` closes. A joint call.

    Returns this job's token, unless it only reads, and the checkpoints that it may resume from.
    """
    folder = options.folder
    together = partial(jointly, group, "Checkpoints()", f"Cannot use {folder}")
    token, slots = together(lambda: _take_over(options, cleanup) if group.rank == 0 else (None, []))[0]
    if token is None:
        return None, slots
    # Listing a folder makes an NFS client forget that a name was absent.
    is_remote = 0 not in group.neighbours

    def sees() -> bool:
        return _OWNER in folder.names() and _owner(folder) == token

    seen = together(lambda: _eventually(sees, between_hosts=is_remote))
    if blind := [rank for rank, found in enumerate(seen) if not found]:
        hosts = ", ".join(dict.fromkeys(group.members[rank].host for rank in blind))
        raise CheckpointError(
            f"Not every process sees the same {folder}: {name_ranks(blind)} (on {hosts}) cannot read what "
            "rank 0 wrote there. Use a shared file system or a URL, under one name for all ranks."
        )
    return token, slots


def avoided(token: bytes) -> list[Slot]:
    """Those that a lost host had begun, and may yet write to."""
    return [Slot(*each) for each in json.loads(token).get("avoid", ())]


def confirm(folder: Folder, token: bytes) -> None:
    if (owner := _owner(folder)) is None:
        raise CheckpointError(f"{folder} was removed or unmounted while this job was using it.")
    if owner != token:
        raise _in_use(folder)


def _take_over(options: Options, cleanup: ExitStack) -> tuple[bytes | None, list[Slot]]:
    folder = options.folder
    if options.read_up_to is not None:
        return None, [slot for slot in folder.published() if slot.step <= options.read_up_to]
    link = current_link()
    held = _holder(folder) if link is not None else {}
    is_restart = (
        link is not None and held.get("job") == link.round.job and held.get("round") != link.round.number
    )
    if not (options.resume or is_restart) and (found := folder.published()):
        raise CheckpointError(
            f"resume=False, but {folder} already has a checkpoint of step {found[-1].step}. Use a new "
            "folder, or pass resume=True to continue that run."
        )
    owner: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid(), "token": secrets.token_hex(16)}
    if link is not None:
        confirm_round()
        owner |= {"job": link.round.job, "round": link.round.number}
        owner["avoid"] = held.get("avoid", []) if held.get("job") == link.round.job else []
    may_live = link is not None and is_restart and link.round.has_hosts
    # The lock's length names the job, since a host may be frozen before it has written its token.
    length = int(link.round.job, 16) // 4 + 1 if link is not None and link.round.has_hosts else 0
    try:
        if folder.local:
            is_unnamed = length and held.get("job") != owner["job"] and _locked_length(folder.local) == length
            if may_live or is_unnamed:  # A host that is frozen or cut off keeps its lock.
                (folder.local / _LOCK).unlink(missing_ok=True)
            _lock(folder, folder.local, length, cleanup)
        folder.publish(_OWNER, token := json.dumps(owner).encode())
    except PermissionError:
        # Mountpoint for S3 will not open an earlier attempt's files. A new one shows its real lack: rename.
        if folder.local:
            folder.publish(probe := f".samestep-probe-{owner['token']}", b"")
            (folder.local / probe).unlink()
        raise
    slots = {slot: is_whole and slot not in avoided(token) for slot, is_whole in folder.slots().items()}
    confirm_round()  # Or one of those may be a later round's.
    if may_live and (begun := [slot for slot, is_whole in slots.items() if not is_whole]):
        owner["avoid"] = sorted({*avoided(token), *begun})[-_MOST_AVOIDED:]
        folder.publish(_OWNER, token := json.dumps(owner).encode())
    for slot, published in slots.items():
        if not published:
            folder.remove(slot)
    return token, [slot for slot, published in slots.items() if published]


def _lock(folder: Folder, path: Path, length: int, cleanup: ExitStack) -> None:
    path.mkdir(parents=True, exist_ok=True)
    path = path.resolve()
    file = cleanup.enter_context((path / _LOCK).open("ab", buffering=0))
    _locked_here[path] = file
    cleanup.callback(_locked_here.pop, path, None)

    def acquire() -> bool:
        try:
            _lock_open_file(file, length)
        except OSError as error:  # Any other code means no locks here, and the token has to do.
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True

    holder = {} if acquire() else _holder(folder)
    if not _eventually(acquire, between_hosts=holder.get("host") not in (None, socket.gethostname())):
        raise _in_use(folder)


def _lock_open_file(file: IO[bytes], length: int) -> None:
    """Not `lockf`, whose lock goes when the process closes any descriptor of the file, as a copy does."""
    if (command := getattr(fcntl, "F_OFD_SETLK", None)) is None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    else:
        # Unlike flock, this reaches other hosts wherever lockf does.
        fcntl.fcntl(file, command, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, length))


def _locked_length(path: Path) -> int | None:
    with suppress(OSError), (path / _LOCK).open("ab") as file:
        found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0))
        return int(_FLOCK.unpack(found)[3])
    return None


def _leave_locks_to_parent() -> None:
    """A loader worker would keep the lock after its job was killed."""
    while _locked_here:
        _locked_here.popitem()[1].close()


os.register_at_fork(after_in_child=_leave_locks_to_parent)


def _owner(folder: Folder) -> bytes | None:
    try:
        return folder.read(_OWNER)
    except OSError as error:  # NFS may still know the file that a new owner has replaced.
        if error.errno != errno.ESTALE and not isinstance(error, FileNotFoundError):
            raise
        return None


def _holder(folder: Folder) -> dict[str, object]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(_owner(folder) or b""))
    return {}


def _in_use(folder: Folder) -> CheckpointError:
    who = f" (process {held.get('pid')!r} on {held.get('host')!r})" if (held := _holder(folder)) else ""
    return CheckpointError(
        f"Another job{who} is using {folder}. Stop one of the two, or give each a folder of its own."
    )


def _eventually(holds: Callable[[], bool], *, between_hosts: bool) -> bool:
    deadline = time.monotonic() + PATIENCE * (_BETWEEN_HOSTS if between_hosts else 1)
    while not holds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
