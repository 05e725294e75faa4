"""Loops that count their batches, keep tallies of their own, or leave their epochs early."""

import math
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import samestep as ss
from support.accelerate_cases import network, samples, start
from support.processes import run_on


class Job:
    def __init__(self, micro_batches=2, **options):
        self.accelerator, model = start(micro_batches=micro_batches, **options), network(random=False)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(samples(48), 4, shuffle=True)
        )
        self.steps, self.limit, self.is_quick, self.last, self.logs = 0, math.inf, False, None, {}

    def loss(self, batch, step=None):
        return self.model(batch[0]).square().mean()

    def train(self, batch):
        self.accelerator.backward(self.loss(batch))
        self.update()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def endless(self):
        while True:
            yield from self.loader


def leaves_by_enumerate(job):
    for number, batch in enumerate(job.loader):
        job.train(batch)
        if job.accelerator.sync_gradients and number >= 3:
            break


def leaves_by_an_attribute(job):
    batches = job.endless()
    while job.steps < 4:
        job.train(next(batches))
        job.steps = job.steps + 1


def takes_a_range(job):
    batches = job.endless()
    for _ in range(4):
        job.train(next(batches))


def takes_a_slice(job):
    for batch in islice(job.loader, 4):
        job.train(batch)


def anneals(job):
    for number, batch in enumerate(job.loader):
        weight = min(1, number / 10)
        loss = torch.mean(job.loss(batch) * weight)
        job.accelerator.backward(loss)
        job.update()


def warms_up(job):
    for number, batch in enumerate(job.loader):
        for group in job.optimizer.param_groups:
            group["lr"] = math.tanh(number)
        job.train(batch)


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (leaves_by_enumerate, "ends by `number`"),
        (leaves_by_an_attribute, "ends by `job.steps`"),
        (takes_a_range, "a set number of batches"),
        (takes_a_slice, "a set number of batches"),
        (anneals, "computes its loss by `loss`"),
        (warms_up, "sets a learning rate by `number`"),
    ],
)
def test_a_count_of_batches_that_decides_is_refused_before_an_update_unless_it_is_the_stock_count(
    loop, words
):
    with pytest.raises(ss.PromiseError, match=rf"\[own-count\].*{words}"), ss.init():
        before = ss.digest((job := Job()).model)
        loop(job)
    assert ss.digest(job.model) == before
    with ss.init():
        loop(job := Job(gradient_accumulation_steps=2))
    assert ss.digest(job.model) != before


def counts_for_its_log(job):
    for number, batch in enumerate(job.loader):
        for size in range(1):
            loss = job.loss(batch, number) * (size + 1)
        job.accelerator.backward(loss)
        job.update()
        loss, size = loss.item(), (number + 1) * len(batch)
        if number % 2:
            job.logs["lr"] = loss / size
        if math.isnan(loss):
            raise ArithmeticError(number)
        if number == job.last:
            break
        for _ in range(3):
            if number % 2:
                break
        if number >= job.limit:
            break
        if job.is_quick and number == 2:
            return


def counts_steps(job):
    for batch in job.loader:
        job.train(batch)
        if not job.accelerator.sync_gradients:
            continue
        job.steps += 1
        if job.steps >= 6:
            break


def draws_until_its_steps_are_done(job):
    batches = job.endless()
    for _ in range(1000):
        job.train(next(batches))
        job.steps += job.accelerator.sync_gradients
        if job.steps == 6:
            break


def test_a_count_that_decides_nothing_is_left_alone():
    digests = set()
    for loop in (counts_for_its_log, counts_steps, draws_until_its_steps_are_done):
        with ss.init():
            loop(job := Job())
        digests.add(ss.digest(job.model))
    assert len(digests) == 1


def own_tallies():
    accelerator = Job().accelerator
    held_out, total, batches = accelerator.prepare(DataLoader(samples(19), 4)), torch.zeros(()), 0
    with torch.no_grad():
        rows = accelerator.gather(torch.cat([index for _, index in held_out])).tolist()
        for _, index in held_out:
            total += index.sum()
            batches += 1
    return rows, float(accelerator.reduce(total)), batches / len(held_out)


def peeking():
    job, batches = Job(), iter(())
    held_out = job.accelerator.prepare(DataLoader(samples(10), 4))
    for batch in job.loader:
        job.train(batch)
        if job.accelerator.sync_gradients:
            job.steps += 1
            with torch.no_grad():
                if next(batches, None) is None:
                    batches = iter(held_out)
    return job.steps


def test_an_evaluations_own_tallies_count_each_sample_once():
    assert run_on(2, own_tallies) == [(list(range(19)), 171, 1)] * 2
    assert run_on(2, peeking) == [6, 6]


def short_epochs(folder, steps=0, *, is_preempted=False):
    job = Job()
    if steps:
        job.accelerator.load_state(f"{folder}/0")
        job.steps = steps
    for epoch in range(steps // 2, 3):
        for batch in job.loader:
            job.train(batch)
            job.steps += job.accelerator.sync_gradients
            if job.accelerator.sync_gradients and (job.steps % 2 == 0 or is_preempted):
                break
        job.accelerator.save_state(f"{folder}/{epoch}")
        if is_preempted:
            break
    return ss.digest(job.model)


def test_an_epoch_that_was_left_goes_on_only_if_the_script_comes_back_to_it(tmp_path):
    cut, stopped = str(tmp_path / "cut"), str(tmp_path / "stopped")
    with ss.init():
        expected = short_epochs(cut)
        short_epochs(stopped, is_preempted=True)
        assert short_epochs(stopped, 1) == expected
    assert run_on(2, short_epochs, cut, 2) == [expected] * 2
