"""The seed of a Step's random streams: the run's, unless `seed_everything` chose another before it began."""

from collections.abc import Mapping
from typing import Any

from samestep import migrations
from samestep.runtime.rng.seeding import chosen_seed
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import Context


class StepSeed:
    def __init__(self, context: Context, streams: Streams) -> None:
        """A joint call."""
        self._context, self._streams = context, streams
        # A loop may seed in each epoch, so only the seed at building tells one trial from another.
        self._as_built = self._chosen = self._ask()
        self._has_begun = False

    def begin(self) -> None:
        if not self._has_begun:
            self._use(self._ask())

    def state_dict(self) -> dict[str, Any]:
        return {"seeds": {"as_built": self._as_built, "chosen": self._chosen, "has_begun": self._has_begun}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = migrations.step_seeds(state, self._as_built)
        then, now = (
            self._context.settings.seed if s is None else s for s in (saved["as_built"], self._as_built)
        )
        if then != now:
            self._context.promise.refuse(
                "other-run",
                f"The saved run had the seed {then}, and seed_everything now leaves {now}. Give each trial a "
                "folder of its own.",
            )
        elif saved["has_begun"]:
            self._use(saved["chosen"])

    def _ask(self) -> int | None:
        return self._context.group.gather("Step()", chosen_seed())[0]

    def _use(self, chosen: int | None) -> None:
        self._chosen, self._has_begun = chosen, True
        self._streams.seed = self._context.settings.seed if chosen is None else chosen
