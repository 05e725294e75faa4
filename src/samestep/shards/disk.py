"""The folder of staged shards, which all of a host's processes keep within one budget.

A file's modification time is when it was last wanted. A download holds its place as a sparse `.partial` file.
"""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from samestep.shards.errors import ShardError

# A download ahead of need evicts no shard that was wanted this recently.
_LEASE_SECONDS = 600
_DEFAULT_SHARE_OF_DISK = 0.8


class NoRoomError(ShardError):
    """A download ahead of need would have to evict shards that are in use."""


def default_cache() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("SAMESTEP_CACHE") or Path(base, "samestep"))


class Disk:
    def __init__(self, cache: Path, budget: int | None) -> None:
        self._locks, self.folder = cache / "locks", cache / "staged"
        self._budget = budget

    def lock(self, name: str) -> BaseFileLock:
        """The kernel releases it when its holder dies, so a dead downloader blocks nobody."""
        self._locks.mkdir(parents=True, exist_ok=True)
        return FileLock(self._locks / f"{name}.lock")

    def reserve(self, partial: Path, least: int, most: int, shard: str, *, urgent: bool) -> int:
        """Grow `partial` to between `least` and `most` bytes, evicting others. Returns its new size."""
        while True:
            with self.lock("budget"):
                files = self._files(partial)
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

    def _files(self, own: Path) -> dict[Path, tuple[float, int]]:
        """The time and size of each file, once what dead downloaders left is gone."""
        files = {}
        for path in self.folder.iterdir():
            if path.suffix == ".partial" and path != own:
                with suppress(Timeout), self.lock(path.stem).acquire(blocking=False):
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
