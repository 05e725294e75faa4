"""What samestep's own steps in a Hugging Face pipeline have in common."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from datasets.iterable_dataset import _BaseExamplesIterable


@dataclass(frozen=True)
class StepKey:
    """Names one step's random choices."""

    seed: int
    # The epoch and the part.
    place: tuple[int, int]
    # The way to the step from the pipeline's end.
    path: tuple[int, ...] = ()
    # How often each step further down the pipeline has started this one again.
    rounds: tuple[Callable[[], int], ...] = ()

    def below(self, child: int, rounds: Callable[[], int] | None = None) -> "StepKey":
        return replace(
            self, path=(*self.path, child), rounds=(*self.rounds, rounds) if rounds else self.rounds
        )

    def position(self, *more: int) -> tuple[int, ...]:
        return *self.place, len(self.path), *self.path, *(count() for count in self.rounds), *more


class ExactStep(_BaseExamplesIterable):  # type: ignore[misc]
    """Stands in for one of the library's steps. Its state is always that after the latest thing yielded."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original

    def start(self) -> dict[str, Any]:
        raise NotImplementedError

    def read(self, state: dict[str, Any], *, arrow: bool) -> Iterator[Any]:
        """Tables or examples from `state` on, which it keeps up to date."""
        raise NotImplementedError

    @property
    def is_typed(self) -> bool:
        return bool(self.original.is_typed)

    @property
    def features(self) -> Any:
        return self.original.features

    @property
    def iter_arrow(self) -> Callable[[], Iterator[Any]] | None:
        return self._iter_arrow if self.original.iter_arrow else None

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return ((0, example) for example in self.read(self._state_dict, arrow=False))

    def _iter_arrow(self) -> Iterator[tuple[int, Any]]:
        return ((0, table) for table in self.read(self._state_dict, arrow=True))

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = self.start()
        return self._state_dict
