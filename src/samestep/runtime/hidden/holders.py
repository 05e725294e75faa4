"""The places that can carry state: an object's attributes, a function's variables, a loop's body."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from samestep.runtime.hidden.reads import Uses, instructions
from samestep.runtime.reach import attributes, is_users, variables, variables_of_frame


@dataclass(frozen=True)
class Holder:
    # Goes before a value's name, in messages.
    prefix: str
    values: Callable[[], Mapping[str, Any]]
    # The object whose attributes they are, if they are attributes.
    owner: object | None
    # What uses them. Without it, all count as used.
    code: CodeType | None
    # The offsets in `code` that a call runs, if not all.
    span: range | None = None

    def uses_as_written(self, values: Mapping[str, object]) -> Uses:
        uses = Uses(values, of_attributes=self.owner is not None)
        if self.code is None:
            uses.used = set(values)
            return uses
        return uses.scan(self.code, self.span)


def holders_among(objects: Mapping[str, Any]) -> Iterator[Holder]:
    """Progress bars, loggers and the like are left out: they are not callable, and hold no tensor."""
    for path, value in objects.items():
        if type(value) is FunctionType:
            if is_users(value.__code__.co_filename):
                yield Holder(f"{value.__name__}'s ", partial(variables, value), None, value.__code__)
        elif issubclass(type(value), nn.Module) or _may_compute(value):
            called = getattr(type(value), "forward", None) or getattr(type(value), "__call__", None)  # noqa: B004
            yield Holder(f"{path}.", partial(attributes, value), value, getattr(called, "__code__", None))


def loop_body(frame: FrameType) -> Holder | None:
    """The variables of the `for` loop whose iterator this frame is waiting for."""
    code = frame.f_code
    current = [step for step in instructions(code) if step.offset <= frame.f_lasti][-1]
    if current.opname != "FOR_ITER":
        return None
    return Holder(
        "the loop's ", partial(variables_of_frame, frame), None, code, range(current.offset, current.argval)
    )


def _may_compute(value: object) -> bool:
    own = attributes(value)
    if not own or type(value) is SimpleNamespace:
        return False
    methods = (item for item in vars(type(value)).values() if type(item) is FunctionType)
    return (
        callable(value)
        or any(issubclass(type(item), Tensor) for item in own.values())
        or any(is_users(method.__code__.co_filename) for method in methods)
    )
