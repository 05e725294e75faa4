"""Finds the newest whole checkpoint, refuses one of another run, and loads it."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from samestep.checkpoint.contents import MODEL_FACT, Contents
from samestep.checkpoint.errors import CheckpointError, Damaged
from samestep.checkpoint.folder import Folder, Slot
from samestep.checkpoint.manifest import Manifest, check_files, read_manifest
from samestep.checkpoint.parts import Parts
from samestep.checkpoint.values import decode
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
            manifest = _load(run, folder, slot, contents, allowed)
        except Damaged as error:
            damage.append(str(error))
            continue
        if run.is_main:
            _warn(folder.show(slot), damage, manifest, contents)
        return slot
    raise CheckpointError(
        f"No checkpoint in {folder} is whole: {'; '.join(damage)}. Restore those files, or start again in "
        "another folder."
    )


def _load(run: Run, folder: Folder, slot: Slot, contents: Contents, allowed: Collection[str]) -> Manifest:
    jointly = partial(
        all_or_none,
        CheckpointError,
        partial(context_of(run).group.gather, "resume"),
        f"Cannot resume from {folder.show(slot)}",
    )
    manifest: Manifest

    def check() -> None:
        nonlocal manifest
        manifest = read_manifest(folder, slot)
        check_files(folder, slot, manifest, list(manifest.files)[run.rank :: run.world_size])

    def restore() -> None:
        with Parts(folder, slot, manifest) as parts:
            _refuse_changes(folder.show(slot), _changes(manifest, parts, contents, run), allowed)
            contents.restore(manifest, parts.read)

    jointly(check)
    jointly(restore)
    return manifest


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


def _refuse_changes(path: str, changes: Iterator[tuple[str, str]], allowed: Collection[str]) -> None:
    if refused := {description: name for name, description in changes if name not in allowed}:
        more = f"; and {len(refused) - _LISTED} more" if len(refused) > _LISTED else ""
        raise CheckpointError(
            f"This is not the run that wrote {path}: {'; '.join(list(refused)[:_LISTED])}{more}. Undo the "
            "change, or use a new folder. To go on from this checkpoint on purpose, pass "
            f"Checkpoints(..., allow_changes={sorted({*allowed, *refused.values()})})."
        )


def _warn(path: str, damage: list[str], manifest: Manifest, contents: Contents) -> None:
    if damage:
        warnings.warn(f"Resuming from the earlier {path}, since {'; '.join(damage)}.", stacklevel=4)
    differences = [
        f"{fact} was {then} and is now {now}"
        for fact, now in contents.environment().items()
        if (then := manifest.environment.get(fact, now)) != now
    ]
    if differences:
        warnings.warn(
            f"Bits may differ from an unbroken run's: since {path} was saved, {'; '.join(differences)}.",
            stacklevel=4,
        )
