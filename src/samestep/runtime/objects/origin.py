"""Whose code something is: the user's, a library's, or the machinery of training."""

import os
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch

import samestep

_NOT_USERS = (
    "<frozen ",
    *(os.path.join(each, "") for each in (sysconfig.get_path("stdlib"), *samestep.__path__, *torch.__path__)),
)
_OURS = ("runtime", "loading", "step", "checkpoint", "diagnose", "trainer", "scaler")
_ON_FRAMEWORKS = ("frameworks", "hf", "lightning", "accelerate")
_MACHINERY = (
    *(f"samestep.{part}." for part in (*_OURS, *_ON_FRAMEWORKS)),
    *("torch.optim.", "torch._dynamo.", "torch.distributed.", "torch.utils.data.dataloader"),
)


@lru_cache(4096)
def is_users(filename: str) -> bool:
    """All code is the user's but Python's, PyTorch's, ours and that of installed packages."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(filename.split(os.sep))
    return not (is_installed or filename.startswith(_NOT_USERS))


def is_users_module(name: str | None) -> bool:
    """One without a file, such as a notebook's, goes by its package."""
    for module in map(sys.modules.get, (str(name), package := package_of(name))):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            return is_users(file)
    return package not in sys.stdlib_module_names


def users_classes(kind: type) -> tuple[type, ...]:
    """The class and its bases, as far as they are the user's."""
    return _users_classes(kind)


@lru_cache(4096)
def is_users_class(kind: type) -> bool:
    """By its module, or by a method, since a script may add one to a library's class."""
    files = {item.__code__.co_filename for item in vars(kind).values() if type(item) is FunctionType}
    home = kind.__module__
    return home == "__main__" or is_users_module(home) or any(map(is_users, files - {"<string>"}))


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From this one outwards."""
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def is_metric(value: object) -> bool:
    """torchmetrics adds up each process's micro-batches, and syncs the sums itself."""
    library = sys.modules.get("torchmetrics")
    return library is not None and issubclass(type(value), library.Metric)


def is_open(value: object) -> bool:
    """Whether it has a `__dict__` to look into. Python's own objects and the machinery are closed."""
    kind: Any = type(value)
    return _is_open(kind)


def is_machinery(module: str | None) -> bool:
    return f"{module}.".startswith(_MACHINERY)


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


@lru_cache(4096)
def _users_classes(kind: type) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if _is_open(base) and is_users_class(base))


@lru_cache(4096)
def _is_open(kind: type) -> bool:
    if not kind.__dictoffset__ or issubclass(kind, type | torch.optim.Optimizer):
        return False
    is_pythons = package_of(kind.__module__) in sys.stdlib_module_names
    return kind in (SimpleNamespace, Namespace) or not (is_pythons or is_machinery(kind.__module__))
