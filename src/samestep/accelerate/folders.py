"""The folders of `save_state`. One is written under a hidden name, so a kill leaves no half of it."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

from samestep.checkpoint.format.progress import HEADER, Progress
from samestep.errors import CheckpointError
from samestep.files import sync
from samestep.runtime import fence

_MOST_LOOKED_AT = 1000


def staging_of(target: Path) -> Path:
    """Makes room for it. It has the target's name, which hooks may read."""
    recover(target)
    beside, inside = (fence.claim(each / fence.hidden_for(target)) for each in (target.parent, target))
    for folder in (beside, inside):
        shutil.rmtree(folder, ignore_errors=True)
    return (inside if target.exists() else beside) / target.name  # One that exists may be a mount point.


def publish(staging: Path, target: Path) -> None:
    sync(staging)
    if target.exists():
        _move_in(staging, target)
    else:
        staging.rename(target)
    with suppress(OSError):
        staging.parent.rmdir()
    sync(target.parent)


def recover(target: Path) -> None:
    """Finish a save over an earlier one, if a kill caught it between two files."""
    hidden = target / fence.hidden_for(target)
    is_left = any((each / target.name / HEADER).is_file() for each in fence.namesakes(hidden))
    if is_left and ((staging := fence.claim(hidden) / target.name) / HEADER).is_file():
        publish(staging, target)


def read_progress(folder: Path) -> Progress | None:
    """None for the stock Accelerator's."""
    path = folder / HEADER
    return Progress.from_text(path.read_bytes(), path) if path.is_file() else None


def nearby(project_dir: str | None, *, only_named: bool = False) -> list[Path]:
    """Ours that the command line or the project folder leads to, the newest first."""
    named = [Path(word.rpartition("=")[2]) for word in sys.argv[1:] if word]
    roots = [*named, *([] if only_named else [Path(project_dir or ".")])]
    found = {}
    for root in filter(os.path.isdir, roots):
        for folder in _within(root, 0 if only_named else 2):
            with suppress(OSError):
                found[folder] = (folder / HEADER).stat().st_mtime_ns
    return sorted(found, key=found.__getitem__, reverse=True)


def likely_micro_batches(project_dir: str | None, *, only_named: bool) -> int | None:
    with suppress(CheckpointError, OSError):
        for folder in nearby(project_dir, only_named=only_named):
            if progress := read_progress(folder):
                return progress.micro_batches
    return None


def _within(root: Path, depth: int) -> Iterator[Path]:
    """A dataset's folder may have millions of entries."""
    yield root
    with suppress(OSError), ExitStack() as opened:
        for entry in islice(opened.enter_context(os.scandir(root)), _MOST_LOOKED_AT) if depth else ():
            if entry.is_dir() and not entry.name.startswith(fence.HIDDEN):
                yield from _within(Path(entry.path), depth - 1)


def _move_in(staging: Path, target: Path) -> None:
    """File by file, so that the target's other files stay, and the header last."""
    files = sorted(
        (path for path in staging.rglob("*") if not path.is_dir()), key=lambda p: p == staging / HEADER
    )
    for path in files:
        (moved := target / path.relative_to(staging)).parent.mkdir(parents=True, exist_ok=True)
        path.replace(moved)
    shutil.rmtree(staging)
    sync(target)
