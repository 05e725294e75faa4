"""Linux's means to confine a process's writes, as a program that needs only the standard library.

`overlay LAYERS WRITABLE... -- LIKELY...` holds a mount namespace in which writes land in LAYERS, until its
input closes. `enter PID -- COMMAND...` runs a command in there. Where namespaces are not allowed, as in
Docker, `forbid TEMPORARY WRITABLE... -- COMMAND...` runs a command whose other writes fail.
"""

import ctypes
import errno
import os
import re
import struct
import sys
from contextlib import suppress
from pathlib import Path

READY = "ready"
# Devices, shared memory and the kernel's own files, which are nobody's results.
_LEFT_ALONE = ("/dev", "/proc", "/sys")
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
# System calls that glibc need not wrap. Their numbers are the same on every architecture.
_MOUNT_SETATTR, _CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 442, 444, 445, 446
_NO_NEW_PRIVILEGES, _CURRENT_FOLDER, _NO_AUTOMOUNT = 38, -100, 0x800
_ONLY_PATH = getattr(os, "O_PATH", 0)
# Landlock's rights to write, remove, make, move and truncate, which its third version has all of.
_CHANGES, _LANDLOCK_VERSION = 0b111_1111_1111_0010, 3


def can_forbid() -> bool:
    with suppress(OSError):
        return sys.platform == "linux" and _call("syscall", _CREATE_RULESET, 0, 0, 1) >= _LANDLOCK_VERSION
    return False


def _overlay(layers: str, writable: list[str], likely: list[str]) -> None:
    """Everything becomes read-only first, so what takes no overlay is safe too."""
    for path in likely:
        os.path.exists(f"{path}/.")  # What is mounted on demand must be mounted now.
    is_privileged = _unshare()
    mounts = _mounts()
    lowers = {}
    for folder in _folders(mounts, likely, is_privileged=is_privileged):
        with suppress(OSError):
            lowers[folder] = _handle(folder)
    for point in mounts:
        if not _is_under(point, _LEFT_ALONE):
            try:
                _set_read_only(point, True)
            except OSError as error:
                # Unless the script cannot reach it either, or a later mount covers it.
                if error.errno not in (errno.ENOENT, errno.EACCES, errno.EINVAL, errno.ESTALE):
                    raise
    kept = {}
    for path in writable:
        with suppress(OSError):
            _call("mount", path, path, 0, _BIND | _RECURSIVE, 0)
            _set_read_only(path, False)
            kept[path] = _handle(path)
    top, done = _handle(layers), 0
    for number, (folder, lower) in enumerate(lowers.items()):
        upper, work = f"{top}/{number}", f"{top}/{number}.work"
        os.mkdir(upper)
        os.mkdir(work)
        options = f"lowerdir={lower},upperdir={upper},workdir={work}"
        # Only with redirects can a folder be renamed, and they take privileges that may fall short.
        for more in (",redirect_dir=on", "") if is_privileged else (",userxattr",):
            with suppress(OSError):
                _call("mount", "overlay", folder, "overlay", 0, options + more)
                done += 1
                break
    if not done:
        raise OSError(f"{layers} takes no overlay")
    for path, handle in kept.items():
        _call("mount", handle, path, 0, _BIND | _RECURSIVE, 0)


def _unshare() -> bool:
    """Whether it took no namespace of users, in which other users' files cannot be copied."""
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS)
        is_privileged = True
    except PermissionError:
        _call("unshare", _NEW_MOUNTS | _NEW_USERS)
        is_privileged = False
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _call("mount", 0, "/", 0, _SLAVE | _RECURSIVE, 0)  # Nothing that follows reaches the host's mounts.
    return is_privileged


def _mounts() -> dict[str, str]:
    """The type of each, by its path."""
    found: dict[str, str] = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind, *_ = line.split(b" ")
        name = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point))
        found[name] = kind.decode()
    return found


def _folders(mounts: dict[str, str], likely: list[str], *, is_privileged: bool) -> list[str]:
    """Those to overlay, outermost first. An overlay would hide the mounts below it, and break sockets."""
    holding = {str(parent) for point in mounts for parent in Path(point).parents}
    folders = {point for point in mounts if mounts[point] != "autofs"}
    for parent in holding:
        if mounts.get(parent) != "autofs" and not _is_under(parent, _LEFT_ALONE):
            with suppress(OSError):
                folders.update(
                    entry.path for entry in os.scandir(parent) if entry.is_dir(follow_symlinks=False)
                )
    for path in () if is_privileged else map(Path, likely):
        # A write copies the folders above its file too, which fails for another user's or group's.
        for folder in reversed([path, *path.parents]):
            with suppress(OSError):
                owners = {(status.st_uid, status.st_gid) for status in (folder.stat(), folder.parent.stat())}
                if os.access(folder, os.W_OK) and owners != {(os.geteuid(), os.getegid())}:
                    folders.add(str(folder))
    usable = (folder for folder in folders - holding if not _is_under(folder, (*_LEFT_ALONE, "/run")))
    return sorted(usable, key=len)


def _set_read_only(point: str, wanted: bool) -> None:
    change = struct.pack("4Q", wanted, not wanted, 0, 0)
    _call("syscall", _MOUNT_SETATTR, _CURRENT_FOLDER, point, _NO_AUTOMOUNT, change, len(change))


def _enter(holder: str) -> None:
    folder = os.getcwd()
    for kind in "user", "mnt":
        if not os.path.samefile(theirs := f"/proc/{holder}/ns/{kind}", f"/proc/self/ns/{kind}"):
            _call("setns", os.open(theirs, os.O_RDONLY), 0)
    os.chdir(folder)


def _forbid(temporary: str, writable: list[str]) -> None:
    os.environ["TMPDIR"] = temporary
    rules = _call("syscall", _CREATE_RULESET, struct.pack("Q", _CHANGES), 8, 0)
    for path in filter(os.path.isdir, (*_LEFT_ALONE, *writable)):
        _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", _CHANGES, os.open(path, _ONLY_PATH)), 0)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, rules, 0)


def _handle(folder: str) -> str:
    """A path that leads to the folder as it is now, whatever is mounted over it later."""
    return f"/proc/self/fd/{os.open(folder, _ONLY_PATH | os.O_DIRECTORY)}"


def _is_under(path: str, folders: tuple[str, ...]) -> bool:
    return any(map(Path(path).is_relative_to, folders))


def _call(name: str, *arguments: int | str | bytes) -> int:
    given = (ctypes.c_long(each) if isinstance(each, int) else os.fsencode(each) for each in arguments)
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*given)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"{name}: {os.strerror(code)}")
    return result


def _main(task: str, first: str, *rest: str) -> None:
    writable, others = list(rest[: rest.index("--")]), list(rest[rest.index("--") + 1 :])
    if task == "overlay":
        try:
            _overlay(first, writable, others)
        except (OSError, AttributeError) as error:  # The second, where the system is not Linux.
            sys.exit(str(error))
        print(READY, flush=True)
        sys.stdin.read()
        return
    if task == "enter":
        _enter(first)
    else:
        _forbid(first, writable)
    os.execv(others[0], others)


if __name__ == "__main__":
    _main(*sys.argv[1:])
