"""What an `output_dir` holds of earlier runs, and the step record that tells whether this is one of them."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from samestep.checkpoint.format.manifest import Manifest, read_manifest
from samestep.checkpoint.save.step_record import RECORD, StepRecord, read_record
from samestep.checkpoint.state.contents import Contents
from samestep.checkpoint.store.folder import Folder
from samestep.checkpoint.store.trainers import WORK, numbered_folders
from samestep.errors import CheckpointError
from samestep.hf.state import TrainerProgress
from samestep.loading.batch import Batch
from samestep.observers import Observer
from samestep.runtime.promise import Promise
from samestep.step.losses.result import StepResult

SIGNATURE = "samestep-call.txt"
_OTHER_RUN = (
    "{} is from another run ({}), and this one would replace or prune its checkpoints. Use a new output_dir, "
    "or delete them. To go on with that run, pass train(resume_from_checkpoint=True)."
)


def checkpoints_in(root: Path) -> dict[int, Path]:
    """By step, in order."""
    paths = {step: root / name for step, name in numbered_folders(Folder(root)).items()}
    return {step: path for step, path in paths.items() if (path / TRAINER_STATE_NAME).is_file()}


def signed_in(root: Path, signature: str) -> list[Path]:
    """The checkpoints of one call of `train`, in order. The next call may have set them aside."""
    for folder in (root, *root.glob("earlier-*")):
        paths = (path for path in checkpoints_in(folder).values() if (path / SIGNATURE).is_file())
        if signed := [path for path in paths if (path / SIGNATURE).read_bytes() == signature.encode()]:
            return signed
    return []


def take_up_record(root: Path) -> None:
    """Between runs it lies in the newest checkpoint, so that the folder holds only those."""
    for path in checkpoints_in(root).values():
        if (path / RECORD).is_dir() and not path.is_symlink():
            _move_files(path / RECORD, root / WORK / RECORD)


def put_away_record(root: Path) -> None:
    if (root / WORK / RECORD).is_dir() and (
        paths := [p for p in checkpoints_in(root).values() if not p.is_symlink()]
    ):
        _move_files(root / WORK / RECORD, paths[-1] / RECORD)


def set_aside(root: Path) -> Path | None:
    """For a trainer that trains again from step 0. Returns where its earlier checkpoints are now."""
    if not (paths := checkpoints_in(root)):
        return None
    (aside := next(path for n in count(1) if not (path := root / f"earlier-{n}").exists())).mkdir()
    put_away_record(root)
    for path in paths.values():
        path.rename(aside / path.name)
    return aside


class Recorder(Observer):
    """On rank 0. The same run may begin again in its folder, as under the stock Trainer, and no other may.

    Attributes:
        earlier: The steps of the checkpoints that a run which starts afresh has found.
        refusal: Why those are another run's.
        writes: False once a `Checkpoints` writes the record.
    """

    def __init__(self, trainer: Any, root: Path, contents: Contents, promise: Promise) -> None:
        self._promise, self._saves = promise, trainer.args.save_strategy != "no"
        self._record, self.writes = StepRecord(Folder(root / WORK)), True
        (root / WORK).mkdir(parents=True, exist_ok=True)
        take_up_record(root)
        self.earlier = checkpoints_in(root) if trainer.state.global_step == 0 else {}
        if trainer.state.global_step == 0 and not self.earlier:  # Of a run that has left nothing else.
            shutil.rmtree(root / WORK / RECORD, ignore_errors=True)
        entries = read_record(Folder(root / WORK)) if self.earlier else ()
        self._fingerprints = {entry["step"]: entry["fingerprint"] for entry in entries}
        self.refusal: str | None = None
        for path in self.earlier.values():
            if difference := next(
                self._differences(path, contents, trainer.accelerator.mixed_precision), None
            ):
                self._refuse(path, difference)
                break

    def after_step(self, step: Any, batch: Batch, result: StepResult) -> None:
        if self._fingerprints.pop(batch.step, result.fingerprint) != result.fingerprint:
            self._refuse(
                self.earlier[max(self.earlier)], f"its step {batch.step} had another loss or gradient"
            )
        if self.writes and (self.refusal is None or self._promise.allows("other-run")):
            self._record.add("Step", batch.step, 0, result.loss, result.grad_norm, result.fingerprint)

    def close(self) -> None:
        self._record.send()

    def _refuse(self, path: Path, difference: str) -> None:
        self.refusal, self._fingerprints = _OTHER_RUN.format(path, difference), {}
        if self._saves:
            self._promise.note("other-run", self.refusal)

    def _differences(self, path: Path, contents: Contents, precision: str) -> Iterator[str]:
        if not ((slots := (folder := Folder(path)).published()) or self._fingerprints):
            yield "the stock Trainer's, or one that saved only the model"
        for slot in slots:
            with suppress(CheckpointError):  # A damaged one tells nothing.
                yield from _changed_settings(read_manifest(folder, slot), contents, precision)


def _changed_settings(manifest: Manifest, contents: Contents, precision: str) -> Iterator[str]:
    yield from contents.differences_at_start(manifest)
    progress = manifest.objects.get(TrainerProgress.__name__)
    if progress and (then := progress["state"]["precision"]) != precision:
        yield f"mixed precision was {then!r} and is now {precision!r}"


def _move_files(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        file.replace(target / file.name)
    source.rmdir()
