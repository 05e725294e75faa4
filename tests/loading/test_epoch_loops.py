"""What a script does between epochs counts once, from the right step, with workers and after a resume."""

import dis
import itertools
import random
from argparse import Namespace
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader, Subset

import samestep as ss
from samestep.loading.resume import bytecode
from support.processes import agreed_on


class Killed(Exception):
    pass


class Scale:
    def __init__(self, factor=1.0):
        self.factor = factor

    def __call__(self, value):
        return value * self.factor


class Worth:
    def __init__(self, length=1):
        self.length, self.on, self.transform, self.gains = length, True, Scale(), np.ones(length)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor(self.transform(self.on * self.gains[index]))


class Job:
    """Each step adds the learning rate times its samples' mean to the weight."""

    def __init__(self, folder, dataset, kill=None, **options):
        self.model, self.data, self.kill = torch.nn.Linear(1, 1, bias=False), dataset, kill
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.scheduler = ExponentialLR(self.optimizer, 0.5)
        self.step = ss.Step(self.model, self.optimizer, lambda m, x: -(m.weight * x).mean())
        self.loader = ss.Loader(
            dataset, **{"batch_size": min(2, getattr(dataset, "length", 2)), "micro_batches": 1, **options}
        )
        self.checkpoints = ss.Checkpoints(folder, self.step, self.loader, self.scheduler, every=1)

    def save(self):
        self.checkpoints.maybe_save()
        if self.loader.step == self.kill:
            self.checkpoints.wait()
            raise Killed

    def epoch(self):
        for batch in self.loader:
            self.step(batch)
            self.save()


def outcome(folder, script, make, *kills, **options):
    """The steps and the weight, after a kill at each of these steps."""
    for kill in (*kills, None):
        job = Job(folder / f"{script.__name__}-{kills}-{len(options)}", make(), kill, **options)
        with suppress(Killed), job.checkpoints:
            script(job)
    return job.loader.step, job.model.weight.item()


def off_before(job):
    for epoch in range(job.loader.epoch, 3):
        if epoch == 1:
            job.data.on = False
        job.epoch()


def off_after(job):
    for epoch in range(job.loader.epoch, 3):
        for batch in job.loader:
            job.step(batch)
            job.save()
        if epoch == 0:
            job.data.on = False


def transform_off(job):
    for epoch in range(3):
        job.epoch()
        if epoch == 0:
            job.data.transform.factor = 0.0


def edited_in_place(job):
    for batch in job.loader.repeat(epochs=3):
        job.step(batch)
        if batch.step == 0:
            job.data.gains[0] = 0
        job.save()


@pytest.mark.parametrize("script", [off_before, off_after, transform_off, edited_in_place])
def test_an_augmentation_that_is_switched_off_stays_off(run, tmp_path, script):
    assert outcome(tmp_path, script, Worth) == outcome(tmp_path, script, Worth, num_workers=1) == (3, 1)
    assert outcome(tmp_path, script, Worth, 1) == outcome(tmp_path, script, Worth, 2, num_workers=1) == (3, 1)


def test_workers_follow_a_wrapped_dataset_a_collator_and_a_stream_from_the_next_step():
    class Stream:
        def __iter__(self):
            return iter([1.0] * 4)

    inner, options = Worth(4), Namespace(shift=0)
    for dataset, switch in ((Subset(inner, range(4)), lambda: setattr(inner, "on", False)), (Stream(), list)):
        options.shift, seen = 0, []
        loader = ss.Loader(
            dataset, batch_size=1, micro_batches=1, num_workers=1, collate_fn=lambda s: s[0] + options.shift
        )
        for batch in loader.repeat(steps=4):
            seen += map(float, batch)
            options.shift = 10 * (batch.step > 0)
            if batch.step == 2:
                switch()
        assert seen == [1, 1, 11, 10 + (switch is list)]


def new_transform(job):
    for epoch in range(job.loader.epoch, 3):
        if epoch == 1:
            job.data.transform = Scale(0.0)
        job.epoch()


def new_transform_each_time(job):
    for epoch in range(job.loader.epoch, 3):
        if epoch >= 1:
            job.data.transform = Scale(0.0)
        job.epoch()


def unused_object(job):
    for epoch in range(job.loader.epoch, 3):
        if epoch == 1:
            job.data.viewer = Scale()
        job.epoch()


def test_a_change_that_cannot_be_saved_is_refused_only_if_the_data_shows_its_loss(run, tmp_path):
    assert outcome(tmp_path, new_transform, Worth, num_workers=1) == (3, 1)
    assert outcome(tmp_path, new_transform_each_time, Worth, 2) == (3, 1)
    assert outcome(tmp_path, unused_object, Worth, 2, num_workers=1) == (3, 3)
    with pytest.raises(ss.PromiseError, match=r"lost-state.*dataset\.transform"):
        outcome(tmp_path, new_transform, Worth, 2)


def from_zero(job):
    for _ in range(job.loader.epoch if "resume" in vars(job) else 0, 3):
        for batch in job.loader:
            job.step(batch)
            job.save()
        job.scheduler.step()


def from_one_with_work_first(job):
    for epoch in range(1, 4):
        if epoch > 1:
            job.scheduler.step()
        job.epoch()


def saving_between_epochs(job):
    for _ in range(3):
        for batch in job.loader:
            job.step(batch)
        job.data.transform.factor *= 0.5
        job.save()


def from_the_loaders_epoch(job):
    for _ in range(job.loader.epoch, 3):
        for batch in job.loader:
            job.step(batch)
            job.save()
        job.scheduler.step()


def subtracting(job):
    for _ in range(3 - job.loader.epoch):
        job.epoch()
        job.scheduler.step()


def counting_what_is_left(job):
    left = 3 - job.loader.epoch
    for _ in range(left):
        job.epoch()
        job.scheduler.step()


@pytest.mark.parametrize(
    "script",
    [
        from_zero,
        from_one_with_work_first,
        saving_between_epochs,
        from_the_loaders_epoch,
        counting_what_is_left,
        subtracting,
    ],
)
@pytest.mark.filterwarnings("error")
def test_three_epochs_take_twelve_steps_and_halve_twice_however_they_are_cut(run, tmp_path, script):
    for kills in [(8,), (4, 6, 10), (12,)]:
        assert outcome(tmp_path, script, lambda: Worth(8), *kills) == (12, 4 + 2 + 1), kills


def epochs(job, count):
    for _ in range(count):
        job.epoch()
        job.scheduler.step()


def two_loops(job):
    for _ in range(2):
        job.epoch()
        job.scheduler.step()
    for _ in range(1):
        job.epoch()


def two_calls(job):
    epochs(job, 1)
    epochs(job, 2)


def passing_over_the_first_loop(job):
    for _ in range(job.loader.epoch, 1):
        job.epoch()
    for turn in range(2):
        job.optimizer.param_groups[0]["lr"] = 0.5 / (1 + turn)
        job.epoch()


def in_an_attribute(job):
    for job.turn in range(3):
        job.epoch()
        job.scheduler.step()


def over_an_array(job):
    for _ in np.arange(3):
        job.epoch()
        job.scheduler.step()


def with_a_spare_iterator(job):
    for _ in range(3):
        bar = enumerate(job.loader)
        bar = enumerate(job.loader)
        for _, batch in bar:
            job.step(batch)
            job.save()
        job.scheduler.step()


def repeating(job, epochs):
    for batch in job.loader.repeat(epochs=epochs):
        job.step(batch)
        job.save()


def before_repeat(job):
    epochs(job, 2)
    repeating(job, 3)


def after_repeat(job):
    repeating(job, 1)
    for _ in range(2):
        job.scheduler.step()
        job.epoch()


def rate_first(job):
    for epoch in range(job.loader.epoch, 3):
        job.optimizer.param_groups[0]["lr"] *= 0.5 if epoch else 1
        job.epoch()


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


def rate_last(job):
    for epoch in range(job.loader.epoch, 3):
        job.epoch()
        set_rate(job.optimizer, 0.5 ** (epoch + 1))


def while_with_a_count(job):
    epoch = 0
    while epoch < 3 and job.data.on:
        job.epoch()
        job.scheduler.step()
        epoch += 1


def while_with_the_loaders(job):
    while job.loader.epoch < 3:
        job.epoch()
        job.scheduler.step()


@pytest.mark.parametrize(
    "script",
    [
        two_loops,
        two_calls,
        passing_over_the_first_loop,
        in_an_attribute,
        over_an_array,
        with_a_spare_iterator,
        before_repeat,
        after_repeat,
        rate_first,
        rate_last,
        while_with_a_count,
        while_with_the_loaders,
    ],
)
def test_so_do_other_forms_of_loop(run, tmp_path, script):
    for kills in [(4,), (2, 6, 8, 10, 12)]:
        assert outcome(tmp_path, script, lambda: Worth(8), *kills) == (12, 4 + 2 + 1), kills


def counting_steps(job, done=0):
    while done < 12:
        for batch in job.loader:
            job.step(batch)
            done += 1
            job.save()


def short_turns(job, done=0):
    for _ in range(done, 4):
        for batch in itertools.islice(job.loader, 2):
            job.step(batch)
        job.save()


def test_a_loop_that_starts_over_and_does_not_count_epochs_is_refused(run, tmp_path):
    def from_the_step(job):
        counting_steps(job, job.loader.step)

    def from_the_turn(job):
        short_turns(job, job.loader.step // 2)

    assert outcome(tmp_path, from_the_step, lambda: Worth(8), 4, 6) == (12, 12)
    assert outcome(tmp_path, from_the_turn, lambda: Worth(8), 4) == (8, 8)
    for script, kill in ((counting_steps, 6), (short_turns, 6)):
        with pytest.raises(ss.PromiseError, match=r"epoch-loop.*started over"):
            outcome(tmp_path, script, lambda: Worth(8), kill)


@pytest.mark.parametrize("starts_over", [False, True])
def test_a_draw_at_the_top_of_an_epoch_counts_once(run, tmp_path, starts_over):
    def drawing(job):
        for _ in range(0 if starts_over else job.loader.epoch, 3):
            job.data.transform.factor = random.random()
            job.epoch()

    def seeded():
        random.seed(0)
        return Worth(4)

    plain = random.Random(0)
    expected = outcome(tmp_path, drawing, seeded)
    assert expected == (6, pytest.approx(2 * sum(plain.random() for _ in range(3))))
    assert [outcome(tmp_path, drawing, seeded, kill) for kill in (1, 2, 3)] == [expected] * 3


def test_a_look_at_a_batch_before_the_loop_is_followed_or_refused(run, tmp_path):
    def before_checkpoints(kill):
        loader, steps = ss.Loader(range(4), batch_size=1, micro_batches=1), []
        next(iter(loader))
        with suppress(Killed), ss.Checkpoints(tmp_path / "before", loader, every=1) as checkpoints:
            for _ in range(3):
                for batch in loader:
                    steps.append(batch.step)
                    checkpoints.maybe_save()
                    if loader.step == kill:
                        checkpoints.wait()
                        raise Killed
        return steps

    def after_checkpoints(job):
        next(iter(job.loader))
        epochs(job, 3)

    assert before_checkpoints(6) + before_checkpoints(None) == list(range(1, 12))
    for kill in (6, 11):
        with pytest.raises(ss.PromiseError, match=r"epoch-loop.*before its loop"):
            outcome(tmp_path, after_checkpoints, lambda: Worth(8), kill)


def test_a_listed_loader_that_is_only_looked_at_may_start_over(run, tmp_path):
    def steps_up_to(last):
        train, held_out = (ss.Loader(range(size), batch_size=1, micro_batches=1) for size in (1, 8))
        with ss.Checkpoints(tmp_path, train, held_out):
            for epoch in range(3):
                list(train), list(itertools.islice(held_out, 2))
                if epoch == last:
                    break
        return train.step

    assert [steps_up_to(1), steps_up_to(2)] == [2, 3]


def test_the_first_empty_epoch_is_logged(run, tmp_path, caplog):
    outcome(tmp_path, from_zero, lambda: Worth(8), 10)
    assert [each.levelname for each in caplog.records if "gives no batches" in each.message] == ["INFO"]


def on_two_processes(folder):
    with ss.init(device="cpu"):
        cases = [(from_zero, 8, 0), (off_after, 4, 1)]
        return [
            outcome(folder, s, lambda: Worth(8), kill, micro_batches=2, num_workers=n) for s, kill, n in cases
        ]


def test_so_do_they_on_two_processes(tmp_path):
    assert agreed_on(2, on_two_processes, tmp_path) == [(12, 7), (12, 4)]


def test_a_finished_run_goes_on_for_more_epochs(run, tmp_path):
    for epochs in (1, 2, 3):
        job = Job(tmp_path, Worth(8))
        with job.checkpoints:
            for _ in range(epochs):
                for batch in job.loader:
                    job.step(batch)
                job.scheduler.step()
    assert (job.loader.step, job.model.weight.item()) == (12, 7)


def test_weights_that_an_empty_epoch_changes_again_are_refused(run, tmp_path):
    def shrinking(job):
        for _ in range(3):
            job.epoch()
            job.model.weight.data /= 2

    with pytest.raises(ss.PromiseError, match="epoch-loop"):
        outcome(tmp_path, shrinking, lambda: Worth(8), 8)


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("probe", [list, id])
def test_batches_that_a_loop_only_probes_do_not_come_again(run, tmp_path, probe, turns):
    def trained_on(count):
        job, steps = Job(tmp_path, Worth(8)), []
        with job.checkpoints:
            batches = job.loader.repeat()
            for _ in range(count):
                steps.append(job.step(next(batches)).step)
                probe(next(batches))
                job.save()
        return steps

    assert trained_on(turns) + trained_on(3) == list(range(0, 2 * turns + 6, 2))


class Buckets:
    def __init__(self, count=2, after=0):
        self.buckets, self.after = [list(range(start, 400, count)) for start in range(count)], after

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for bucket in self.buckets if self.epoch >= self.after else ():
            random.shuffle(bucket)
        return (bucket[0] for bucket in self.buckets[-4:])


class Cursor:
    def __init__(self):
        self.places = {"next": 0}

    def __iter__(self):
        self.places["next"] += 3
        return iter(range(self.places["next"] - 3, self.places["next"]))


class Cycling:
    def __init__(self):
        self.indices = itertools.cycle(range(7))

    def __iter__(self):
        return itertools.islice(self.indices, 3)


class SortedFirst:
    order = "sorted"

    def __iter__(self):
        order, self.order = self.order, "random"
        return iter(range(4) if order == "sorted" else random.sample(range(4), 4))


@pytest.mark.parametrize(
    "make", [Buckets, lambda: Buckets(100), lambda: Buckets(after=3), Cursor, Cycling, SortedFirst]
)
def test_a_sampler_keeps_its_state_across_a_resume_at_an_epochs_end(make):
    def loader():
        return ss.Loader(range(400), batch_size=4, micro_batches=1, sampler=make())

    whole = loader()
    trace = [(next(iter(batch)).tolist(), whole.state_dict()) for batch in whole.repeat(epochs=7)]
    for done in (1, 2, 5):
        resumed = loader()
        resumed.load_state_dict(trace[done - 1][1])
        assert [next(iter(batch)).tolist() for batch in resumed.repeat(epochs=7)] == [
            x for x, _ in trace[done:]
        ]


class Reshuffled:
    def __init__(self):
        self.rng, self.files, self.passes = random.Random(0), list(range(6)), 0

    def __iter__(self):
        self.passes += 1
        self.rng.shuffle(self.files)
        return (float(file * self.passes) for file in self.files[:4])


def three_epochs(job):
    for batch in job.loader.repeat(epochs=3):
        job.step(batch)
        job.save()


@pytest.mark.parametrize("workers", [0, 1])
def test_so_does_a_stream(run, tmp_path, workers):
    plain = Reshuffled()
    total = sum(sum(plain) for _ in range(3)) / 2
    assert outcome(tmp_path, three_epochs, Reshuffled, 2, 5, num_workers=workers) == (6, total)


def statistics():
    with ss.init(device="cpu"):
        norm, rows = torch.nn.BatchNorm1d(1), torch.arange(12.0)[:, None] ** 2
        loader = ss.Loader(rows, batch_size=6, micro_batches=2, shuffle=False)
        update_bn(loader, norm)
        ours = norm.running_mean.item(), norm.running_var.item()
        update_bn(DataLoader(rows, batch_size=6), norm)
        return ours, (norm.running_mean.item(), norm.running_var.item()), loader.step


def test_update_bn_sees_whole_batches_and_leaves_the_position():
    ours, plain, step = agreed_on(2, statistics)
    assert (ours, step) == (plain, 0)


def test_under_a_python_whose_bytecode_is_unknown_only_a_resumed_epoch_loop_is_refused(
    run, tmp_path, monkeypatch
):
    def renamed(code, read=dis.get_instructions):
        return [each._replace(opname=each.opname.replace("FOR_ITER", "NEXT")) for each in read(code)]

    def forget():
        for function in vars(bytecode).values():
            getattr(function, "cache_clear", list)()

    assert bytecode.is_readable()
    monkeypatch.setattr(dis, "get_instructions", renamed)
    forget()
    try:
        assert outcome(tmp_path, from_zero, lambda: Worth(8)) == (12, 7)
        assert outcome(tmp_path, three_epochs, lambda: Worth(8), 6) == (12, 12)
        with pytest.raises(ss.PromiseError, match=r"epoch-loop.*cannot read the bytecode"):
            outcome(tmp_path, from_zero, lambda: Worth(8), 6)
    finally:
        forget()
