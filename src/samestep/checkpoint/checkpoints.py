"""`Checkpoints`: resume if possible, save on schedule, and stop cleanly on a signal."""

import os
import sys
from collections.abc import Collection
from contextlib import ExitStack
from types import TracebackType
from typing import Self

from samestep.arguments import flag
from samestep.checkpoint import redirect
from samestep.checkpoint.resume.resume import resume as resume_run
from samestep.checkpoint.save.saver import Saver
from samestep.checkpoint.state.contents import Contents
from samestep.checkpoint.store.folder import Folder
from samestep.checkpoint.store.lease import open_folder
from samestep.checkpoint.store.options import Options
from samestep.errors import CheckpointError
from samestep.runtime.run import require_context
from samestep.runtime.stop.signals import STOP_SIGNALS, stop_signals

# By folder.
_open: dict[str, "Checkpoints"] = {}
os.register_at_fork(after_in_child=_open.clear)


class Checkpoints:
    """Saves a run, and resumes it to the same bits on any number of processes.

    Building it resumes from the newest whole checkpoint, if there is one. Leaving its `with` block cleanly
    saves the last step, if that is known to be whole. Every process builds it and makes the same calls on it.

    While it is open, one of `signals` on any process makes all of them save at the next `maybe_save` and exit
    with status 75. Under a `samestep launch` that restarts, `maybe_save` also keeps snapshots in memory.

    Args:
        folder: A path that every host sees, or an fsspec URL such as `s3://bucket/run`.
        *stateful: `Step`s, `Loader`s and anything else with `state_dict` and `load_state_dict`. A
            loader or a scheduler that the loop uses is saved even if it is left out.
        every: Steps between saves.
        minutes: The longest time between saves. Without `every`, the default is 10.
        keep: How many checkpoints stay. None keeps all. If the run diverges, one from before that stays too.
        resume: False refuses a folder that already has a checkpoint.
        allow_changes: What may differ from the checkpoint, such as `["batch_size"]`. The error that
            refuses a change gives its name. With `"schedule"`, the script's hyperparameters and schedulers
            apply from the resumed step, and the optimizer's state is kept.
        save_frozen: False leaves out a `Step`'s parameters that have never trained, such as the base model
            under LoRA. The script must build them alike each time.
        signals: Those that stop the job, by number or name. The default is SIGTERM, SIGUSR1 and Ctrl-C's
            SIGINT. Handlers that the script has installed for them are called too.

    Attributes:
        resumed_from: The step that the run resumed at, or None if it started afresh.
    """

    # False where the objects are known to be ahead of the folder, as in a trainer's second `fit`.
    _loads = True
    # For a folder that is opened only after training has changed the objects.
    _made_before: Contents | None = None
    # False where another keeps the objects in the launchers' memory.
    _keeps = True
    _saver: Saver | None

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *stateful: object,
        every: int | None = None,
        minutes: float | None = None,
        keep: int | None = 3,
        resume: bool = True,
        allow_changes: Collection[str] = (),
        save_frozen: bool = True,
        signals: Collection[int | str] = STOP_SIGNALS,
    ) -> None:
        context = require_context("Checkpoints")
        run = context.run
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"Checkpoints takes a folder or URL first, not {folder!r:.60}.")
        allowed = [allow_changes] if isinstance(allow_changes, str) else sorted(allow_changes)
        options = Options(Folder(folder), every, minutes, keep, resume, allowed, stop_signals(signals))
        save_frozen = flag("save_frozen", save_frozen)
        self._options = options = redirect.adjust(options) if redirect.adjust else options
        contents = self._made_before or Contents(run, stateful, save_frozen=save_frozen)
        facts = {"the objects to save": list(contents.objects), **vars(options), "folder": None}
        facts["save_frozen"] = save_frozen
        context.group.agree("Checkpoints()", facts, "Build the same Checkpoints on every process.")
        if options.read_up_to is None and (earlier := _open.get(options.folder.key)) is not None:
            earlier._give_way()
        self._closed = self._entered = self._gave_way = False
        with ExitStack() as cleanup:
            cleanup.callback(self._forget)
            token, slots = open_folder(context.group, options, cleanup)
            resumed = resume_run(context, options.folder, slots, contents, allowed) if self._loads else None
            self.resumed_from = resumed.slot.step if resumed else None
            # `replay` only reads, and has no token.
            self._saver = None
            if token:
                self._saver = Saver(run, options, contents, token, slots, resumed, cleanup, keeps=self._keeps)
                _open[options.folder.key] = self
                cleanup.callback(_open.pop, options.folder.key, None)
            self._cleanup = cleanup.pop_all()
        context.cleanup.callback(self._cleanup.close)
        if redirect.on_open:
            redirect.on_open(redirect.Opened(options, contents.steps, self.resumed_from, self.wait))

    def maybe_save(self) -> bool:
        """Call it last in the loop's body. Starts a save if one is due, and says whether it did.

        It also raises if an earlier save failed, and exits if a signal asked the job to stop.
        """
        self._check_open()
        return self._saver is not None and self._saver.maybe_save()

    def save(self) -> None:
        """Take a snapshot now, and write it in the background. An earlier save finishes first.

        In a signal handler, it makes the next `maybe_save` save instead.
        """
        self._check_open()
        if self._saver:
            self._saver.save()

    def wait(self) -> None:
        """Return once the latest save is safely stored, or raise why it is not."""
        if self._saver:
            self._saver.wait()

    def close(self) -> None:
        """Save the last step and give the folder up, as leaving the `with` block does."""
        self._finish(sys.exception())

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._finish(error)
            return
        with self._cleanup:
            if self._saver:
                self._saver.break_off(error)

    def _finish(self, error: BaseException | None) -> None:
        if self._gave_way:
            self._check_open()  # Or the last step would go unsaved without a word.
        with self._cleanup:
            if self._saver:
                self._saver.finish(error)

    def _give_way(self) -> None:
        """To a later one on the same folder, as when a notebook's cell runs again. It saves nothing more."""
        if self._entered:
            raise CheckpointError(
                f"This script is already inside the `with` block of a Checkpoints on {self._options.folder}. "
                "List all objects in that one, or give each a folder of its own."
            )
        self._gave_way = True
        with self._cleanup:
            if self._saver:
                self._saver.leave()

    def _forget(self) -> None:
        self._closed, self._saver = True, None

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError(
                "These Checkpoints are closed. Keep the loop inside their `with` block, and build no other "
                "on the same folder meanwhile."
            )
