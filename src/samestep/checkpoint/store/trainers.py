"""The `output_dir` of a transformers Trainer, in which each `checkpoint-N` is a folder of one checkpoint."""

import posixpath
import re

from samestep.checkpoint.store.folder import Folder

# For what is being written or deleted. push_to_hub passes over names with an underscore first.
WORK = "_samestep"
_NUMBERED = re.compile(r"checkpoint-([0-9]+)")


def numbered_folders(folder: Folder) -> dict[int, str]:
    """Their names by step, in order."""
    return dict(
        sorted((int(match[1]), match[0]) for match in map(_NUMBERED.fullmatch, folder.names()) if match)
    )


def inner_folders(folder: Folder) -> list[Folder]:
    """The numbered ones, and last the one for work."""
    names = *numbered_folders(folder).values(), WORK
    return [Folder(posixpath.join(folder.location, name)) for name in names]
