"""How far a run has come, which names its checkpoints."""

from collections.abc import Mapping
from typing import Any

from samestep.loading.batch import Batch, portion_of
from samestep.loading.loader import Loader, identity_of


class Progress:
    """With one loader, `step` is its position. With several, it moves with the fastest at each look."""

    def __init__(self, loaders: Mapping[str, Loader], step: int | None, *, has_step: bool) -> None:
        self._loaders = loaders
        self._positions = {name: loader.step for name, loader in loaders.items()}
        self.step = max(self._positions.values(), default=0) if step is None else step
        # Each loader's state after the last of its batches that a Step took.
        self._trained: dict[str, dict[str, Any]] = {}
        if has_step and len(loaders) == 1:
            self._trained = {name: loader.state_dict() for name, loader in loaders.items()}

    def trained_on(self, batch: Batch) -> None:
        for name, loader in self._loaders.items():
            if portion_of(batch).identity is identity_of(loader):
                self._trained[name] = loader.state_dict() | {"step": batch.step + 1}

    def look(self) -> dict[str, dict[str, Any]]:
        """Bring `step` up to date. Returns the state to save for each loader that is one batch ahead.

        A loop that ends with `break`, or in a `zip`, has drawn a batch that it never trained on.
        """
        ahead = {
            name: state
            for name, state in self._trained.items()
            if self._loaders[name].step == state["step"] + 1
        }
        moved = 0
        for name, loader in self._loaders.items():
            position = loader.step - (name in ahead)
            moved = max(moved, position - self._positions[name])
            self._positions[name] = position
        self.step += moved
        return ahead
