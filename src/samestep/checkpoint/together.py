"""Work that may fail on one process, and must then fail on all."""

from collections.abc import Callable
from typing import Any, TypeVar

from samestep.checkpoint.errors import CheckpointError

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]


def together(gather: Gather, doing: str, work: Callable[[], T]) -> list[T]:
    """Every process's result, by rank. `doing` starts the message of an error that is not ours."""
    value, cause, problem = None, None, None
    try:
        value = work()
    except CheckpointError as error:
        cause, problem = error.__cause__, (type(error), str(error))
    except Exception as error:
        cause, problem = error, (CheckpointError, f"{doing}: {type(error).__name__}: {error}")
    results = gather((value, problem))
    for _, found in results:
        if found is not None:
            raise found[0](found[1]) from cause
    return [value for value, _ in results]
