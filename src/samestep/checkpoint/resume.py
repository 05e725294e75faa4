"""Finds the newest whole checkpoint, refuses one of another run, and loads it."""

import json
import warnings
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from samestep.checkpoint.comparison import Changes
from samestep.checkpoint.contents import MODEL_FACT, Contents
from samestep.checkpoint.errors import CheckpointError, Damaged
from samestep.checkpoint.folder import Folder, Slot
from samestep.checkpoint.manifest import Manifest, check_files, read_manifest
from samestep.checkpoint.parts import Parts
from samestep.checkpoint.values import decode
from samestep.loading.loader import length_notes
from samestep.runtime.joint_work import all_or_none
from samestep.runtime.run import Run, context_of

_LISTED = 8


def resume_newest(
    run: Run, folder: Folder, slots: Sequence[Slot], contents: Contents, allowed: Collection[str]
) -> Slot:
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
        _tell_changes(run, _breaches(folder.show(slot), manifest, contents, changes, allowed))
        return slot
    raise CheckpointError(
        f"No checkpoint in {folder} is whole: {'; '.join(damage)}. Restore those files, or start again in "
        "another folder."
    )


def _load(
    run: Run, folder: Folder, slot: Slot, contents: Contents, allowed: Collection[str]
) -> tuple[Manifest, Changes]:
    jointly = partial(
        all_or_none,
        CheckpointError,
        partial(context_of(run).group.gather, "resume"),
        f"Cannot resume from {folder.show(slot)}",
    )
    manifest: Manifest
    changes: Changes

    def check() -> None:
        nonlocal manifest
        manifest = read_manifest(folder, slot)
        check_files(folder, slot, manifest, list(manifest.files)[run.rank :: run.world_size])

    def restore() -> None:
        nonlocal changes
        with Parts(folder, slot, manifest) as parts:
            refusable = list(_changes(manifest, parts, contents, run))
            _refuse_changes(folder.show(slot), refusable, allowed)
            changes = contents.restore(manifest, parts, allowed)
        if any(name == "dataset length" for name, _ in refusable):
            changes.of_data = []

    jointly(check)
    jointly(restore)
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
                is_length = fact == "dataset length" and name in contents.loaders
                notes = length_notes(contents.loaders[name]) if is_length else []
                yield (
                    "model" if fact.startswith(MODEL_FACT) else fact,
                    f"{fact} was {then.get(fact, 'absent')} and is now {now.get(fact, 'absent')}"
                    + "".join(f" ({note})" for note in notes),
                )


def _refuse_changes(path: str, changes: list[tuple[str, str]], allowed: Collection[str]) -> None:
    if refused := {description: name for name, description in changes if name not in allowed}:
        raise CheckpointError(
            f"This is not the run that wrote {path}: {_list(list(refused))}. Undo the "
            "change, or use a new folder. To go on from this checkpoint on purpose, pass "
            f"Checkpoints(..., allow_changes={sorted({*allowed, *refused.values()})})."
        )


def _breaches(
    path: str, manifest: Manifest, contents: Contents, changes: Changes, allowed: Collection[str]
) -> Iterator[str]:
    """How the resumed run is not the one that was saved, or not the one that the script describes."""
    if differences := [
        f"{fact} was {then} and is now {now}"
        for fact, now in contents.environment().items()
        if (then := manifest.environment.get(fact, now)) != now
    ]:
        yield f"Bits may differ from an unbroken run's: since {path} was saved, {'; '.join(differences)}."
    applies = "The run goes on with the script's, and so is another run. Undo that, or confirm it with {}."
    stays = "The run goes on with the checkpoint's. To take the script's from this step on, pass {}."
    for name, what, found, outcome in [
        ("schedule", "The script's settings differ from those", changes.kept, stays),
        ("schedule", "The script's settings differ from those", changes.applied, applies),
        ("model", "The script's model differs from that", changes.of_model, applies),
        ("dataset", "The script's data differs from that", changes.of_data, applies),
    ]:
        if found and name not in allowed:
            way_out = f"Checkpoints(..., allow_changes={json.dumps(sorted({*allowed, name}))})"
            yield f"{what} of the run that wrote {path}: {_list(found)}. {outcome.format(way_out)}"


def _tell_changes(run: Run, breaches: Iterator[str]) -> None:
    """Rank 0's findings count, since the checkpoint has rank 0's settings."""
    context = context_of(run)
    messages = context.group.gather("resume", list(breaches) if run.is_main else [])[0]
    if messages:
        context.promise.breach("changed-schedule", "\n".join(messages))


def _list(descriptions: list[str]) -> str:
    more = f"; and {len(descriptions) - _LISTED} more" if len(descriptions) > _LISTED else ""
    return "; ".join(descriptions[:_LISTED]) + more
