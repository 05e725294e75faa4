"""Looks at what samestep has added to a checkpoint of Lightning's or Accelerate's. It unpickles nothing."""

import pickletools
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from samestep.checkpoint.format.progress import HEADER, OPENING, Progress
from samestep.checkpoint.store.folder import Folder
from samestep.errors import CheckpointError, Damaged

_SUFFIX = ".ckpt"


@dataclass
class Found:
    name: str
    progress: Progress | None = None
    size: int = 0
    problem: CheckpointError | None = None


def find(location: str, *, read_tensors: bool) -> list[Found]:
    """The checkpoint that `location` names, or those in it, in the order of their steps."""
    parent, name = posixpath.split(location.rstrip("/"))
    try:
        names = [] if name.endswith(_SUFFIX) else (folder := Folder(location)).names()
    except Exception:  # `locate` says why, without the secrets of a URL.
        return []
    if name.endswith(_SUFFIX) or HEADER in names:
        folder, names = Folder(parent or "."), [name]
    found = [each for name in names for each in _inspect(folder, name, read_tensors)]
    return sorted(found, key=lambda each: each.progress.step if each.progress else -1)


def records_of(location: str, found: list[Found]) -> list[Folder]:
    """Lightning's says where its record is. Each of Accelerate's has that of the steps after it."""
    parent, name = posixpath.split(location.rstrip("/"))
    root = parent or "." if [each.name for each in found] == [name] else location
    named = (each.progress.record or posixpath.join(root, each.name) for each in found if each.progress)
    # A file must not lead to another host.
    return [Folder(each) for each in dict.fromkeys(named) if each.startswith(root) or "://" not in each]


def read_lightning(folder: Folder, name: str, *, read_tensors: bool = False) -> Progress | None:
    """None if it has only weights, or is the stock Trainer's."""
    try:
        with folder.open(name) as file, zipfile.ZipFile(file) as archive:
            (pickled,) = (each for each in archive.namelist() if each.endswith("/data.pkl"))
            values = (value for _, value, _ in pickletools.genops(archive.read(pickled)))
            text = next((value for value in values if type(value) is str and value.startswith(OPENING)), None)
            if text and read_tensors and (entry := archive.testzip()):
                raise Damaged(f"{folder.show(name)} does not match its checksum, in {entry!r}")
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError):
        raise Damaged(f"{folder.show(name)} is cut short, or is no checkpoint") from None
    return None if text is None else Progress.from_text(text, folder.show(name))


def check_files(folder: Folder, progress: Progress, share: slice = slice(None)) -> None:
    for name, written in list(progress.files.items())[share]:
        if posixpath.isabs(name) or ".." in name.split("/"):
            raise CheckpointError(f"{folder.show(HEADER)} names a file outside its folder.")
        try:
            if list(folder.measure(name)) != written:
                raise Damaged(f"{folder.show(name)} does not match its checksum")
        except FileNotFoundError:
            raise Damaged(f"{folder.show(name)} is missing") from None


def _inspect(folder: Folder, name: str, read_tensors: bool) -> Iterator[Found]:
    found = Found(name)
    try:
        if name.endswith(_SUFFIX):
            found.progress = read_lightning(folder, name, read_tensors=read_tensors)
            with folder.open(name) as file:
                found.size = file.seek(0, 2)
        elif HEADER in folder.names(name):
            inner = Folder(posixpath.join(folder.location, name))
            found.progress = progress = Progress.from_text(inner.read(HEADER), inner.show(HEADER))
            found.size = sum(size for size, _ in progress.files.values())
            check_files(inner, progress, slice(None if read_tensors else 0))
    except CheckpointError as error:
        found.problem = error
    if found.progress or found.problem:
        yield found
