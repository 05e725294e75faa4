"""When saves happen, what they hold, and what they cost the loop."""

import math
import threading
import time

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import samestep as ss
from samestep.checkpoint.format.manifest import read_manifest
from samestep.checkpoint.save.step_record import read_record
from samestep.checkpoint.store.folder import Folder
from samestep.runtime.run import context_of
from support.processes import agreed_on, run_on
from support.workloads import build, classification_loss, course, mlp, points


def steps_in(folder):
    return [slot.step for slot in Folder(folder).published()]


def loop(step, loader, checkpoints, until):
    """The steps after which a save started."""
    return [
        batch.step + 1 for batch in loader.repeat(steps=until) if step(batch) and checkpoints.maybe_save()
    ]


@pytest.mark.parametrize(("keep", "kept"), [(2, [9, 10]), (None, [3, 6, 9, 10])])
def test_saves_by_steps_and_at_a_clean_exit(tmp_path, run, keep, kept):
    step, loader = build("mlp")
    with ss.Checkpoints(tmp_path, step, loader, every=3, keep=keep) as checkpoints:
        assert loop(step, loader, checkpoints, 10) == [3, 6, 9]
    assert steps_in(tmp_path) == kept


def test_a_finished_run_that_starts_again_writes_nothing(tmp_path, run):
    for _ in range(2):
        step, loader = build("mlp")
        with ss.Checkpoints(tmp_path, step, loader, every=2) as checkpoints:
            loop(step, loader, checkpoints, 2)
    assert list(map(str, Folder(tmp_path).slots())) == ["step-000000002"]


def test_an_error_saves_nothing_more(tmp_path, run):
    step, loader = build("mlp")
    with pytest.raises(KeyError), ss.Checkpoints(tmp_path, step, loader, every=2) as checkpoints:
        loop(step, loader, checkpoints, 3)
        raise KeyError
    assert steps_in(tmp_path) == [2]


def test_a_batch_that_was_drawn_but_not_trained_on_comes_again(tmp_path, run):
    step, loader = build("mlp")
    with ss.Checkpoints(tmp_path, step, loader):
        for batch in loader.repeat():
            if batch.step == 4:
                break
            step(batch)
    step, loader = build("mlp")
    with ss.Checkpoints(tmp_path, step, loader) as checkpoints:
        assert (checkpoints.resumed_from, loader.step, step.updates) == (4, 4, 4)


def test_training_goes_on_while_a_snapshot_is_written(tmp_path, run, monkeypatch):
    go, write = threading.Event(), Folder.write
    monkeypatch.setattr(Folder, "write", lambda *arguments: go.wait(60) and write(*arguments))
    step, loader = build("vision")
    with pytest.raises(KeyError), ss.Checkpoints(tmp_path, step, loader, every=100) as checkpoints:
        saved, _ = course(step, loader, 2)
        checkpoints.save()
        later = course(step, loader, 5)
        assert steps_in(tmp_path) == []
        go.set()
        raise KeyError
    step, loader = build("vision")
    with ss.Checkpoints(tmp_path, step, loader):
        assert ss.digest(step.model) == saved
        assert course(step, loader, 5) == later


def test_saving_a_step_again_replaces_it(tmp_path, run):
    step, loader = build("mlp")
    with ss.Checkpoints(tmp_path, step, loader) as checkpoints:
        checkpoints.save()
        step.model[0].bias.data.zero_()
        checkpoints.save()
    assert list(map(str, Folder(tmp_path).slots())) == ["step-000000000.1"]
    step, loader = build("mlp")
    ss.Checkpoints(tmp_path, step, loader).close()
    assert not step.model[0].bias.any()


def test_two_loaders_used_in_turn_both_count(tmp_path, run):
    step, first = build("mlp")
    second = ss.Loader(points(40), batch_size=35, micro_batches=8)
    with ss.Checkpoints(tmp_path, step, first, second, every=2, keep=None) as checkpoints:
        loop(step, first, checkpoints, 3)
        loop(step, second, checkpoints, 3)
    assert steps_in(tmp_path) == [2, 4, 6]


def test_the_parts_of_a_step_may_be_listed_too(tmp_path, run):
    step, loader = build("mlp")
    ss.Checkpoints(tmp_path, step.model, step.optimizer, step.scheduler, step, loader).close()
    folder = Folder(tmp_path)
    assert list(read_manifest(folder, folder.published()[0]).objects) == ["Step", "Loader"]


def by_the_clock(folder, **options):
    with ss.init(device="cpu") as run:
        step, loader = build("mlp")
        with ss.Checkpoints(folder, step, loader, **options) as checkpoints:
            saves = loop(step, loader, checkpoints, 3)
            if run.rank == 1:
                monotonic = time.monotonic
                time.monotonic = lambda: monotonic() + 601
            return saves + loop(step, loader, checkpoints, 9)


@pytest.mark.parametrize(
    ("options", "saves"), [({}, [5]), ({"every": 8, "minutes": 9}, [5, 8]), ({"every": 8}, [8])]
)
def test_saves_by_minutes_on_all_processes_though_their_clocks_differ(tmp_path, options, saves):
    assert agreed_on(2, by_the_clock, tmp_path, **options) == saves


def joint_calls(folder):
    with ss.init(device="cpu") as run:
        activity = context_of(run).group.activity
        step, loader = build("mlp")
        before = activity.calls
        course(step, loader, 6)
        without = activity.calls - before
        step, loader = build("mlp")
        with ss.Checkpoints(folder, step, loader, every=100, minutes=100) as checkpoints:
            before = activity.calls
            loop(step, loader, checkpoints, 6)
            return without, activity.calls - before


def test_a_step_that_does_not_save_makes_no_extra_joint_call(tmp_path):
    without, with_checkpoints = agreed_on(2, joint_calls, tmp_path)
    assert with_checkpoints == without > 0


def own_loop(folder, until):
    with ss.init(device="cpu"):
        model = DistributedDataParallel(mlp())
        optimizer = torch.optim.Adam(model.parameters())
        loader = ss.Loader(points(64), batch_size=16, micro_batches=2)
        with ss.Checkpoints(folder, model, optimizer, loader, every=2) as checkpoints:
            for batch in loader.repeat(steps=until):
                optimizer.zero_grad()
                classification_loss(model, *batch)[0].backward()
                optimizer.step()
                checkpoints.maybe_save()
        return ss.digest(model)


def test_a_loop_with_no_step_resumes_too(tmp_path):
    run_on(2, own_loop, tmp_path / "cut", 3)
    assert agreed_on(2, own_loop, tmp_path / "cut", 6) == agreed_on(2, own_loop, tmp_path / "unbroken", 6)


class Counting:
    reads = 0

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([float(index)])


def test_resume_seeks_and_reads_no_earlier_sample(tmp_path, run):
    loader = ss.Loader(Counting(), batch_size=4, micro_batches=2)
    loader.load_state_dict({"step": 10**10})
    ss.Checkpoints(tmp_path, loader).close()
    resumed = ss.Loader(Counting(), batch_size=4, micro_batches=2)
    with ss.Checkpoints(tmp_path, resumed):
        assert torch.equal(torch.cat([*next(iter(resumed))]), torch.cat([*next(iter(loader))]))
    assert resumed.dataset.reads == 4


def test_the_record_has_every_step_and_survives_a_torn_line(tmp_path, run):
    results = []
    for until in (2, 4):
        step, loader = build("mlp")
        with ss.Checkpoints(tmp_path, step, loader):
            for batch in loader.repeat(steps=until):
                if batch.step == 3:
                    next(iter(batch))[0].fill_(math.nan)
                results.append(step(batch))
        with max((tmp_path / "record").iterdir()).open("a") as file:
            file.write('{"step":9,"by":"St')
    found = [(e["step"], e["loss"], e["grad_norm"], e["fingerprint"]) for e in read_record(Folder(tmp_path))]
    assert repr(found) == repr([(r.step, r.loss, r.grad_norm, r.fingerprint) for r in results])
    assert math.isnan(found[3][1])
