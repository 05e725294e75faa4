"""The folder of staged shards, which all of a host's processes keep within one budget.

A file's modification time is when it was last wanted. A download holds its place as a sparse `.partial` file.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from samestep.shards.errors import ShardError

# A download ahead of need evicts no shard that was wanted this recently.
_LEASE_SECONDS = 600
_DEFAULT_SHARE_OF_DISK = 0.8
# Without flock, a lock that has not been renewed for this long has lost its holder.
_SILENCE_SECONDS = 20.0


class NoRoomError(ShardError):
    """A download ahead of need would have to evict shards that are in use."""


def default_cache() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("SAMESTEP_CACHE") or Path(base, "samestep"))


class Disk:
    def __init__(self, root: Path, budget: int | None) -> None:
        self._locks, self.folder = root / "locks", root / "staged"
        self._budget = budget

    def lock(self, name: str) -> BaseFileLock:
        """A dead downloader blocks nobody: the kernel releases its lock, or else its lease runs out."""
        self._locks.mkdir(parents=True, exist_ok=True)
        if self._has_flock:
            return FileLock(self._locks / f"{name}.lock")
        # FileLock would fall back to a marker, which only a process on the holder's own host can break.
        return SoftFileLease(self._locks / f"{name}.lease", lease_duration=_SILENCE_SECONDS)

    @cached_property
    def _has_flock(self) -> bool:
        with (self._locks / "probe").open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
            except OSError as error:
                return isinstance(error, BlockingIOError | PermissionError)  # Another process is probing.
        return True

    def reserve(self, partial: Path, least: int, most: int, shard: str, *, urgent: bool) -> int:
        """Grow `partial` to between `least` and `most` bytes, evicting others. Returns its new size."""
        lock_of = cache(self.lock)  # A lease runs out only before a lock that keeps watching it.
        while True:
            with self.lock("budget"):
                files = self._files(partial, lock_of)
                held = files.pop(partial, (0.0, 0))[1]
                used = sum(size for _, size in files.values())
                budget = self._budget or self._default_budget(used + held)
                if least > budget:
                    raise ShardError(
                        f"The shard {shard} needs {least:,} bytes in {self.folder}, and the budget is "
                        f"{budget:,}. Raise budget, or put the cache on a larger disk."
                    )
                size = min(most, budget)
                fits = self._evict(files, used + size - budget, urgent)
                if not fits and not urgent:
                    raise NoRoomError(f"The shard {shard} does not fit in the budget of {budget:,} bytes.")
                # Only other downloads are left. One that holds room must not wait for them, or all might.
                if fits or held:
                    with partial.open("ab") as file:
                        file.truncate(size)
                    return size
            time.sleep(0.05)

    def publish(self, partial: Path, staged: Path) -> None:
        with self.lock("budget"):  # Or a count of the folder could miss the file under both its names.
            partial.replace(staged)

    def _default_budget(self, used: int) -> int:
        return int(_DEFAULT_SHARE_OF_DISK * (shutil.disk_usage(self.folder).free + used))

    def _files(self, own: Path, lock_of: Callable[[str], BaseFileLock]) -> dict[Path, tuple[float, int]]:
        """The time and size of each file, once what dead downloaders left is gone."""
        files = {}
        for path in self.folder.iterdir():
            if path.suffix == ".partial" and path != own:
                with suppress(Timeout), lock_of(path.stem).acquire(blocking=False):
                    path.unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                status = path.stat()
                files[path] = status.st_mtime, status.st_size
        return files

    def _evict(self, files: dict[Path, tuple[float, int]], excess: int, urgent: bool) -> bool:
        """Remove the least recently wanted shards, if that frees enough. Their readers read on."""
        newest = float("inf") if urgent else time.time() - _LEASE_SECONDS
        chosen = []
        for path, (wanted, size) in sorted(files.items(), key=lambda entry: entry[1]):
            if excess > 0 and path.suffix == ".tar" and wanted < newest:
                chosen.append(path)
                excess -= size
        for path in chosen if excess <= 0 else ():
            path.unlink(missing_ok=True)
        return excess <= 0
