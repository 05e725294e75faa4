"""Another library's trainer under a `samestep launch` that restarts it, with no change to the script."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from samestep.checkpoint import redirect
from samestep.checkpoint.memory.keeper import Keeper, Snapshot
from samestep.loading.resume.bytecode import is_readable, loops
from samestep.loading.resume.frames import iteration_at
from samestep.order.seeds import fingerprint
from samestep.runtime.link import SAVE, Link, current_link
from samestep.runtime.objects.origin import users_frames
from samestep.runtime.run import Context
from samestep.runtime.stop import signals

_keys: set[str] = set()
# In place of a checkpoint, for calls that cannot be told apart.
_UNCLEAR = "unclear"
_NOTES = {"unsaved_for": 0.0}


class Restarts:
    """Of one call that trains.

    Attributes:
        key: The same for that call in every round.
        signature: For its checkpoints, since a later call may save under the same names.
    """

    def __init__(self, link: Link, key: str, *, may_repeat: bool) -> None:
        """If it `may_repeat`, a later call could have the same key."""
        self.link, self.key, self._may_repeat = link, key, may_repeat
        self.signature = f"{link.round.job}-{key}"
        self._keeper: Keeper | None = None

    def begin(self, context: Context, cleanup: ExitStack, *, keeps: bool) -> None:
        """A joint call."""
        self._group, self._alerts = context.group, -1
        self._request = cleanup.enter_context(signals.stop_requests((), context.group.alert))
        if keeps:
            self._keeper = keeper = Keeper(self.link, context.group, context.device, self.key)
            cleanup.callback(keeper.close)

    def between_steps(self, step: int, take: Callable[[], Snapshot], save: Callable[[], Any]) -> None:
        """Keeps a snapshot if one is due, and stops if the launcher asks. A joint call."""
        group, keeper, reasons = self._group, self._keeper, set[str | None]()
        if group.alerts != self._alerts:
            self._alerts = group.alerts
            reasons = set(group.gather("between steps", self._request.pause)) - {None}
        if reasons:
            if keeper is None or SAVE in reasons or not keeper.keep_last(step, take, _NOTES):
                save()
            raise signals.Stopped
        if keeper is not None and keeper.is_due(step):
            keeper.keep(step, take, _NOTES)

    def end(self) -> None:
        """Its snapshot stays, since the script may not have saved, and a restart runs it from the top."""
        if self._keeper is not None:
            self._keeper.release(drops=self._may_repeat)
        if self._may_repeat:
            self.link.note(self.key, _UNCLEAR)


def restarts_of(*facts: object) -> Restarts | None:
    """A restarted sweep may skip the runs that are done, so a call goes by its `facts`, line and loops."""
    if redirect.adjust is not None or (link := current_link()) is None:
        return None
    frames = list(users_frames(sys._getframe()))
    iteration = iteration_at(sys._getframe(), ()) if is_readable() else None
    lines = [(each.f_code.co_name, each.f_lineno) for each in frames]
    key = fingerprint(
        re.sub(" at 0x[0-9a-f]+", "", repr((facts, lines, iteration and iteration.values))).encode()
    )
    if key in _keys or link.round.notes.get(key) == _UNCLEAR:
        link.note(key, _UNCLEAR)
        link.tell("drop", key=key, but=None)
        return None
    _keys.add(key)
    is_in_loop = any(loop.start < each.f_lasti < loop.stop for each in frames for loop in loops(each.f_code))
    return Restarts(link, key, may_repeat=is_in_loop and iteration is None)
