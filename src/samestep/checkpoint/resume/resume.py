"""Finds the newest whole checkpoint, refuses one of another run, and loads it."""

import json
import warnings
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from samestep.checkpoint.format.environment import precision_fact
from samestep.checkpoint.format.manifest import Manifest, check_files, read_manifest
from samestep.checkpoint.format.parts import Parts
from samestep.checkpoint.format.values import decode
from samestep.checkpoint.memory.recovery import newer_in_memory
from samestep.checkpoint.state.comparison import Differences
from samestep.checkpoint.state.contents import Contents
from samestep.checkpoint.state.saved_step import MODEL_FACT
from samestep.checkpoint.store.folder import Folder, Slot
from samestep.checkpoint.store.joint import jointly
from samestep.errors import CheckpointError, Damaged
from samestep.runtime.link import current_link
from samestep.runtime.run import Context, Run, context_of
from samestep.text import printable

_LISTED = 8


class Resumed(NamedTuple):
    slot: Slot
    trend: dict[str, Any]
    # If it came from memory, the seconds for which the run had not been saved to the disk.
    unsaved_for: float | None = None


def resume(
    context: Context, folder: Folder, slots: Sequence[Slot], contents: Contents, allowed: Collection[str]
) -> Resumed | None:
    """From the folder's `slots`, or from the launchers' memory if that has a later step. A joint call."""
    saved = slots[-1].step if slots else None
    if resumed := resume_from_memory(context, folder.key, saved, contents, allowed):
        return resumed
    return resume_newest(context.run, folder, slots, contents, allowed) if slots else None


def resume_from_memory(
    context: Context, key: str, saved: int | None, contents: Contents, allowed: Collection[str]
) -> Resumed | None:
    """If that has a later step than the `saved` one. A joint call."""
    if (link := current_link()) is None:
        return None
    with newer_in_memory(link, context.group, key, saved) as found:
        if found is None:
            return None
        try:
            manifest, changes = _load(context.run, found.folder, slot := Slot(found.step), contents, allowed)
        except Damaged as error:
            link.tell("drop", key=key, but=None)
            link.tell("resumed", in_memory=False, is_lost=False)
            if context.run.is_main:
                warnings.warn(f"Resuming from the disk, since {error}.", stacklevel=3)
            return None
    _tell_changes(context.run, found.folder.show(slot), manifest, contents, changes, allowed)
    return Resumed(slot, manifest.trend, found.notes["unsaved_for"])


def resume_newest(
    run: Run, folder: Folder, slots: Sequence[Slot], contents: Contents, allowed: Collection[str]
) -> Resumed:
    """Load the newest of `slots` that is whole. A joint call."""
    damage: list[str] = []
    for slot in reversed(slots):
        try:
            manifest, changes = _load(run, folder, slot, contents, allowed)
        except Damaged as error:
            damage.append(str(error))
            continue
        if damage and run.is_main:
            warnings.warn(
                f"Resuming from the earlier {folder.show(slot)}, since {'; '.join(damage)}.", stacklevel=3
            )
        _tell_changes(run, folder.show(slot), manifest, contents, changes, allowed)
        return Resumed(slot, manifest.trend)
    raise CheckpointError(
        f"No checkpoint in {folder} is whole: {'; '.join(damage)}. Restore those files, or start again in "
        "another folder."
    )


def _load(
    run: Run, folder: Folder, slot: Slot, contents: Contents, allowed: Collection[str]
) -> tuple[Manifest, Differences]:
    together = partial(jointly, context_of(run).group, "resume", f"Cannot resume from {folder.show(slot)}")
    manifest: Manifest
    changes: Differences

    def check() -> None:
        nonlocal manifest
        manifest = read_manifest(folder, slot)
        check_files(folder, slot, manifest, slice(run.rank, None, run.world_size))

    def restore() -> None:
        nonlocal changes
        with Parts(folder, slot, manifest) as parts:
            refusable = list(_changes(manifest, parts, contents, run))
            _refuse_changes(folder.show(slot), refusable, allowed)
            changes = contents.restore(manifest, parts, allowed)
        if any(name == "dataset length" for name, _ in refusable):
            changes.of_data = []

    together(check)
    together(restore)
    return manifest, changes


def _changes(manifest: Manifest, parts: Parts, contents: Contents, run: Run) -> Iterator[tuple[str, str]]:
    """Each change's name in `allow_changes`, and its description."""
    if manifest.objects.keys() != contents.objects.keys():
        yield (
            "objects",
            f"it holds {', '.join(manifest.objects)}, and this run lists {', '.join(contents.objects)}",
        )
    for name in filter(manifest.objects.__contains__, contents.objects):
        then, now = (
            decode(manifest.objects[name]["identity"], parts.read, run.device),
            contents.identity(name),
        )
        for fact in then | now:
            if then.get(fact) != now.get(fact):
                yield (
                    "model" if fact.startswith(MODEL_FACT) else fact,
                    f"{fact} was {then.get(fact, 'absent')} and is now {now.get(fact, 'absent')}",
                )


def _refuse_changes(path: str, changes: list[tuple[str, str]], allowed: Collection[str]) -> None:
    if refused := {description: name for name, description in changes if name not in allowed}:
        raise CheckpointError(
            f"This is not the run that wrote {path}: {_list(list(refused))}. Undo the "
            "change, or use a new folder. To go on from this checkpoint on purpose, pass "
            f"Checkpoints(..., allow_changes={sorted({*allowed, *refused.values()})})."
        )


def _tell_changes(
    run: Run,
    path: str,
    manifest: Manifest,
    contents: Contents,
    changes: Differences,
    allowed: Collection[str],
) -> None:
    """Rank 0's findings count, since the checkpoint has rank 0's settings."""
    context = context_of(run)
    differences = {
        fact: f"{fact} was {printable(str(then))} and is now {now}"
        for fact, now in contents.environment.items()
        if (then := manifest.environment.get(fact, now)) != now
    }
    of_precision = list(filter(None, [differences.pop(precision_fact(run.device.type), None)]))
    for cause, message in _violations(path, changes, of_precision, allowed).items() if run.is_main else ():
        context.promise.note(cause, message)
    context.group.gather("resume")
    context.promise.settle()
    if differences and run.is_main:
        changed = "; ".join(differences.values())
        warnings.warn(
            f"Bits may differ from an unbroken run's: since {path} was saved, {changed}.", stacklevel=4
        )
    if changes.unplaced and run.is_main:
        warnings.warn(
            f"{path} is from a release that did not save the loop's {' and '.join(changes.unplaced)}, and "
            "its rates do not tell where that stood. As in that release, the rates are the checkpoint's and "
            "the scheduler is the script's.",
            stacklevel=4,
        )


def _violations(
    path: str, changes: Differences, of_precision: list[str], allowed: Collection[str]
) -> dict[str, str]:
    """By cause, how this is not the run that was saved, or not the one that the script describes."""

    def confirm(name: str) -> str:
        return f"Checkpoints(..., allow_changes={json.dumps(sorted({*allowed, name}))})"

    messages = {
        cause: f"The script's {what} of the run that wrote {path}: {_list(found)}. For a new experiment, use "
        f"a new folder. To go on from this checkpoint with the change, pass {confirm(name)}."
        for cause, name, what, found in [
            ("changed-schedule", "schedule", "settings differ from those", changes.of_schedule),
            ("changed-model", "model", "model differs from that", changes.of_model),
            ("changed-data", "dataset", "data differs from that", changes.of_data),
            ("changed-environment", "environment", "arithmetic differs from that", of_precision),
        ]
        if found and name not in allowed
    }
    if changes.by_rank and "objects" not in allowed:
        messages["lost-state"] = (
            f"The ranks that wrote {path} each had their own state in {' and '.join(changes.by_rank)}, which "
            "another number of processes cannot take over. Resume on as many as then, or give every process "
            f"rank 0's state with {confirm('objects')}."
        )
    return messages


def _list(descriptions: list[str]) -> str:
    more = f"; and {len(descriptions) - _LISTED} more" if len(descriptions) > _LISTED else ""
    return "; ".join(descriptions[:_LISTED]) + more
