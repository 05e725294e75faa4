"""The names and snapshots of what users' objects hold, and the names of torch's that they rest on."""

import argparse
import random
import tracemalloc
from collections import deque, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import samestep as ss
from samestep.diagnose.checks.undo import snapshot_of
from samestep.loading.state.data_objects import DataObjects
from samestep.runtime.comm import collectives
from samestep.runtime.objects.origin import is_users, is_users_module
from samestep.runtime.objects.walk import reachable
from samestep.step.passes import graph

SHARED = random.Random(0)
Pair = namedtuple("Pair", "rng size")
seen = 0


class Slotted:
    __slots__ = ("count", "rng")

    def __init__(self):
        self.count, self.rng = 0, random.Random(1)


def noise(rng=random.Random(2)):  # noqa: B008
    own, calls = random.Random(3), 0

    def draw(default=rng):
        global seen
        nonlocal calls
        seen, calls = seen + 1, calls + 1
        return own.random() + default.random() + SHARED.random() + calls

    return draw


class Holder:
    made = 0

    def __init__(self):
        self.slotted, self.pair, self.draw = Slotted(), Pair(random.Random(4), 1), partial(noise())
        self.log, self.table, self.queue = [], {"a": 1}, deque([1])
        self.array, self.tensor = np.zeros(3), torch.zeros(3)

    def __call__(self):
        Holder.made += 1
        self.slotted.count += 1
        self.log.append(self.table.pop("a"))
        self.queue.rotate(), self.queue.append(2), self.array.fill(1), self.tensor.add_(1)
        self.drawn = self.draw()


def test_the_names_that_key_generators_stay():
    common = {"it.slotted.rng", "it.pair[0]", "SHARED"}
    of_data = DataObjects({"it": Holder()}).generators
    assert set(of_data) == common | {"it.draw'().own", "it.draw'().default"}
    of_passes = {path for path, value in reachable({"it": Holder()}).items() if type(value) is random.Random}
    assert of_passes == common | {"own", "default"}


@pytest.mark.parametrize(
    "take", [lambda roots: snapshot_of(reachable(roots)), lambda roots: DataObjects(roots).snapshot()]
)
def test_a_snapshot_names_every_kind_of_change_and_takes_it_back(take):
    snapshot = take({"it": (holder := Holder())})
    holder()
    drawn, names = holder.drawn, {change.name for change in snapshot.changes()}
    attributes = "drawn", "slotted.count", "log", "table['a']", "queue", "array", "tensor"
    assert names >= {"Holder.made", "seen", "calls", "SHARED", *(f"it.{name}" for name in attributes)}
    snapshot.restore()
    assert snapshot.changes() == []
    assert not hasattr(holder, "drawn") and not holder.tensor.any() and not holder.array.any()
    holder()
    assert (holder.drawn, holder.log, holder.slotted.count) == (drawn, [1], 1)


def test_only_the_users_code_is_the_users():
    for module in argparse, np, torch, ss:
        assert not is_users(module.__file__) and not is_users_module(module.__name__)
    assert not is_users_module("builtins") and not is_users("/opt/modules/timm/site-packages/timm/data.py")
    assert is_users(__file__) and is_users_module(__name__) and is_users("/home/me/my-packages/train.py")


def test_what_torch_compile_has_taken_is_recognised():
    (in_place := nn.ReLU()).compile(backend="eager")
    wrapped = [torch.compile(each, backend="eager") for each in (nn.ReLU(), noise)]
    assert all(map(graph.is_compiled, [in_place, *wrapped]))
    assert not any(map(graph.is_compiled, [nn.ReLU(), noise, torch.compiler.disable(noise)]))


def test_a_torch_with_other_private_names_is_refused(monkeypatch):
    monkeypatch.setattr(torch.compiler, "disable", lambda function: function)
    with pytest.raises(RuntimeError, match="marks compiled functions"):
        graph._wrapper_class.__wrapped__()
    monkeypatch.setattr(dist, "ProcessGroup", object)
    with pytest.raises(RuntimeError, match=r"lacks.*allreduce"):
        collectives.moving_methods.__wrapped__()


def test_the_checks_hold_one_copy_of_an_array_that_passes_only_read(run):
    table, model = np.zeros(2**21), nn.Linear(2, 1)
    step = ss.Step(model, torch.optim.SGD(model.parameters()), lambda m, x: m(x).mean() + table[0])
    batches = iter(ss.Loader(torch.ones(12, 2), batch_size=4, micro_batches=2))
    tracemalloc.start()
    try:
        for batch in batches:
            step(batch)
        assert table.nbytes < tracemalloc.get_traced_memory()[1] < 2 * table.nbytes
    finally:
        tracemalloc.stop()
