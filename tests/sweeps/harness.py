"""Trains other people's code under the defaults: on 1 process beside a plain loop, and on 2 and then 3."""

import copy
import logging
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import optim
from torch.utils.data import default_collate

import samestep as ss
from samestep.runtime.rng.streams import Streams
from support.processes import run_on

STEPS, BATCH, MICRO_BATCHES = 5, 8, 4


class Case(NamedTuple):
    model: torch.nn.Module
    data: list
    loss_fn: Callable
    collate_fn: Callable = default_collate
    # What a micro-batch's loss is a mean over, if not its samples.
    count: Callable | None = None
    # The plain loop takes the batch in one pass. Otherwise it accumulates, with the same random draws.
    is_whole: bool = False
    # What else must come out the same, such as a metric.
    report: Callable = tuple


class Found(NamedTuple):
    digest: str | None = None
    report: Any = None
    complaints: tuple = ()
    refusal: str | None = None
    # From the plain loop's parameters and report, on one process.
    distance: float | None = None
    plain_report: Any = None


def plain_loop(case):
    optimizer = optim.SGD(case.model.parameters(), 0.01, 0.9)
    plan = ss.Plan(len(case.data), batch_size=BATCH, micro_batches=MICRO_BATCHES, seed=1)
    with Streams(1) as streams:
        for step in range(STEPS):
            cuts = [[case.data[row] for row in rows] for rows in plan.indices(step)]
            cuts = [[sample for cut in cuts for sample in cut]] if case.is_whole else cuts
            parts = [case.collate_fn(copy.deepcopy(cut)) for cut in cuts]
            counts = list(map(case.count, parts) if case.count else map(len, cuts))
            optimizer.zero_grad()
            for number, (part, count) in enumerate(zip(parts, counts, strict=True)):
                streams.key("model", step, number, 0)
                (case.loss_fn(case.model, part) * (count / sum(counts))).backward()
            torch.nn.utils.clip_grad_norm_(case.model.parameters(), 1.0)
            optimizer.step()


class Complaints(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


def train(build, name, steps, folder):
    logging.getLogger("samestep").addHandler(logged := Complaints())
    with warnings.catch_warnings(record=True, action="always") as caught, ss.init(seed=1, device="cpu"):
        case = build(name)
        start = ss.digest(case.model)
        step = ss.Step(case.model, optim.SGD(case.model.parameters(), 0.01, 0.9), case.loss_fn, clip_norm=1.0)
        loader = ss.Loader(
            case.data, batch_size=BATCH, micro_batches=MICRO_BATCHES, collate_fn=case.collate_fn
        )
        with ss.Checkpoints(folder / name, step, loader):
            for batch in loader.repeat(steps=steps):
                step(batch)
        found = Found(ss.digest(case.model), case.report())
    logging.getLogger("samestep").removeHandler(logged)
    assert (step.updates, found.digest != start) == (steps, True)
    ours = [str(w.message) for w in caught if w.category is ss.PromiseWarning or "samestep" in w.filename]
    found = found._replace(complaints=(*ours, *logged.messages))
    if dist.get_world_size() > 1:
        return found
    with ss.init(seed=1, device="cpu"):
        plain_loop(twin := build(name))
    pairs = zip(case.model.parameters(), twin.model.parameters(), strict=True)
    return found._replace(
        distance=max((a - b).abs().max().item() for a, b in pairs), plain_report=twin.report()
    )


def train_all(build, names, steps, folder):
    dist.init_process_group("gloo")
    found = {}
    for name in names:
        try:
            found[name] = train(build, name, steps, folder)
        except ss.PromiseError as error:
            found[name] = Found(refusal=str(error))
        except Exception:
            if dist.get_world_size() > 1:
                raise
            found[name] = traceback.format_exc()
    return found


def sweep(build, names, folders):
    """For each name: what the unbroken run found, and what each rank found before and after the resume."""
    (alone,) = run_on(1, train_all, build, names, STEPS, folders.mktemp("whole"), patience=1000)
    names, folder = [name for name in names if not isinstance(alone[name], str)], folders.mktemp("cut")
    before = run_on(2, train_all, build, names, 3, folder, patience=1000)
    after = run_on(3, train_all, build, names, STEPS, folder, patience=1000)
    return {
        name: (alone[name], [r.get(name) for r in before], [r.get(name) for r in after]) for name in alone
    }


def check(runs, refused=None):
    """Right and quiet, or else refused everywhere for this cause."""
    alone, before, after = runs
    assert not isinstance(alone, str), alone
    everyone = [alone, *before, *after]
    if refused is not None:
        assert all(f"[{refused}]" in (found.refusal or "") for found in everyone), everyone
        return
    assert [(found.refusal, found.complaints) for found in everyone] == [(None, ())] * len(everyone), everyone
    assert {found.digest for found in after} == {alone.digest}
    assert alone.distance < 1e-5, alone.distance
