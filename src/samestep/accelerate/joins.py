"""Stops for a host that waits to join. Only the script can set its own counts, from a save of its own."""

from samestep.runtime.link import Link
from samestep.runtime.run import Context
from samestep.runtime.stop import signals

# The step at which a round began that has stopped for a host, and whether that has lost all of its work.
_BEGAN, _STARTS_OVER = "accelerate began", "accelerate starts over"


class Joins:
    def __init__(self, context: Context, link: Link) -> None:
        self._context, self._link, self.has_saved = context, link, False
        self._request = context.cleanup.enter_context(signals.stop_requests((), context.group.alert))
        self._began: int | None = None
        self._starts_over = bool(link.round.notes.get(_STARTS_OVER))

    def between_steps(self, steps: int) -> None:
        """A joint call."""
        group, has_saved, self.has_saved = self._context.group, self.has_saved, False
        if self._began is None:
            self._begin(steps)
        if self._starts_over or not group.alerts:
            return
        pauses, saves = zip(*group.gather("between steps", (self._request.pause, has_saved)), strict=True)
        if any(pauses) and any(saves) and steps != self._began:
            self._link.note(_BEGAN, self._began)
            raise signals.Stopped

    def _begin(self, steps: int) -> None:
        self._began, before = steps, self._link.round.notes.pop(_BEGAN, None)
        self._link.note(_BEGAN, None)
        if before is not None and steps <= before:
            self._starts_over = True
            self._link.note(_STARTS_OVER, True)
            if self._context.run.is_main:
                self._context.run.log.warning(
                    "samestep: the script has not loaded its last save, and trains from step %d again. So "
                    "further hosts wait. Have it call load_state on its newest folder.",
                    steps,
                )
