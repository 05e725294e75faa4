"""What the checks of one step find, on any process."""

from collections.abc import Iterable, Sequence

from samestep.runtime.run import Context

# The names at fault, by cause and message.
ViolationsByCause = dict[tuple[str, str], list[str]]
_SHOWN = 3


class Violations:
    def __init__(self, context: Context) -> None:
        self._promise = context.promise
        self._found: ViolationsByCause = {}

    def add(self, cause: str, message: str, names: Sequence[str]) -> None:
        """`message` has a {} for the names."""
        if names:
            self._found.setdefault((cause, message), []).extend(names)

    def take(self) -> ViolationsByCause:
        found, self._found = self._found, {}
        return found

    def merge(self, everyone: Iterable[ViolationsByCause]) -> None:
        for found in everyone:
            for (cause, message), names in found.items():
                self.add(cause, message, names)

    def tell(self) -> None:
        """On every process, once all hold the same."""
        for (cause, message), names in self.take().items():
            unique = list(dict.fromkeys(names))
            more = f" (and {len(unique) - _SHOWN} more)" if len(unique) > _SHOWN else ""
            self._promise.refuse(cause, message.format(", ".join(unique[:_SHOWN]) + more))
