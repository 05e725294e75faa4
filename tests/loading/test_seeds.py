"""Which seed a loader takes: `seed_everything`'s, and not that of a loader over other data."""

import random

import pytest
import torch

import samestep as ss
from support.processes import agreed_on


class Noise:
    def __init__(self, name=""):
        self.name = name

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.tensor([index, random.random()], dtype=torch.float64)


class InPlace:
    def __init__(self):
        self.indices = list(range(64))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


def loader_over(dataset, **options):
    return ss.Loader(dataset, batch_size=32, micro_batches=2, **options)


def rows(batches):
    return torch.cat([part for batch in batches for part in batch])


def test_loaders_over_two_datasets_are_independent_and_the_first_keeps_its_order(run):
    first, second, held_out = (loader_over(Noise()) for _ in range(3))
    ss.evaluate(torch.nn.Identity(), held_out, lambda *_: {})
    ours, theirs = rows(first), rows(second)
    assert torch.equal(ours, rows(loader_over(Noise(), seed=run.seed)))
    same_places, same_noise = (ours == theirs).sum(0).tolist()
    assert same_places < 6 and same_noise == 0


def test_a_look_at_a_later_loader_changes_the_order_of_neither(run):
    def orders(looks):
        train, held_out = loader_over(torch.arange(64)), loader_over(torch.arange(64) + 64)
        look = rows([next(iter(held_out))]).tolist() if looks else []
        return rows(train).tolist(), look + rows(held_out).tolist()

    train, held_out = orders(looks=True)
    assert (train, held_out) == orders(looks=False)
    assert train == rows(loader_over(torch.arange(64), seed=run.seed)).tolist() != [i - 64 for i in held_out]


def test_a_resume_keeps_each_loaders_seed_and_an_older_state_keeps_the_runs(run):
    first, second = loader_over(Noise("first")), loader_over(Noise("second"))
    next(iter(first)), next(iter(second))
    state, expected, as_released = second.state_dict(), rows(second), rows(first)
    del first, second
    ss.seed_everything(99)
    for saved, samples in ((state, expected), ({"step": 1}, as_released)):
        resumed = loader_over(Noise("second"))
        resumed.load_state_dict(saved)
        assert torch.equal(rows(resumed), samples)


def test_a_loader_that_is_built_for_each_epoch_does_not_depend_on_those_before(run):
    for epoch in range(3):
        loader = loader_over(Noise(f"epoch {epoch}"))
        for batch in loader:
            latest = rows([batch])
    assert torch.equal(latest, rows(loader_over(Noise(), seed=run.seed))[32:])


@pytest.mark.parametrize("options", [dict, lambda: {"sampler": InPlace()}])
def test_seed_everything_counts_until_a_loader_has_begun(run, options):
    loader = loader_over(Noise(), **options())
    assert len(loader) == 2
    ss.seed_everything(1)
    first = rows(loader)
    ss.seed_everything(2)
    expected = rows(loader_over(Noise(), seed=1, **options()).repeat(epochs=2))
    assert torch.equal(torch.cat([first, rows(loader)]), expected)
    assert not torch.equal(rows(loader_over(Noise(), **options())), first)


def seeded_by_rank():
    with ss.init(device="cpu") as run:
        ss.seed_everything(5 + run.rank)
        if run.is_main:
            next(iter(loader_over(Noise())))  # A look of its own is no joint call.
        return torch.cat(run.gather(rows([next(iter(loader_over(Noise())))]))).tolist()


def test_rank_0s_seed_counts():
    assert agreed_on(2, seeded_by_rank) == rows(loader_over(Noise(), seed=5))[:32].tolist()
