"""Knows whether the loop stands where its state may be saved."""

import sys

from samestep.checkpoint.state.contents import Contents
from samestep.errors import CheckpointError
from samestep.runtime.stop.interruptions import inside_handler, raised_by_handler

_BY_HANDLER = (
    "a signal handler cut the loop short, which it can do between any two lines. To save and stop on that "
    "signal, list it in Checkpoints(signals=...)"
)
_IN_STEP = "a step had begun and had not ended. Leave the loop after step(batch) or step.update()"
_IN_BODY = (
    "the loop was left between a step and maybe_save(), where its other objects may lag that step. Call "
    "maybe_save() first, or use `break` or trainer.stop()"
)


class SafePoints:
    def __init__(self, contents: Contents) -> None:
        # With one Step and its loaders, the end of a step is a whole state.
        self._has_more = len(contents.objects) - len(contents.loaders) > 1
        self._begun: set[object] = set()
        self._abandoned = False
        # Since the last `maybe_save` or `save`: the first batch that was trained on, and whether more were.
        self._first_batch: int | None = None
        self._more_batches = False
        self.uses_maybe_save = False
        # All of the loop may run inside an `except` block.
        self._earlier_error = sys.exception()

    def begin_step(self, step: object) -> None:
        self._begun.add(step)

    def abandon_step(self, step: object) -> None:
        self._begun.discard(step)
        self._abandoned = True

    def end_step(self, step: object, batch: int) -> None:
        self._first_batch = batch if self._first_batch is None else self._first_batch
        self._more_batches |= batch != self._first_batch
        self._abandoned = False
        self._begun.discard(step)

    def vouch(self, call: str) -> None:
        """The script says by this call that its state is whole."""
        if self._begun:
            raise CheckpointError(
                f"{call} was called inside a step, or after one that raised in its update, so the state is "
                "not whole. Call it after step(batch) or step.update() has returned."
            )
        self._first_batch, self._more_batches, self._abandoned = None, False, False

    def interruption(self, error: BaseException | None) -> str | None:
        return _BY_HANDLER if raised_by_handler(error, since=self._earlier_error) else None

    def doubt(self, error: BaseException | None) -> str | None:
        """Why the state may not be whole as the loop ends, with this exception or with none."""
        error = None if error is self._earlier_error else error
        if inside_handler() or self.interruption(error):
            return _BY_HANDLER
        if self._begun or (self._abandoned and error is not None):
            return _IN_STEP
        # A loop that never calls `maybe_save` has no such place to miss.
        in_body = self._first_batch is not None and (self.uses_maybe_save or not self._more_batches)
        return _IN_BODY if self._has_more and in_body and (error is not None or self._abandoned) else None

    def is_in_step(self) -> bool:
        return bool(self._begun)
