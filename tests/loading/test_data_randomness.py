import random

import numpy as np
import pytest
import torch

import samestep as ss
from samestep.loading import loader as loader_module
from samestep.runtime.rng import streams as streams_module
from samestep.runtime.rng.streams import Streams


def draws():
    return random.getrandbits(32), int(np.random.randint(2**31)), torch.randint(2**31, ()).item()


def normals():
    """Each library keeps a spare normal deviate beside its generator's state."""
    return random.gauss(), np.random.randn(), torch.randn((), dtype=torch.float64).item()


class Noise:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return *normals(), *draws()


def noise(**options):
    return ss.Loader(
        Noise(),
        batch_size=4,
        micro_batches=2,
        collate_fn=lambda samples: [*samples, draws()],
        post_process=lambda part, state: [*part, draws()],
        **options,
    )


def values(loader, steps=3, between=lambda: None):
    return [(between(), list(batch))[1] for batch in loader.repeat(steps=steps)]


def test_the_streams_are_the_released_ones():
    with Streams(42) as streams:
        streams.key("data", 3, 1)
        assert draws() == (3039028217, 896380840, 1075305881)


def test_the_loader_keys_data_and_post_processing_by_step_and_micro_batch():
    first, _, _, processed = values(noise(seed=42), steps=4)[3][1]
    with Streams(42) as streams:
        streams.key("data", 3, 1)
        assert first == Noise()[0]
        streams.key("post_process", 3, 1)
        assert processed == draws()


def test_no_draw_repeats_across_seeds_steps_micro_batches_or_libraries():
    parts = [part for seed in (0, 1, 2**32) for batch in values(noise(seed=seed)) for part in batch]
    drawn = [value for part in parts for sample in part for value in sample]
    assert len(set(drawn)) == len(drawn) == 18 * 18


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_and_the_users_own_draws_change_nothing(workers):
    assert values(noise(num_workers=workers), between=normals) == values(noise())


@pytest.mark.parametrize("workers", [0, 1])
def test_the_users_own_streams_run_on_as_if_there_were_no_loader(workers):
    ss.seed_everything(3)
    expected = [(normals(), draws()) for _ in range(3)]
    ss.seed_everything(3)
    assert [(normals(), draws()) for _ in noise(num_workers=workers).repeat(steps=3)] == expected


def test_the_users_streams_come_back_after_an_error():
    ss.seed_everything(3)
    expected = draws()
    ss.seed_everything(3)
    with pytest.raises(ZeroDivisionError):
        list(ss.Loader(Noise(), batch_size=2, micro_batches=1, collate_fn=lambda _: 1 / 0))
    assert draws() == expected


def test_streams_do_not_collide_as_32_bit_seeds_would():
    """Among 2**32 streams, 2**18 would hold eight equal pairs. The state shows that there are far more."""
    with Streams(0) as streams:
        streams.key("data", 0, 0)
        first = torch.get_rng_state()
        assert not torch.equal(first, torch.Generator().manual_seed(torch.initial_seed()).get_state())
        streams.key("data", 2**32, 0)
        assert (torch.get_rng_state() != first).sum() > 2000


def test_keying_does_not_visit_every_accelerator(monkeypatch):
    visits = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", visits.append)
    values(noise())
    torch.manual_seed(5)
    assert visits == [5]


def test_data_code_runs_on_one_thread_as_in_a_worker():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        loader = ss.Loader([0], batch_size=1, micro_batches=1, collate_fn=lambda _: torch.get_num_threads())
        assert (values(loader, 1), torch.get_num_threads()) == ([[1]], 2)
    finally:
        torch.set_num_threads(before)


def test_no_data_code_sees_a_worker():
    def look(*_):
        return [torch.utils.data.get_worker_info() is None]

    options = {"collate_fn": look, "post_process": lambda seen, _: seen + look()}
    assert values(ss.Loader([0], batch_size=1, micro_batches=1, num_workers=1, **options), 1) == [
        [[True] * 2]
    ]


def test_the_devices_generator_is_keyed_without_workers(run, monkeypatch):
    """No device is at hand, so a CPU generator stands in for its own."""
    generator, device = torch.Generator(), torch.device("meta")
    monkeypatch.setattr(streams_module, "_default_generator", lambda d: generator if d == device else None)
    job = loader_module.current_job()._replace(device=device)
    monkeypatch.setattr(loader_module, "current_job", lambda: job)

    def draw(*_):
        return torch.rand((), generator=generator).item()

    def drawn(seed):
        before = generator.manual_seed(seed).get_state()
        options = {"collate_fn": draw, "post_process": lambda first, _: (first, draw())}
        found = values(ss.Loader([0, 1], batch_size=2, micro_batches=2, **options))
        assert torch.equal(generator.get_state(), before)
        return found

    assert drawn(1) == drawn(2)
