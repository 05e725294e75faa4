"""Whether code uses what an earlier call left in a variable, or only overwrites it or adds to it.

`self.last = x` and `self.calls += 1` steer nothing unless something else reads them.
"""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from types import CodeType
from typing import Any

_VARIABLE = ("FAST", "GLOBAL", "DEREF", "NAME")
_OVERWRITES = ("copy_", "zero_", "fill_", "normal_", "uniform_", "random_", "bernoulli_", "clear", "fill")
_ABSENT: Any = object()


class Uses:
    """One call's accesses to some attributes of one object, or to some variables of one function.

    Attributes:
        used: The names whose earlier values reach something other than each other.
        overwritten: Those that were set before anything read them.
    """

    def __init__(self, values: Mapping[str, object], *, of_attributes: bool) -> None:
        self._stores = ("ATTR",) if of_attributes else _VARIABLE
        self._names = set(values)
        self._containers = {name for name, value in values.items() if issubclass(type(value), dict | list)}
        self._written: set[str] = set()
        # For each name, those whose earlier values it holds something of.
        self._holds: dict[str, set[str]] = {}
        self.used: set[str] = set()
        self.overwritten: set[str] = set()

    def write(self, name: str) -> None:
        self._written.add(name)
        if not self._holds.get(name):
            self.overwritten.add(name)

    def read(self, name: str, code: CodeType, at: int) -> None:
        """`at` is the number of the instruction that reads it."""
        steps = instructions(code)
        if _only_asks_if_set(steps, at, code):
            return
        if steps[at + 1].argval in _OVERWRITES or (name in self._containers and _sets_item(steps, at)):
            self.write(name)
        holds = self._holds.setdefault(name, set())
        if name not in self._written:
            holds.add(name)
        if (target := self._destination(steps, at, name)) in self._names:
            self._holds.setdefault(str(target), set()).update(holds)
        else:
            self.used |= holds

    def scan(self, code: CodeType, span: range | None = None) -> "Uses":
        """Take the code's accesses in the order that they are written. `span` has offsets."""
        for at, step in enumerate(instructions(code)):
            action, _, rest = step.opname.partition("_")
            if (span is None or step.offset in span) and rest.startswith(self._stores):
                # Later Pythons load or store two variables in one instruction.
                for name in self._names.intersection(
                    step.argval if type(step.argval) is tuple else [step.argval]
                ):
                    if action == "LOAD":
                        self.read(name, code, at)
                    else:
                        self.write(name)
        return self

    def _destination(self, steps: list[dis.Instruction], at: int, name: str) -> str | None:
        """The name that the statement stores to, or changes in place, if that is all it does."""
        for place in range(at + 1, len(steps)):
            step = steps[place]
            if step.opname in ("POP_TOP", "STORE_SUBSCR"):
                target = steps[place - 1] if step.opname == "POP_TOP" else step
                bases = (each.argval for each in steps[at:place] if _start(each) == _start(target))
                return name if name in bases else None
            if step.opname.startswith("STORE_"):
                return step.argval if step.opname.removeprefix("STORE_") in self._stores else None
            if any(word in step.opname for word in ("JUMP", "RETURN", "YIELD", "ITER")):
                break
        return None


@lru_cache(256)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@contextmanager
def tracing(watched: list[tuple[object, Mapping[str, object]]]) -> Iterator[dict[int, Uses]]:
    """Follow these objects' accesses to these attributes, by the object's id, for the length of a block."""
    uses = {id(owner): Uses(own, of_attributes=True) for owner, own in watched}
    with ExitStack() as undo:
        for kind, name in {(type(owner), name) for owner, own in watched for name in own}:
            default = inspect.getattr_static(kind, name, _ABSENT)
            if hasattr(type(default), "__get__"):
                continue
            had_own = name in vars(kind)
            with suppress(TypeError):  # A class that is written in C.
                setattr(kind, name, _Traced(name, default, uses))
                undo.callback(*((setattr, kind, name, default) if had_own else (delattr, kind, name)))
        yield uses


class _Traced:
    """Stands in a class for a plain attribute of its instances, which stays in their `__dict__`."""

    def __init__(self, name: str, default: Any, uses: dict[int, Uses]) -> None:
        self._name, self._default, self._uses = name, default, uses

    def __get__(self, owner: object, _: type | None = None) -> Any:
        if (uses := self._uses.get(id(owner))) is not None:
            frame = sys._getframe(1)
            at = sum(step.offset <= frame.f_lasti for step in instructions(frame.f_code)) - 1
            uses.read(self._name, frame.f_code, at)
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


def _only_asks_if_set(steps: list[dis.Instruction], at: int, code: CodeType) -> bool:
    if "CALL" in steps[at].opname:
        return "hasattr" in code.co_names and "getattr" not in code.co_names
    following = steps[at + 1 : at + 3]
    return following[0].opname.endswith("NONE") or (
        following[0].argval is None and following[-1].opname == "IS_OP"
    )


def _sets_item(steps: list[dis.Instruction], at: int) -> bool:
    """As `features[name] = output` does, and `counts[name] += 1` does not."""
    if steps[at + 1].argval in ("update", "__setitem__"):
        return True
    for step in steps[at + 1 :]:
        if step.opname.startswith(("STORE_", "COPY", "POP_", "RETURN")):
            return step.opname == "STORE_SUBSCR" and _start(step) == _start(steps[at])
    return False


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
