"""Local files that appear whole or not at all."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def whole_file(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write inside the block. The file has a hidden name until it is on the disk."""
    with replacing(path, path.with_name(f".{path.name}.partial")) as partial:
        partial.unlink(missing_ok=True)
        partial.touch(mode)
        with partial.open("wb") as file:
            yield file


@contextmanager
def replacing(path: Path, partial: Path) -> Iterator[Path]:
    """Write `partial` inside the block. It then takes the place of `path`, or goes if anything fails."""
    try:
        yield partial
        sync(partial)
        _rename(partial, path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
    sync(path.parent)


def sync(path: Path) -> None:
    """Returns once a file's data, or a folder's names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _rename(old: Path, new: Path) -> None:
    try:
        old.replace(new)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise OSError(
            f"The file system of {str(new.parent)!r} cannot rename a file, so nothing can be written there "
            "safely. For a bucket mounted with Mountpoint for S3, give checkpoints and exports its s3:// "
            "URL. Otherwise choose another folder."
        ) from error
