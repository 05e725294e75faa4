"""`checkpoint-N` folders: the stock Trainer's model files, and a checkpoint of ours inside.

A folder gets its name only once it is whole, and loses it before it is deleted.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from samestep.checkpoint.checkpoints import Checkpoints
from samestep.checkpoint.format.manifest import Manifest, read_manifest
from samestep.checkpoint.state.contents import Contents
from samestep.checkpoint.store.folder import Folder
from samestep.checkpoint.store.joint import jointly
from samestep.errors import CheckpointError
from samestep.files import sync
from samestep.hf.state import TrainerProgress
from samestep.runtime.run import Context
from samestep.text import printable

# In output_dir, for what is being written or deleted. push_to_hub passes over names with an underscore first.
_WORK = "_samestep"
_NEW, _REPLACED, _OUTDATED = "new", "replaced", "outdated"


class _Staged(Checkpoints):
    """Its checkpoints move out as soon as they are written, so it has none to load and no last to save."""

    _loads = False

    def __init__(self, folder: Path, contents: Contents) -> None:
        self._made_before = contents
        super().__init__(folder, keep=None, signals=())

    def _finish(self, error: BaseException | None) -> None:
        with self._cleanup:
            if self._saver:
                self._saver.leave()


class Saving:
    def __init__(self, trainer: Any, context: Context, contents: Contents, cleanup: ExitStack) -> None:
        self._trainer, self._group, self._contents, self._cleanup = trainer, context.group, contents, cleanup
        self._checkpoints: Checkpoints | None = None
        # The latest that a run can resume from.
        self.saved_step: int | None = None
        if trainer.state.global_step == 0 and trainer.args.save_strategy != "no":
            root, precision = Path(trainer.args.output_dir), trainer.accelerator.mixed_precision
            found = _other_run(root, contents, precision) if context.run.is_main else None
            if refusal := context.run.broadcast(found):
                context.promise.refuse("other-run", refusal)

    def save(self, output_dir: str, *, resumable: bool) -> None:
        """A joint call."""
        trainer, state, root = self._trainer, self._trainer.state, Path(output_dir)
        work, target = root / _WORK, root / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        together = partial(self._jointly, f"Saving {printable(str(target))} failed")
        if self._checkpoints is None:  # Not before, or a run that never saves would need a shared folder.
            self._cleanup.push(partial(self._tidy, work))
            self._checkpoints = self._cleanup.enter_context(_Staged(work, self._contents))
        together(partial(_clear, work))
        if resumable:
            self._checkpoints.save()
        trainer.store_flos()
        if state.best_global_step:
            best = root / f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}"
            if best == target or self._group.gather("saving", best.exists())[0]:
                state.best_model_checkpoint = str(best)
        together(lambda: trainer.save_model(str(work / _NEW), _internal_call=True), everywhere=True)
        self._checkpoints.wait()
        together(partial(self._publish, work, target, resumable=resumable))
        if resumable:
            self.saved_step = state.global_step
        if trainer.args.push_to_hub:
            trainer._push_from_checkpoint(str(target))
        together(partial(self._rotate, work, target.name))

    def finish(self, output_dir: str) -> None:
        """With a limit of 1, only the best stays. The stock code would delete the last under its own name."""
        trainer = self._trainer
        if self._checkpoints and trainer.state.best_model_checkpoint and trainer.args.save_total_limit == 1:
            self._jointly("Tidying up failed", partial(self._rotate, Path(output_dir, _WORK), ""))

    def _publish(self, work: Path, target: Path, *, resumable: bool) -> None:
        trainer, new = self._trainer, work / _NEW
        new.mkdir(exist_ok=True)
        holders = [*trainer.callback_handler.callbacks, trainer.control]
        stateful: list[Any] = [holder for holder in holders if isinstance(holder, ExportableState)]
        exported = TrainerState(stateful_callbacks=stateful)
        trainer.state.stateful_callbacks = exported.stateful_callbacks
        trainer.state.save_to_json(str(new / TRAINER_STATE_NAME))
        if resumable:
            torch.save(trainer.lr_scheduler.state_dict(), new / SCHEDULER_NAME)
            (slot,) = Folder(work).published()
            (work / str(slot)).rename(new / str(slot))
        for path in (*new.rglob("*"), new):
            sync(path)
        if target.exists():
            (work / _REPLACED).mkdir()
            target.rename(work / _REPLACED / target.name)
        new.rename(target)
        sync(target.parent)

    def _rotate(self, work: Path, newest: str) -> None:
        limit, best = self._trainer.args.save_total_limit, self._trainer.state.best_model_checkpoint
        if limit is not None and limit > 0:
            folders = list(map(Path, sort_checkpoints(str(work.parent), use_mtime=True)))
            kept = {newest, Path(best).name if best else ""}
            others = [folder for folder in folders if folder.name not in kept]
            for folder in others[: max(0, len(folders) - limit)]:
                if not folder.is_symlink():
                    shutil.rmtree(folder.rename(work / _OUTDATED))
        _clear(work)

    def _tidy(self, work: Path, kind: object, *_: object) -> None:
        if kind is None:
            self._jointly("Tidying up failed", lambda: shutil.rmtree(work, ignore_errors=True))

    def _jointly(self, doing: str, work: Callable[[], object], *, everywhere: bool = False) -> None:
        def run() -> None:
            if everywhere or self._group.rank == 0:
                work()

        self._group.activity.phase = "saving"
        jointly(self._group, "saving", doing, run)
        self._group.activity.phase = "user code"
        self._group.activity.advances += 1


def recover(output_dir: str) -> None:
    """Put back a folder that a kill caught between the two renames that replace it."""
    for folder in Path(output_dir, _WORK, _REPLACED).glob("*"):
        if not (target := Path(output_dir, folder.name)).exists():
            folder.rename(target)


def _other_run(root: Path, contents: Contents, precision: str) -> str | None:
    """The same run may begin again in its folder, as under the stock Trainer."""
    for path in sorted(root.glob(f"{PREFIX_CHECKPOINT_DIR}-*")):
        with suppress(CheckpointError):  # A damaged one tells nothing.
            for slot in (folder := Folder(path)).published():
                if difference := next(_differences(read_manifest(folder, slot), contents, precision), None):
                    return (
                        f"{path} is from another run ({difference}), and this one would replace or prune its "
                        "checkpoints. Use a new output_dir, or delete them."
                    )
    return None


def _differences(manifest: Manifest, contents: Contents, precision: str) -> Iterator[str]:
    yield from contents.differences_at_start(manifest)
    progress = manifest.objects.get(TrainerProgress.__name__)
    if progress and (then := progress["state"]["precision"]) != precision:
        yield f"mixed precision was {then!r} and is now {precision!r}"


def _clear(work: Path) -> None:
    """Of what this save or a killed one left."""
    for name in (_NEW, _OUTDATED, *map(str, Folder(work).slots())):
        if (work / name).exists():
            shutil.rmtree(work / name)
    if (work / _REPLACED).exists():
        shutil.rmtree((work / _REPLACED).rename(work / _OUTDATED))
