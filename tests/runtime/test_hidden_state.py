"""State that is carried from call to call is told from caches, tallies and values kept for a look."""

import itertools
import os
import random
import subprocess
import sys
from collections import deque

import numpy as np
import pytest
import torch
from samestep.runtime.hidden.reach import reachable
from torch import nn

from samestep.runtime.checksum import checksums
from samestep.runtime.hidden.watch import StateWatch


class Holds(nn.Module):
    def __init__(self, forward, **attributes):
        super().__init__()
        self.call = forward
        vars(self).update(attributes)

    def forward(self, x):
        return self.call(self, x)


def warm_up(self, x):
    self.n += 1
    return x * min(1, self.n / 100)


def tokens_seen(self, x):
    self.n += x.numel() + int(x[0, 0] > 0)
    return x * self.n


def average(self, x):
    self.n = 0.9 * self.n + 0.1 * x.mean()
    return x - self.n


def in_place(self, x):
    self.n.data.mul_(0.9).add_(x.mean())
    return x - self.n


def previous(self, x):
    n = self.n
    self.n = x.mean(1)
    return x if n is None else x - n[:, None]


def through_another(self, x):
    self.n += 1
    self.scale = self.n / 10
    return x * self.scale


def queue(self, x):
    self.n.append(x.mean(1))
    return torch.cat(list(self.n))


def in_a_dict(self, x):
    self.n["calls"] += 1
    return x * self.n["calls"]


def counted(self, x):
    return x * next(self.n)


def toggled(self, x):
    self.n = not self.n
    return -x if self.n else x


CARRIED = {
    warm_up: lambda: 0,
    tokens_seen: lambda: 0,
    average: lambda: torch.zeros(()),
    in_place: lambda: torch.zeros(()),
    previous: lambda: None,
    through_another: lambda: 0,
    queue: lambda: deque(maxlen=3),
    in_a_dict: lambda: {"calls": 0},
    counted: itertools.count,
    toggled: lambda: False,
}


def tally(self, x):
    self.n += 1
    self.total = self.total + x.sum().item()
    self.mean = self.total / self.n
    self.log.append(x.mean())
    self.table["calls"] = self.table.get("calls", 0) + 1
    self.table["calls"] += 1
    return x


def kept_for_a_look(self, x):
    if self.last is None or hasattr(self, "last"):
        self.last = x * 2
    self.table["hidden"] = x * 3
    return self.last + self.table["hidden"]


def growing(self, x):
    if x.shape[1] - 1 > self.n:
        self.n = x.shape[1] - 1
        self.last = torch.arange(self.n + 1.0)
    return x + self.last[: x.shape[1]]


def latest_shape(self, x):
    if self.n != x.shape[1]:
        self.n, self.shape, self.last = x.shape[1], x.shape, torch.ones(x.shape[1], x.shape[1]).tril()
    return x @ self.last


def by_key(self, x):
    if (key := str(x.sum())) not in self.table:
        self.table[key] = x * 2
    return self.table[key]


def workspace(self, x):
    self.scratch.copy_(x[:, 0])
    return x + self.scratch[:, None]


LENGTHS = {
    "equal": [8] * 8,
    "rising": range(4, 36, 4),
    "by one": range(5, 13),
    "any": [9, 30, 7, 12, 19, 5, 41, 6],
}


def watched(function, lengths, **options):
    watch, generator = StateWatch(**options), torch.Generator().manual_seed(0)
    for length in lengths:
        x = torch.randn(3, length, generator=generator)
        with watch.call(reachable({"f": function}), x.shape):
            function(x)
    return watch


@pytest.mark.parametrize("lengths", ["equal", "any"])
@pytest.mark.parametrize("forward", CARRIED, ids=lambda forward: forward.__name__)
def test_carried_state_is_found(forward, lengths):
    found = watched(Holds(forward, n=CARRIED[forward]()), LENGTHS[lengths]).carried
    assert found[0].startswith("f.n")
    assert "n" not in vars(Holds)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("forward", [tally, kept_for_a_look, growing, latest_shape, by_key, workspace])
def test_harmless_state_is_not(forward, lengths):
    module = Holds(forward, n=0, total=0.0, log=[], table={}, last=None, scratch=torch.zeros(3))
    assert watched(module, LENGTHS[lengths]).carried == []


def test_a_functions_variables():
    centre, calls, losses = torch.zeros(()), 0, []

    def function(x):
        nonlocal centre, calls
        calls += 1
        losses.append(x.mean().item())
        centre = (centre + x.mean()) / 2
        return x - centre

    assert watched(function, LENGTHS["equal"]).carried == ["function's centre"]


def test_what_hooks_catch_for_the_loss():
    layer, features, latest = nn.Identity(), {}, None

    def keeping(store):
        return lambda _, inputs, output: store.update(out=output)

    def remember(_, inputs, output):
        nonlocal latest
        latest = output * 2

    layer.register_forward_hook(keeping(features))
    layer.register_forward_hook(remember)
    watch = watched(lambda x: layer(x) + features["out"] + latest, LENGTHS["equal"])
    assert (watch.carried, watch.settled()) == ([], {})


def test_uses_are_read_off_the_code_where_they_cannot_be_followed():
    class Warm(nn.Module):
        n, last = 0, None

        def forward(self, x):
            self.n += 1
            self.last = x * self.n
            return self.last

    assert watched(Warm(), LENGTHS["equal"], traces=False).carried == ["f.n"]
    assert watched(Warm(), LENGTHS["equal"]).carried == ["f.n"]
    assert (Warm.n, Warm.last) == (0, None)


GENERATORS = {
    "python": (random.Random, random.Random.random, random.Random.seed),
    "legacy": (np.random.RandomState, lambda g: g.rand(5000), np.random.RandomState.seed),
    "numpy": (
        np.random.default_rng,
        np.random.Generator.random,
        lambda g, seed: setattr(g.bit_generator, "state", np.random.PCG64(seed).state),
    ),
    "torch": (lambda _: torch.Generator(), lambda g: torch.rand(3, generator=g), torch.Generator.manual_seed),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_counts_unless_each_call_seeds_it(kind):
    make, draw, seed = GENERATORS[kind]

    def found(seed_of):
        def forward(self, x):
            if seed_of:
                seed(self.rng, seed_of(x))
            return draw(self.rng), random.random(), np.random.rand()

        return watched(Holds(forward, rng=make(1), others=[torch.default_generator]), range(4, 8)).generators

    assert found(None) == ["f.rng"]
    assert found(lambda x: x.numel()) == found(lambda x: 1) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("size", [1, 5, 1024, 5000])
def test_a_checksum_sees_one_bit_and_a_swap(dtype, size):
    values = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(dtype)
    variants = [values, *([values.roll(1)] if size > 1 else [])]
    for place in {0, size * dtype.itemsize // 2, size * dtype.itemsize - 1}:
        for bit in (1, 128):
            variants.append(values.clone())
            variants[-1].view(torch.uint8)[place] ^= bit
    assert len(set(checksums(variants))) == len(variants)
    assert checksums([values.clone(), values[:0]]) == [*checksums([values]), 0]


def test_libraries_on_the_path_are_not_the_users_code(tmp_path):
    folders = [tmp_path / "torch-2/lib/site-packages", tmp_path / "project"]
    check = "from samestep.runtime.hidden.reach import is_users, sys; print(*map(is_users, sys.argv[1:]))"
    command = [sys.executable, "-c", check, *(folder / "model.py" for folder in folders)]
    path = os.pathsep.join(map(str, folders))
    assert subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}).split() == [
        b"False",
        b"True",
    ]
