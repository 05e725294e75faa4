"""`checkpoint-N` folders: the stock Trainer's model files, and a checkpoint of ours inside.

A folder gets its name only once it is whole, and loses it before it is deleted.
"""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from samestep.checkpoint.checkpoints import Checkpoints
from samestep.checkpoint.save.step_record import RECORD
from samestep.checkpoint.state.contents import Contents
from samestep.checkpoint.store.folder import Folder
from samestep.checkpoint.store.joint import jointly
from samestep.checkpoint.store.trainers import WORK
from samestep.files import sync
from samestep.hf.folders import SIGNATURE, Recorder, put_away_record, set_aside
from samestep.runtime import fence
from samestep.runtime.devices.checksum import checksums, is_plain_tensor
from samestep.runtime.link import confirm_round
from samestep.runtime.objects.origin import is_users_module
from samestep.runtime.run import Context
from samestep.step.dtensors import local
from samestep.step.step import parts_of
from samestep.storage import Storage
from samestep.text import printable

_NEW, _REPLACED, _OUTDATED = "new", "replaced", "outdated"
# With such a folder, the stock Trainer fails for want of optimizer.pt. Without it, it would start afresh.
_FOR_STOCK = "optimizer/README.txt"
_HOW_TO_EXPORT = (
    "For the stock Trainer to resume from FOLDER, run: samestep export FOLDER FOLDER --optimizer\n"
)

_log = logging.getLogger("samestep")


class _Staged(Checkpoints):
    """Its checkpoints move out as soon as they are written, so it has none to load and no last to save."""

    _loads = _keeps = False

    def __init__(self, folder: Path, contents: Contents) -> None:
        self._made_before = contents
        super().__init__(folder, keep=None, signals=())

    def _finish(self, error: BaseException | None) -> None:
        with self._cleanup:
            if self._saver:
                self._saver.leave()


class Saving:
    def __init__(
        self, trainer: Any, root: str, context: Context, contents: Contents, cleanup: ExitStack
    ) -> None:
        """A joint call. `root` is the folder of the `checkpoint-N`."""
        self._trainer, self._group, self._contents, self._cleanup = trainer, context.group, contents, cleanup
        self._root, self._work, self._promise = Path(root), Path(root, WORK), context.promise
        self._new = fence.own_name(self._work / _NEW)
        self._checkpoints: Checkpoints | None = None
        self._recorder: Recorder | None = None
        # The latest that a run can resume from.
        self.saved_step: int | None = None
        self._latest: tuple[Path, list[int]] | None = None
        self._jointly(f"Cannot use {printable(root)}", self._open)
        cleanup.push(self._tidy)
        self._promise.settle()

    def save(self, *, resumable: bool) -> None:
        """A joint call."""
        trainer, state, root, work = self._trainer, self._trainer.state, self._root, self._work
        target = root / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        together = partial(self._jointly, f"Saving {printable(str(target))} failed")
        together(self._make_room)
        self._promise.settle()
        if self._checkpoints is None:  # Not before, or a run that never saves would need a shared folder.
            self._checkpoints = self._cleanup.enter_context(_Staged(work, self._contents))
        trainer.store_flos()
        if state.best_global_step:
            best = root / f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}"
            if best == target or self._group.gather("saving", best.exists())[0]:
                state.best_model_checkpoint = str(best)
        together(lambda: trainer.save_model(str(self._new), _internal_call=True), everywhere=True)
        if resumable:
            self._contents.beside = self._new
            self._checkpoints.save()
            self._checkpoints.wait()
        together(partial(self._publish, work, target, resumable=resumable))
        if resumable:
            self.saved_step, self._latest = state.global_step, (target, self._checksums())
        if trainer.args.push_to_hub:
            trainer._push_from_checkpoint(str(target))
        together(partial(self._rotate, work, target.name))

    def after_callbacks(self) -> None:
        """`on_save` may put back weights that were swapped for the files, and a resume needs those. Joint."""
        if self._latest is None or self._checkpoints is None:
            return
        (target, then), self._latest = self._latest, None
        if not any(self._group.gather("saving", self._checksums() != then)):
            return
        self._contents.beside = target
        self._checkpoints.save()
        self._checkpoints.wait()

        def replace() -> None:
            (slot,), earlier = Folder(self._work).published(), Folder(target).published()
            with _way_out(self._work) as passage:
                (self._work / str(slot)).rename(passage / str(slot)).rename(target / str(slot))
                sync(target)
                for each in earlier:
                    (target / str(each)).rename(passage / str(each))

        self._jointly(f"Saving {printable(str(target))} failed", replace)

    def _checksums(self) -> list[int]:
        """Of the weights, if a callback of the script's listens."""
        callbacks = self._trainer.callback_handler.callbacks
        if not any(is_users_module(getattr(each.on_save, "__module__", None)) for each in callbacks):
            return []
        return checksums(filter(is_plain_tensor, map(local, self._trainer.model.parameters())))

    def finish(self) -> None:
        """With a limit of 1, only the best stays. The stock code would delete the last under its own name."""
        trainer = self._trainer
        if self._checkpoints and trainer.state.best_model_checkpoint and trainer.args.save_total_limit == 1:
            self._jointly("Tidying up failed", partial(self._rotate, self._work, ""))

    def _open(self) -> None:
        trainer, (step,) = self._trainer, self._contents.steps.values()
        if (
            trainer.state.global_step == 0
            and trainer._trained_in == self._root
            and (aside := set_aside(self._root))
        ):
            _log.warning(
                "samestep: the checkpoints of the last train() are now in %s.", printable(str(aside))
            )
        trainer._trained_in = self._root
        self._recorder = Recorder(trainer, self._root, self._contents, self._promise)
        parts_of(step).observers.append(self._recorder)
        self._cleanup.callback(self._recorder.close)

    def _make_room(self) -> None:
        assert self._recorder is not None
        if self._recorder.refusal is not None:
            self._promise.note("other-run", self._recorder.refusal)
        self._recorder.writes = False
        self._recorder.close()
        _clear(self._work)

    def _publish(self, work: Path, target: Path, *, resumable: bool) -> None:
        trainer, new = self._trainer, self._new
        new.mkdir(exist_ok=True)
        holders = [*trainer.callback_handler.callbacks, trainer.control]
        stateful: list[Any] = [holder for holder in holders if isinstance(holder, ExportableState)]
        exported = TrainerState(stateful_callbacks=stateful)
        trainer.state.stateful_callbacks = exported.stateful_callbacks
        trainer.state.save_to_json(str(new / TRAINER_STATE_NAME))
        if trainer._restarts is not None:
            (new / SIGNATURE).write_text(trainer._restarts.signature)
        if resumable:
            torch.save(trainer.lr_scheduler.state_dict(), new / SCHEDULER_NAME)
            (slot,) = Folder(work).published()
            (work / str(slot)).rename(new / str(slot))
            Storage(new).write(_FOR_STOCK, _HOW_TO_EXPORT.encode())
        for path in (*new.rglob("*"), new):
            sync(path)
        (replaced := fence.own_name(work / _REPLACED)).mkdir()
        confirm_round()
        if target.exists():
            target.rename(replaced / target.name)
        new.rename(target)
        sync(target.parent)

    def _rotate(self, work: Path, newest: str) -> None:
        limit, best = self._trainer.args.save_total_limit, self._trainer.state.best_model_checkpoint
        if limit is not None and limit > 0:
            assert self._recorder is not None
            # The same run has been further before, and may still be resumed there.
            ahead = {
                path for n, path in self._recorder.earlier.items() if n > self._trainer.state.global_step
            }
            listed = map(Path, sort_checkpoints(str(work.parent), use_mtime=True))
            folders = [folder for folder in listed if folder not in ahead]
            kept = {newest, Path(best).name if best else ""}
            others = [folder for folder in folders if folder.name not in kept]
            with _way_out(work) as outdated:
                for folder in others[: max(0, len(folders) - limit)]:
                    if not folder.is_symlink():
                        folder.rename(outdated / folder.name)
        _clear(work)

    def _tidy(self, kind: object, *_: object) -> None:
        def tidy() -> None:
            assert self._recorder is not None
            self._recorder.close()
            put_away_record(self._root)
            if not (self._work / RECORD).exists():
                shutil.rmtree(self._work, ignore_errors=True)

        if kind is None:
            self._jointly("Tidying up failed", tidy)

    def _jointly(self, doing: str, work: Callable[[], object], *, everywhere: bool = False) -> None:
        def run() -> None:
            if everywhere or self._group.rank == 0:
                confirm_round()
                work()

        self._group.activity.phase = "saving"
        jointly(self._group, "saving", doing, run)
        self._group.activity.phase = "user code"
        self._group.activity.advances += 1


def recover(output_dir: str) -> None:
    """Put back a folder that a kill caught between the two renames that replace it."""
    for folder in fence.claim(Path(output_dir, WORK, _REPLACED)).glob("*"):
        if not (target := Path(output_dir, folder.name)).exists():
            folder.rename(target)


def _clear(work: Path) -> None:
    """Of what this save or a killed one left."""
    with _way_out(work) as outdated:
        slots = (work / str(slot) for slot in Folder(work).slots())
        for path in filter(Path.exists, (fence.claim(work / _NEW), fence.claim(work / _REPLACED), *slots)):
            path.rename(outdated / path.name)


@contextmanager
def _way_out(work: Path) -> Iterator[Path]:
    """What is in that folder at the end is deleted."""
    shutil.rmtree(outdated := fence.claim(work / _OUTDATED), ignore_errors=True)
    outdated.mkdir(parents=True, exist_ok=True)
    confirm_round()
    yield outdated
    shutil.rmtree(outdated)
