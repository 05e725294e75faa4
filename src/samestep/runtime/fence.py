"""Keeps a host that was frozen in the middle of a write from finishing it over a later round's files.

A write is prepared in a folder that has its round's name, and takes effect by a rename out of that folder
or into it. A later round first takes the folder away, and then such a rename fails. Whatever could make
the folder anew must come before a `confirm_round`, which a lost host never gets past.
"""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samestep.files import sync
from samestep.order.seeds import fingerprint
from samestep.runtime.link import confirm_round, current_link

HIDDEN, _ROUND = ".samestep-saving-", ".round-"


def has_hosts() -> bool:
    return (line := current_link()) is not None and line.round.has_hosts


def own_name(folder: Path) -> Path:
    if (line := current_link()) is None or not line.round.has_hosts:
        return folder
    return folder.with_name(f"{folder.name}{_ROUND}{line.round.number:06}-{line.round.job}")


def namesakes(folder: Path) -> list[Path]:
    """Those that exist, of any round, the latest last."""
    return [
        *filter(os.path.isdir, [folder]),
        *sorted(folder.parent.glob(f"{glob.escape(folder.name)}{_ROUND}*")),
    ]


def claim(folder: Path) -> Path:
    """Returns its `own_name`, which now has what the latest round left in it, as after a kill."""
    own = own_name(folder)
    others = [each for each in namesakes(folder) if each != own]
    confirm_round()  # So none of them is a later round's.
    if others and not own.exists():
        others.pop().rename(own)
    for each in others:
        shutil.rmtree(each, ignore_errors=True)
    return own


def hidden_for(path: Path) -> str:
    """A folder's name. Other jobs may be writing other files beside `path`."""
    return HIDDEN + fingerprint(os.fsencode(path.name))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write the given file inside the block. It then takes the place of `path`, in one go."""
    with _folder_for(path) as folder:
        yield (staged := folder / "partial")
        sync(staged)
        confirm_round()
        shutil.move(staged, path)  # It copies on a file system that cannot rename.
    sync(path.parent)


def link(path: Path, target: Path) -> None:
    """By a relative name, or as a copy on a file system without links."""
    with _folder_for(path) as folder:
        try:
            (folder / "link").symlink_to(os.path.relpath(target, path.parent))
        except OSError:
            shutil.copy(target, folder / "link")
        confirm_round()
        (folder / "link").replace(path)


def remove(path: Path) -> None:
    """A file."""
    with _folder_for(path) as folder:
        confirm_round()
        path.rename(folder / "outdated")


@contextmanager
def _folder_for(path: Path) -> Iterator[Path]:
    shutil.rmtree(folder := claim(path.with_name(hidden_for(path))), ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
