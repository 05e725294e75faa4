"""Whether code uses what an earlier call left in a variable, or only overwrites it or adds to it.

`self.last = x` and `self.calls += 1` steer nothing unless something else reads them.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from types import CodeType
from typing import Any

_VARIABLE = ("FAST", "GLOBAL", "DEREF", "NAME")
_OVERWRITES = ("copy_", "zero_", "fill_", "normal_", "uniform_", "random_", "bernoulli_", "clear", "fill")
_ABSENT: Any = object()


class Uses:
    """One call's accesses to the attributes of one object, or to the variables of one function."""

    def __init__(self, *, of_attributes: bool) -> None:
        self._stores = ("ATTR",) if of_attributes else _VARIABLE
        self._written: set[str] = set()
        # For each name, those whose earlier values it holds something of.
        self._holds: dict[str, set[str]] = {}
        self.used: set[str] = set()

    def write(self, name: str) -> None:
        self._written.add(name)

    def read(self, name: str, code: CodeType, at: int, watched: Callable[[str], bool]) -> None:
        """`at` is the number of the instruction that reads it."""
        steps = instructions(code)
        if at + 1 < len(steps) and steps[at + 1].argval in _OVERWRITES:
            self.write(name)
        holds = self._holds.setdefault(name, set())
        if name not in self._written:
            holds.add(name)
        target = self._destination(steps, at, name)
        if target is not None and watched(target):
            self._holds.setdefault(target, set()).update(holds)
        else:
            self.used |= holds

    def scan(self, code: CodeType, names: set[str], span: range | None = None) -> "Uses":
        """Take the code's accesses in the order that they are written. `span` has offsets."""
        for at, step in enumerate(instructions(code)):
            action, _, rest = step.opname.partition("_")
            if (span is None or step.offset in span) and rest.startswith(self._stores):
                # Later Pythons load or store two variables in one instruction.
                for name in names.intersection(step.argval if type(step.argval) is tuple else [step.argval]):
                    if action == "LOAD":
                        self.read(name, code, at, names.__contains__)
                    else:
                        self.write(name)
        return self

    def _destination(self, steps: list[dis.Instruction], at: int, name: str) -> str | None:
        """The name that the statement stores to, or changes in place, if that is all it does."""
        for place in range(at + 1, len(steps)):
            step = steps[place]
            if step.opname in ("POP_TOP", "STORE_SUBSCR"):
                target = steps[place - 1] if step.opname == "POP_TOP" else step
                return name if _start(target) == _start(steps[at]) else None
            if step.opname.startswith("STORE_"):
                return step.argval if step.opname.removeprefix("STORE_") in self._stores else None
            if any(word in step.opname for word in ("JUMP", "RETURN", "YIELD", "ITER")):
                break
        return None


@lru_cache(256)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@contextmanager
def tracing(watched: list[tuple[object, set[str]]]) -> Iterator[dict[int, Uses]]:
    """Follow these objects' accesses to these attributes, by the object's id, for the length of a block."""
    names = {id(owner): own for owner, own in watched}
    uses = {key: Uses(of_attributes=True) for key in names}
    with ExitStack() as undo:
        for kind, name in {(type(owner), name) for owner, own in watched for name in own}:
            default = inspect.getattr_static(kind, name, _ABSENT)
            if hasattr(type(default), "__get__"):
                continue
            had_own = name in vars(kind)
            with suppress(TypeError):  # A class that is written in C.
                setattr(kind, name, _Traced(name, default, names, uses))
                undo.callback(*((setattr, kind, name, default) if had_own else (delattr, kind, name)))
        yield uses


class _Traced:
    """Stands in a class for a plain attribute of its instances, which stays in their `__dict__`."""

    def __init__(self, name: str, default: Any, names: dict[int, set[str]], uses: dict[int, Uses]) -> None:
        self._name, self._default, self._names, self._uses = name, default, names, uses

    def __get__(self, owner: object, _: type | None = None) -> Any:
        if (uses := self._uses.get(id(owner))) is not None:
            frame = sys._getframe(1)
            at = sum(step.offset <= frame.f_lasti for step in instructions(frame.f_code)) - 1
            uses.read(self._name, frame.f_code, at, self._names[id(owner)].__contains__)
        value = self._default if owner is None else vars(owner).get(self._name, self._default)
        if value is _ABSENT:
            raise AttributeError(self._name)
        return value

    def __set__(self, owner: object, value: object) -> None:
        if (uses := self._uses.get(id(owner))) is not None:
            uses.write(self._name)
        vars(owner)[self._name] = value

    def __delete__(self, owner: object) -> None:
        if vars(owner).pop(self._name, _ABSENT) is _ABSENT:
            raise AttributeError(self._name)


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
