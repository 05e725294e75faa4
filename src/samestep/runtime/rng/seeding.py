"""`seed_everything`, and the seed that it leaves for loaders and steps."""

import random

import numpy as np
import torch

from samestep.arguments import whole_number

_chosen: int | None = None


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy and torch, and every `Loader` and `Step` that has not begun.

    It stands for `init`'s seed in the sample order and in all randomness of a step, so a sweep may call it
    before each trial. Where processes pass different seeds, rank 0's counts there.
    """
    choose_seed(seed := whole_number("seed", seed))
    seed_generators(seed)


def seed_generators(seed: int) -> None:
    """On every device, as their own seeding functions would."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)


def choose_seed(seed: int | None) -> None:
    global _chosen
    _chosen = seed


def chosen_seed() -> int | None:
    """That of this process's latest `seed_everything`, which stands for the run's."""
    return _chosen


def current_seed(of_run: int) -> int:
    return of_run if _chosen is None else _chosen
