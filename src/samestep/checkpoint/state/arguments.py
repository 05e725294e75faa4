"""The numbers that a listed object was built with, such as an average's decay.

Where its `state_dict` has them too, loading would put the saved run's in place of the script's.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from samestep.step.optim.hyperparameters import OF_THE_PROCESS, constructor_arguments


def numbers_given_to(item: Any) -> dict[str, float]:
    names = constructor_arguments(type(item))
    return {
        key: value
        for key, value in getattr(item, "__dict__", {}).items()
        if type(value) in (bool, int, float)
        and not (type(value) is float and math.isnan(value))
        and key.lstrip("_") in names
        and not OF_THE_PROCESS.search(key)
    }


def keep_the_scripts(name: str, item: Any, then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """After a load, take back those that the script has changed and the load has replaced. Yields each."""
    for key, value in now.items():
        if then.get(key, value) != value and vars(item).get(key) != value:
            vars(item)[key] = value
            yield f"{name}'s {key.lstrip('_')} was {then[key]} and is now {value}"
