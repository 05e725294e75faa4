"""What the script that called samestep has in its variables."""

import sys
from types import FrameType
from typing import Any

from samestep.runtime.objects.members import attributes, variables_of_frame
from samestep.runtime.objects.origin import is_users
from samestep.runtime.objects.walk import MAX_ITEMS, reachable


def script_objects() -> list[tuple[str, Any]]:
    """Each object once, under a name that the same script gives it again."""
    roots: dict[str, Any] = {}
    others: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    is_nearest = True  # That caller counts even if it is an installed package.
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("samestep", "contextlib"):
            if is_nearest or is_users(frame.f_code.co_filename):
                roots |= {name: item for name, item in variables_of_frame(frame).items() if name not in roots}
                others |= frame.f_globals  # A notebook's other cells made these.
            is_nearest = False
        frame = frame.f_back
    found = reachable(roots)
    # `reachable` leaves out a library's object that holds an optimizer, as its scheduler does.
    inside = {f"{path}.{name}": item for path in found for name, item in attributes(found[path]).items()}
    inside |= {
        f"{path}[{key!r}]": item
        for path, held in found.items()
        if type(held) in (list, tuple, dict) and len(held) <= MAX_ITEMS
        for key, item in list(held.items() if type(held) is dict else enumerate(held))
        if type(key) in (str, int)
    }
    names: dict[int, tuple[str, Any]] = {}
    for name, item in (*found.items(), *roots.items(), *inside.items()):
        names.setdefault(id(item), (name, item))
    for name, item in others.items():
        names.setdefault(id(item), (f"the global {name}" if name in roots else name, item))
    return list(names.values())
