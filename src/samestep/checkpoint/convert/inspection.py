"""Looks at checkpoints from outside a run, and changes nothing."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from samestep.checkpoint.format.manifest import Manifest, check_files, read_manifest
from samestep.checkpoint.store.folder import Folder, Slot
from samestep.checkpoint.store.trainers import inner_folders
from samestep.errors import CheckpointError, Damaged
from samestep.urls import is_remote, scrubbed, shown


@dataclass
class Inspection:
    folder: Folder
    slot: Slot
    published: bool
    manifest: Manifest | None = None
    problem: CheckpointError | None = None


def locate(location: str) -> list[tuple[Folder, dict[Slot, bool]]]:
    """The checkpoints in a folder or in a Trainer's `output_dir`, or the one that `location` names."""
    parent, name = posixpath.split(location.rstrip("/"))
    chosen = Slot.parse(name)
    folder = Folder(location if chosen is None else parent or ".")
    try:
        found = [(folder, folder.slots())]
        if chosen is None and not found[0][1]:
            found = [(inner, inner.slots()) for inner in inner_folders(folder)[:-1]]
    except Exception as error:
        if isinstance(error, CheckpointError) or not is_remote(location):
            raise
        reason = f"{type(error).__name__}: {scrubbed(error, location)}"
        raise CheckpointError(f"Cannot read {shown(location)}: {reason}") from None  # It may quote a secret.
    found = [(each, {s: whole for s, whole in slots.items() if chosen in (None, s)}) for each, slots in found]
    if not (found := [(each, slots) for each, slots in found if slots]):
        raise CheckpointError(
            f"There is no checkpoint in {shown(location)}. Give the folder that Checkpoints was given."
        )
    return found


def inspect_slots(
    folder: Folder, slots: dict[Slot, bool], *, read_tensors: bool = True
) -> Iterator[Inspection]:
    """Newest first."""
    for slot, published in reversed(slots.items()):
        inspection = Inspection(folder, slot, published)
        try:
            if published:
                inspection.manifest = manifest = read_manifest(folder, slot)
                check_files(folder, slot, manifest, slice(None if read_tensors else 0))
        except CheckpointError as error:
            if isinstance(error, Damaged) and slot not in folder.published():
                continue  # A running job has just pruned it.
            inspection.problem = error
        yield inspection
