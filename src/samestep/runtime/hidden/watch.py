"""Compares what users' code can reach before and after each call, without calling it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from samestep.runtime.hidden.entropy import noticing_entropy
from samestep.runtime.hidden.generators import OwnedGenerators
from samestep.runtime.hidden.holders import Holder, holders_among
from samestep.runtime.hidden.marks import NOTHING, Mark, mark
from samestep.runtime.hidden.reads import tracing
from samestep.runtime.reach import MAX_ITEMS

# A change that a cache would hardly make is worth 1, and a count that only keeps rising a quarter.
_ENOUGH = 2.0


@dataclass
class _History:
    evidence: float = 0.0
    increment: int | None = None
    # A call has used what an earlier one left.
    used: bool = False
    latest: Mark = NOTHING


class StateWatch:
    """State is carried if calls use it and keep changing it, in a way that their shapes do not explain.

    That spares caches, values that are only kept for a look afterwards, and tallies.

    Attributes:
        carried: The names of such values.
        generators: The names of generators that go on from call to call.
    """

    def __init__(self, *, traces: bool = True) -> None:
        """Without `traces`, uses are read off the code. Following them would disturb torch.compile."""
        self._traces = traces
        self._generators = OwnedGenerators()
        self._histories: dict[tuple[str, str], dict[str, _History]] = {}
        self._sizes: Sequence[int] | None = None
        self.carried: list[str] = []
        self.generators: list[str] = []

    @contextmanager
    def call(
        self, objects: Mapping[str, Any], sizes: Sequence[int] = (), more: Sequence[Holder] = ()
    ) -> Iterator[None]:
        """Enclose one call. `objects` come from `reachable`, and `sizes` are those of the call's input."""
        holders = [*holders_among(objects), *more]
        before = list(map(_marks, holders))
        traced = [(h.owner, self._changing(h)) for h in holders if h.owner is not None and self._traces]
        self._generators.before(objects)
        unseeded: list[str] = []
        with (
            tracing([entry for entry in traced if entry[1]]) as followed,
            noticing_entropy(unseeded.append) if self._traces else nullcontext(),
        ):
            yield
        self.generators = list(dict.fromkeys((*self.generators, *self._generators.after(), *unseeded)))
        found = []
        for holder, earlier in zip(holders, before, strict=True):
            for name, items in _marks(holder).items():
                self._compare(holder.prefix, name, earlier.get(name, {"": NOTHING}), items, sizes)
            if values := self._changing(holder):
                is_traced = holder.owner is not None and self._traces
                if uses := followed.get(id(holder.owner)) if is_traced else holder.uses_as_written(values):
                    found.append((holder, values, uses))
        # A hook may fill what another function then reads, under another name.
        fresh = {id(values[name]) for _, values, uses in found for name in uses.overwritten if name in values}
        for holder, values, uses in found:
            stale = {
                name for name, value in values.items() if type(value) in (int, bool) or id(value) not in fresh
            }
            self._conclude(holder.prefix, set(values), uses.used & stale)
        self._sizes = sizes

    def settled(self) -> dict[str, Mark]:
        """Values that some call set and later ones use. A cache is the same on every process."""
        return {
            f"{prefix}{name}{key}": history.latest
            for (prefix, name), items in self._histories.items()
            for key, history in items.items()
            if history.used and history.latest.kind == "values" and type(history.latest.content) is not tuple
        }

    def _changing(self, holder: Holder) -> dict[str, Any]:
        values = holder.values() if self._histories else {}
        return {name: value for name, value in values.items() if (holder.prefix, name) in self._histories}

    def _compare(
        self, prefix: str, name: str, earlier: dict[str, Mark], later: dict[str, Mark], sizes: Sequence[int]
    ) -> None:
        known = self._histories.get((prefix, name), {})
        for key, now in later.items():
            then = earlier.get(key, now)  # A dict that only gains keys is a cache.
            if now != then and now.kind != "other":
                history = self._histories.setdefault((prefix, name), known).setdefault(key, _History())
                self._weigh(history, then, now, sizes)
                history.latest = now
            elif key in known and known[key].increment is not None:
                known[key].evidence, known[key].increment = 0.0, None

    def _weigh(self, history: _History, then: Mark, now: Mark, sizes: Sequence[int]) -> None:
        if then.kind != now.kind or then.size == now.size:
            history.evidence += now.kind == "values"
            return
        old, new = (m.size if m.kind == "count" else math.prod(m.size[:1]) for m in (then, now))
        increment, previous = new - old, history.increment
        history.increment = increment
        if not increment or self._follows_sizes(new, increment, sizes):
            history.evidence = 0.0
        elif previous is None:
            history.evidence = 1.0
        elif previous == increment or (abs(increment) == 1 and previous == -increment):
            history.evidence += 1.0
        else:
            history.evidence = history.evidence + 0.25 if previous * increment > 0 else 0.0

    def _follows_sizes(self, value: int, increment: int, sizes: Sequence[int]) -> bool:
        if self._sizes is None:
            return value in sizes and value > 1
        moves = [now - then for then, now in zip(self._sizes, sizes, strict=False) if now != then]
        return any(increment * move > 0 and increment % move == 0 for move in moves)

    def _conclude(self, prefix: str, changing: set[str], used: set[str]) -> None:
        for name in sorted(changing):
            for key, history in self._histories[prefix, name].items():
                history.used |= name in used
                path = f"{prefix}{name}{key}"
                if history.used and history.evidence >= _ENOUGH and path not in self.carried:
                    self.carried.append(path)


def _marks(holder: Holder) -> dict[str, dict[str, Mark]]:
    """By name, and then by key for a dict, or else under ""."""
    return {name: _items(value) for name, value in holder.values().items()}


def _items(value: Any) -> dict[str, Mark]:
    if not issubclass(type(value), dict):
        return {"": mark(value)}
    items = islice(dict.items(value), MAX_ITEMS)
    return {f"[{key!r}]": mark(item) for key, item in items if type(key) in (str, int)}
