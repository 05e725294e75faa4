"""`SplitStream` over a function."""

import json
import random

import pytest
import torch

import samestep as ss

SIZES = [7, 0, 12]


def uneven(part, parts):
    for number in range(SIZES[part]):
        yield 100 * part + number + random.random() / 2


class Seeking:
    """Sets its state back at the end, as many such classes do."""

    reads = 0

    def __init__(self, part, parts):
        self.part, self.at = part, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.at < SIZES[self.part] + self.epoch:
            self.at += 1
            Seeking.reads += 1
            yield 100 * self.part + self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Buffering(Seeking):
    """Its state leaves out what it has read ahead."""

    def __iter__(self):
        yield from list(super().__iter__())


class Heavy(Seeking):
    def state_dict(self):
        return {"at": self.at, "buffer": "x" * 150_000}


def loader_over(source, **options):
    return ss.Loader(ss.SplitStream(source), **{"batch_size": 7, "micro_batches": 3, **options})


def contents(batches):
    return [(batch.epoch, batch.size, [part.tolist() for part in batch]) for batch in batches]


def test_each_micro_batch_reads_its_own_part_until_all_have_ended():
    assert [(size, parts) for _, size, parts in contents(loader_over(Seeking))] == [
        (5, [[0, 1, 2], [200, 201]]),
        (5, [[3, 4, 5], [202, 203]]),
        (3, [[6], [204, 205]]),
        *((2, [[number, number + 1]]) for number in (206, 208, 210)),
    ]


def test_drop_last_ends_the_epoch_before_the_first_short_batch():
    loader = loader_over(lambda part, _: range(7 + part), drop_last=True)
    assert [(batch.epoch, batch.size) for batch in loader.repeat(epochs=2)] == [(0, 7)] * 2 + [(1, 7)] * 2


@pytest.mark.parametrize("source", [uneven, Seeking, Buffering, Heavy])
def test_a_state_from_any_step_resumes_there(source):
    loader = loader_over(source, num_workers=2)
    trace = [(*contents([batch]), json.dumps(loader.state_dict())) for batch in loader.repeat(epochs=2)]
    for done, (_, state) in enumerate([(None, '{"step": 0}'), *trace]):
        resumed = loader_over(source, num_workers=4 * (done == 2))
        resumed.load_state_dict(json.loads(state))
        assert contents(resumed.repeat(epochs=2)) == [data for data, _ in trace[done:]]


def test_a_resume_seeks():
    loader, resumed = loader_over(Seeking), loader_over(Seeking)
    list(loader.repeat(steps=4))
    resumed.load_state_dict(loader.state_dict())
    Seeking.reads = 0
    assert (len(list(resumed)), Seeking.reads) == (2, 4)


def test_a_resume_on_other_samples_is_told():
    loader, other = loader_over(Seeking), loader_over(uneven)
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    with pytest.raises(ss.PromiseError, match="other samples than it had next"):
        next(iter(other))
    with pytest.raises(ValueError, match="Keep micro_batches=3"):
        loader_over(Seeking, micro_batches=2).load_state_dict(loader.state_dict())


def test_evaluation_takes_each_sample_once_part_by_part(run):
    loader, everything = loader_over(Seeking, drop_last=True), [*range(7), *range(200, 212)]
    assert ss.predict(torch.nn.Identity(), loader, lambda _, x: x).tolist() == everything
    means = ss.evaluate(torch.nn.Identity(), loader, lambda _, x: {"x": x.double().mean()})
    assert means == {"x": pytest.approx(sum(everything) / 19)}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([1, 2], {}, "not a list"),
        (lambda *_: 5, {}, "must return an iterable"),
        (lambda *_: [], {}, "gave no batch in epoch 0"),
        (uneven, {"lengths": [1]}, "lengths= needs a map-style dataset"),
        (uneven, {"on_error": "skip"}, "needs a map-style dataset"),
    ],
)
def test_what_cannot_work_is_explained(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(iter(loader_over(source, **options)))
