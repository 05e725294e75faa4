"""Looks at checkpoints from outside a run, and changes nothing."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from samestep.checkpoint.format.manifest import Manifest, check_files, read_manifest
from samestep.checkpoint.store.folder import Folder, Slot
from samestep.errors import CheckpointError, Damaged
from samestep.urls import is_remote, scrubbed, shown


@dataclass
class Inspection:
    slot: Slot
    published: bool
    manifest: Manifest | None = None
    problem: CheckpointError | None = None


def locate(location: str) -> tuple[Folder, dict[Slot, bool]]:
    """The checkpoints in a folder, or the single one that `location` names."""
    parent, name = posixpath.split(location.rstrip("/"))
    chosen = Slot.parse(name)
    folder = Folder(location if chosen is None else parent or ".")
    try:
        found = folder.slots()
    except Exception as error:
        if isinstance(error, CheckpointError) or not is_remote(location):
            raise
        reason = f"{type(error).__name__}: {scrubbed(error, location)}"
        raise CheckpointError(f"Cannot read {shown(location)}: {reason}") from None  # It may quote a secret.
    slots = {slot: published for slot, published in found.items() if chosen in (None, slot)}
    if not slots:
        raise CheckpointError(
            f"There is no checkpoint in {shown(location)}. Give the folder that Checkpoints was given."
        )
    return folder, slots


def inspect_slots(
    folder: Folder, slots: dict[Slot, bool], *, read_tensors: bool = True
) -> Iterator[Inspection]:
    """Newest first."""
    for slot, published in reversed(slots.items()):
        inspection = Inspection(slot, published)
        try:
            if published:
                inspection.manifest = manifest = read_manifest(folder, slot)
                check_files(folder, slot, manifest, manifest.files if read_tensors else ())
        except CheckpointError as error:
            if isinstance(error, Damaged) and slot not in folder.published():
                continue  # A running job has just pruned it.
            inspection.problem = error
        yield inspection
