"""Refuses processes that hold different data, before a step trains on any."""

from collections.abc import Callable
from typing import NamedTuple

from samestep.loading.job import Surroundings
from samestep.runtime.comm.errors import who_has_what


class Evidence(NamedTuple):
    """What one process found as its loader began."""

    seed: int
    marks: dict[str, str]
    # Of the first step's micro-batch 0, which every process made. Empty if that cannot be done.
    fetched: str


class Agreement:
    def __init__(self, around: Surroundings, own: Evidence, survey: Callable[[], str]) -> None:
        """`survey` gives a digest of samples from all over the dataset."""
        self._around, self._own, self._survey = around, own, survey
        self._is_reached = False

    def __call__(self) -> None:
        """A joint call, until it has once returned."""
        if self._is_reached:
            return
        everyone = self._around.gather("comparing the data", self._own)
        self._around.promise.settle()  # Data that does not repeat in one process explains itself better.
        if (found := self._difference(everyone)) is not None:
            self._around.promise.breach(*found)
        self._is_reached = True

    def _difference(self, everyone: list[Evidence]) -> tuple[str, str] | None:
        seeds, marks, fetched = zip(*everyone, strict=True)
        if len(set(seeds)) > 1:
            return "different-data", (
                f"The processes' loaders began with different seeds ({who_has_what(seeds)}), since some have "
                "another loader or a seed_everything that the rest lack. Pass Loader(seed=...)."
            )
        shared = (name for name in marks[0] if all(name in each for each in marks))
        names = [name for name in shared if len({each[name] for each in marks}) > 1]
        # An attribute may be a buffer or a cache, so only what the dataset gives is evidence.
        name = next((name for name in names if not name.startswith("the attribute")), None)
        if name is None and names and (len(set(fetched)) > 1 or self._surveys_differ()):
            name = names[0]
        if name is not None:
            return "different-data", (
                f"The processes hold different data: they differ in {name} "
                f"({who_has_what([each[name] for each in marks])}). Call samestep.init() before random_split "
                "and whatever else draws to build the dataset, with one seed on every process, and sort the "
                "result of os.listdir or a set."
            )
        if len(set(fetched)) > 1:
            return "rank-in-data", (
                f"Each process made the same micro-batch, and they differ ({who_has_what(fetched)}). The "
                "data code follows the rank or an unseeded generator, or the processes read other files. The "
                "loader shares out the samples and keys the global generators, so draw from those."
            )
        return None

    def _surveys_differ(self) -> bool:
        return len(set(self._around.gather("comparing the data", self._survey())) - {""}) > 1
