"""Work that may fail on one process, and must then fail on all."""

from collections.abc import Callable
from typing import Any, TypeVar

from samestep.text import printable_lines
from samestep.urls import scrubbed

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]


def all_or_none(
    kind: type[Exception], gather: Gather, doing: str, work: Callable[[], T], *, worded: bool = True
) -> list[T]:
    """Every process's result, by rank, or the first failure as a `kind` whose message starts with `doing`.

    With `worded`, an error that already is a `kind` keeps its own message.
    """
    value, cause, problem = None, None, None
    try:
        value = work()
    except Exception as error:
        if worded and isinstance(error, kind):
            cause, problem = error.__cause__, (type(error), str(error))
        else:
            said = scrubbed(error)  # A store's client may quote a URL with its password.
            cause = error if said == printable_lines(error) else None
            problem = kind, f"{doing}: {type(error).__name__}: {said}"
    results = gather((value, problem))
    for _, found in results:
        if found is not None:
            raise found[0](found[1]) from cause
    return [value for value, _ in results]
