"""What Lightning gets in the place of a script's loader. To the script, it is still that loader."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from samestep.frameworks.data import Source, as_it_is
from samestep.lightning.library import part

_LOOPS = part("utilities.combined_loader").__name__


class LoaderStandIn:
    def __init__(self, loader: Any) -> None:
        # A CombinedLoader keeps what it was given, from one run to the next.
        self.loader: Any = loader.loader if isinstance(loader, LoaderStandIn) else loader
        self.source = Source.of(self.loader)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DataLoader if isinstance(self.loader, DataLoader) else type(self)

    def __getattr__(self, name: str) -> Any:
        # With those two methods, Lightning would save and load the position itself.
        if name.startswith("_") or name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        return (
            self.for_the_loop() if sys._getframe(1).f_globals.get("__name__") == _LOOPS else iter(self.loader)
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return as_it_is, (self.loader,)

    def for_the_loop(self) -> Iterator[Any]:
        raise NotImplementedError
