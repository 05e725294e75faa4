"""Which checkpoints stay. It follows the folder in memory, so a save costs no more as they pile up."""

import logging
from bisect import bisect_right, insort
from collections.abc import Collection, Sequence

from samestep.checkpoint.store.folder import Folder, Slot

_log = logging.getLogger("samestep")


class Retention:
    def __init__(self, folder: Folder, keep: int | None, slots: Sequence[Slot], resumed: Slot | None) -> None:
        self._folder, self._keep = folder, keep
        whole = {slot.step: slot for slot in sorted(slots) if resumed is None or slot <= resumed}
        self._whole, self._steps = whole, list(whole)
        # Damaged ones and earlier revisions. They never count as kept, and stay until the run passes them.
        self._spare = [slot for slot in slots if whole.get(slot.step) != slot]
        self._told: set[int] = set()

    def add(self, new: Slot, before_divergence: Collection[int]) -> list[Slot]:
        """Returns the checkpoints that `new` makes needless."""
        if new.step in self._whole:
            self._spare.append(self._whole[new.step])
        else:
            insort(self._steps, new.step)
        self._whole[new.step] = new
        outdated = [slot for slot in self._spare if slot < new]
        self._spare = [slot for slot in self._spare if slot > new]
        if self._keep is not None:
            older = self._steps[: max(0, bisect_right(self._steps, new.step) - self._keep)]
            # The first trouble's and the latest's, so that their number is bounded.
            ends = [min(before_divergence), max(before_divergence)] if before_divergence else []
            sound = {self._steps[max(0, bisect_right(self._steps, end) - 1)] for end in ends}
            outdated += [self._whole.pop(step) for step in older if step not in sound]
            self._steps[: len(older)] = saved = [step for step in older if step in sound]
            self._tell(saved)
        return outdated

    def _tell(self, steps: list[int]) -> None:
        for step in set(steps) - self._told:
            self._told.add(step)
            _log.warning(
                "samestep: keeping %s, since the run seems to have diverged after it. To go back to it, move "
                "the newer step-* folders away.",
                self._folder.show(self._whole[step]),
            )
