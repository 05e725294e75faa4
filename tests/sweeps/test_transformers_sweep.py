"""Other people's models: each is right and quiet, or named with its cause. docs/promise.md has the counts."""

import copy
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import optim

import samestep as ss
from samestep.runtime.streams import Streams
from support.processes import run_on
from support.warned import promise_warnings
from sweeps.architectures import ARCHITECTURES, build

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
STEPS = 5
NAMED = {"reformer": "torch.seed()", "ibert": "buffer", "big_bird": "builds the module"}


def plain_loop(model, data, options):
    """Accumulates over the same micro-batches, with the same dropout."""
    optimizer = optim.SGD(model.parameters(), 0.01, 0.9)
    plan = ss.Plan(len(data), batch_size=8, micro_batches=4, seed=1)
    with Streams(1) as streams:
        for step in range(STEPS):
            optimizer.zero_grad()
            for number, rows in enumerate(plan.indices(step)):
                streams.key("model", step, number, 0)
                (
                    model(**torch.utils.data.default_collate([data[row] for row in rows]), **options).loss / 4
                ).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


def train(name, steps, folder):
    with promise_warnings() as messages, ss.init(seed=1, device="cpu"):
        model, data, options = build(name)
        twin, start = copy.deepcopy(model), ss.digest(model)
        step = ss.Step(
            model,
            optim.SGD(model.parameters(), 0.01, 0.9),
            lambda m, b: m(**b, **options).loss,
            clip_norm=1.0,
        )
        loader = ss.Loader(data, batch_size=8, micro_batches=4)
        with ss.Checkpoints(folder / name, step, loader):
            for batch in loader.repeat(steps=steps):
                step(batch)
    assert (step.updates, ss.digest(model) != start) == (steps, True)
    distance = None
    if dist.get_world_size() == 1:
        plain_loop(twin, data, options)
        distance = max(
            (a - b).abs().max().item() for a, b in zip(model.parameters(), twin.parameters(), strict=True)
        )
    return ss.digest(model), messages, distance


def train_all(names, steps, folder):
    dist.init_process_group("gloo")
    found = {}
    for name in names:
        try:
            found[name] = train(name, steps, folder)
        except Exception:
            if dist.get_world_size() > 1:
                raise
            found[name] = traceback.format_exc()
    return found


def on(size, *arguments):
    return run_on(size, train_all, *arguments, patience=1000)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Unbroken on 1 process, and on 2 with a resume on 3."""
    (alone,) = on(1, list(ARCHITECTURES), STEPS, tmp_path_factory.mktemp("whole"))
    names, folder = (
        [name for name, found in alone.items() if not isinstance(found, str)],
        tmp_path_factory.mktemp("cut"),
    )
    return alone, on(2, names, 3, folder), on(3, names, STEPS, folder)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_right_or_named(runs, name):
    alone, before, after = runs
    assert not isinstance(alone[name], str), alone[name]
    digest, messages, distance = alone[name]
    is_right = distance < 1e-5 and all(rank[name][0] == digest for rank in after)
    if name in NAMED:
        assert not is_right, "a false alarm"
        assert all(NAMED[name] in "".join(run[name][1]) for run in (alone, before[0], after[0])), messages
    else:
        assert messages + before[0][name][1] + after[0][name][1] == []
        assert is_right, distance
