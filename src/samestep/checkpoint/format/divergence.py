"""Follows a run's loss, to know which checkpoint came before it diverged. No bit depends on it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any

_WINDOW = 16
# A loss is too high if it is above the best window's median by all of these: a multiple of the change from
# step to step, a share of that median, and a share of the first loss, for a run that comes close to zero.
_NOISES, _OF_LEVEL, _OF_FIRST = 8, 0.5, 0.02
# Until there is a window, as a multiple of the first loss.
_AT_FIRST = 10
# Trouble is over after as many good steps in a row as it had bad ones, up to this.
_RECOVERY_STEPS = 10
# A loss may rise for good, as with new data. After this many steps it is judged from its new level too.
_NEW_LEVEL_STEPS = 1000


@dataclass
class _Level:
    first: float | None = None
    limit: float | None = None
    window: list[float] = field(default_factory=list)
    # The present trouble's bad steps, and the good ones since the last of them.
    bad: int = 0
    good: int = 0
    # The newest checkpoint that a good step had followed when the trouble began.
    sound: int | None = None

    def add(self, loss: float, newest: int | None) -> None:
        if math.isfinite(loss) and self.first is None and loss:
            self.first, self.limit = loss, loss + _AT_FIRST * abs(loss)
        if not math.isfinite(loss) or (self.limit is not None and loss > self.limit):
            self.bad, self.good = self.bad + 1, 0
        else:
            self.good += 1
            self.bad = 0 if self.good >= min(self.bad, _RECOVERY_STEPS) else self.bad
        if not self.bad or self.sound is None:
            self.sound = newest
        if math.isfinite(loss):
            self.window.append(loss)
            if len(self.window) == _WINDOW:
                self._lower_limit()

    def _lower_limit(self) -> None:
        level, noise = median(self.window), median(abs(b - a) for a, b in pairwise(self.window))
        if self.first is not None and self.limit is not None:
            margin = max(_NOISES * noise, _OF_LEVEL * abs(level), _OF_FIRST * abs(self.first))
            self.limit = min(self.limit, level + margin)
        del self.window[: _WINDOW // 2]


class DivergenceDetector:
    """Each `Step`'s loss against its best level and against its latest, and the saved tensors."""

    def __init__(self, state: Mapping[str, Any], oldest: int | None) -> None:
        """`state` is the resumed checkpoint's, if it has one. `oldest` is the first step in the folder."""
        self._levels = {
            name: [_Level(**level) for level in pair] for name, pair in state.get("losses", {}).items()
        }
        self._last_without_nan: int | None = state.get("last_without_nan")
        self._oldest = oldest
        self._at_snapshot: dict[str, list[dict[str, Any]]] = {}

    def add(self, name: str, loss: float, newest: int | None) -> None:
        """`loss` is NaN for a step that overflowed. `newest` is the step of the latest checkpoint."""
        if name not in self._levels:
            self._levels[name] = [_Level(sound=self._oldest), _Level(sound=self._oldest)]
        levels = self._levels[name]
        if levels[1].bad >= _NEW_LEVEL_STEPS and math.isfinite(loss):
            levels[1] = _Level()
        for level in levels:
            level.add(loss, newest)

    def snapshot(self) -> None:
        """A snapshot is taken. The loop goes on while it is written."""
        self._at_snapshot = self.state()["losses"]

    def state(self) -> dict[str, Any]:
        losses = {name: list(map(asdict, pair)) for name, pair in self._levels.items()}
        return {"losses": losses, "last_without_nan": self._last_without_nan}

    def at_save(self, step: int, *, holds_nan: bool) -> tuple[dict[str, Any], set[int]]:
        """As of the snapshot: the state, and the checkpoints from before trouble that is not over."""
        sound = {level["sound"] for pair in self._at_snapshot.values() for level in pair if level["bad"]}
        if holds_nan:
            sound.add(self._last_without_nan)
        else:
            self._last_without_nan = step
        return {"losses": self._at_snapshot, "last_without_nan": self._last_without_nan}, sound - {None}
