"""Every source and order trains to the same bits on any number of processes, and across a resume."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import WeightedRandomSampler, default_collate

import samestep as ss
from samestep.loading.loader import identity_of
from support import workloads
from support.marks import slow
from support.processes import agreed_on
from support.samplers import TokenBudget
from support.shards import write_shards

STEPS, CUT = 9, 5
SIZES = {"batch_size": 12, "micro_batches": 4}


def decode(item):
    return (torch.tensor(list(item["bin"])) + torch.randint(40, (8,))), torch.tensor([int(item["cls"])] * 8)


def decode_some(item):
    """Loses single samples, whole micro-batches and, without shuffling, the whole second step."""
    assert not (int(item["__key__"]) % 5 == 0 or 8 <= int(item["__key__"]) < 26)
    return decode(item)


def as_pairs(windows):
    tokens = torch.from_numpy(np.stack(windows))
    return tokens[:, :-1], tokens[:, 1:]


class Stream:
    def __iter__(self):
        pairs = list(workloads.sentences(41))
        random.shuffle(pairs)
        return iter(pairs)


def part_of_stream(part, parts):
    return list(Stream())[: 5 + 5 * part]


def as_shifted(rows):
    rows = default_collate(rows)
    return rows["input_ids"][:, :-1], rows["labels"][:, 1:]


def sources(folder):
    shards, sentences = ss.TarShards(folder, transform=decode, window=2), workloads.sentences(50)
    lengths = ss.Curriculum(ss.Schedule.linear(2, 8, steps=7), name="length", truncate=True)
    rarity = ss.Curriculum(ss.Schedule.root(2, 25, steps=8), np.arange(50) * 7 % 50, by="percentile")
    generator = torch.Generator().manual_seed(0)
    return {
        "shards": (shards, {}),
        "skipping": (ss.TarShards(folder, transform=decode_some), {"on_error": "skip", "shuffle": False}),
        "mixture": (ss.Mixture([sentences, workloads.sentences(7)], [2, 1], length=40), {}),
        "mixed shards": (ss.Mixture([shards, sentences], [3, 1], length=41), {}),
        "tokens": (ss.TokenWindows(folder / "tokens.npy", 9, stride=8), {"collate_fn": as_pairs}),
        "stream": (Stream(), {"curriculum": lengths}),
        "curriculum": (sentences, {"curriculum": lengths & rarity}),
        "sampler": (shards, {"sampler": WeightedRandomSampler(range(41), 25, generator=generator)}),
        "batch sampler": (sentences, {"batch_sampler": TokenBudget(range(50), 400), "batch_size": None}),
        "lengths": (sentences, {"lengths": np.arange(50) ** 3 % 101, "curriculum": lengths}),
        "packed": (
            ss.Mixture([ss.Packed([range(n % 13) for n in range(60)], 8)]),
            {"collate_fn": as_shifted},
        ),
        "split stream": (ss.SplitStream(part_of_stream), {"curriculum": lengths}),
    }


def train(folder, saves, start=0, steps=STEPS, **loading):
    """For each source, the digest and the loader's state."""
    outcomes = {}
    with ss.init(seed=5, device="cpu"):
        for name, (dataset, options) in sources(folder).items():
            model = workloads.Language()
            step = ss.Step(model, torch.optim.SGD(model.parameters(), lr=0.1), workloads.token_loss)
            loader = ss.Loader(dataset, **{**SIZES, **loading, **options})
            with ss.Checkpoints(saves / name, step, loader, every=100) as checkpoints:
                assert loader.step == start
                for batch in loader.repeat(steps=steps):
                    step(batch)
                    checkpoints.maybe_save()
            outcomes[name] = ss.digest(model), loader.state_dict()
    return outcomes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_shards(folder, [11, 0, 23, 7], size=8)
    np.save(folder / "tokens.npy", np.arange(333, dtype=np.uint16) % 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAMESTEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def alone(folder, tmp_path_factory):
    outcomes = agreed_on(1, train, folder, tmp_path_factory.mktemp("saves"))
    assert outcomes["skipping"][1]["skipped"] == 2 * 23 + 6
    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "workers"), [("aa", 2), ("abab", 0)])
def test_any_number_of_processes_hosts_and_workers(folder, alone, tmp_path, hosts, workers):
    assert agreed_on(len(hosts), train, folder, tmp_path, num_workers=workers, hosts=hosts) == alone


@pytest.mark.parametrize(("size", "hosts"), [(1, "ab"), slow(2, "aba")])
def test_a_resume_on_another_number_of_processes_hosts_and_workers(folder, alone, tmp_path, size, hosts):
    assert agreed_on(size, train, folder, tmp_path, steps=CUT, num_workers=2) != alone
    assert agreed_on(len(hosts), train, folder, tmp_path, start=CUT, hosts=hosts) == alone


@pytest.mark.slow
def test_workers_that_get_the_dataset_by_pickle(folder):
    multiprocessing.set_forkserver_preload(["torch", "pytest"])  # Or each worker imports them.
    for name in sources(folder):
        starts = {}, {"num_workers": 1, "multiprocessing_context": "forkserver"}
        made = [(*sources(folder)[name], start) for start in starts]
        loaders = [ss.Loader(dataset, **{**SIZES, **options, **start}) for dataset, options, start in made]
        torch.testing.assert_close(*(list(next(iter(loader))) for loader in loaders), rtol=0, atol=0)


def test_whatever_changes_the_order_changes_the_identity(folder):
    def identity(dataset, curriculum=None):
        return repr(identity_of(ss.Loader(dataset, batch_size=4, micro_batches=2, curriculum=curriculum)))

    plain, schedule = range(41), ss.Schedule.linear(9, 50, steps=5)
    identities = [
        *(
            identity(ss.TarShards(folder, **o))
            for o in ({}, {"window": 2}, {"window": None}, {"sticky": True})
        ),
        identity(ss.TarShards(sorted(folder.glob("*.tar"), reverse=True))),
        *(identity(ss.Mixture([range(n), range(41 - n)], [1, w])) for n, w in ((9, 1), (9, 2), (8, 1))),
        *(identity(ss.TokenWindows(folder / "tokens.npy", length, stride=8)) for length in (8, 9)),
        *(identity(plain, ss.Curriculum(schedule, values)) for values in (None, plain, plain[::-1])),
        identity(plain, ss.Curriculum(ss.Schedule.linear(9, 50, steps=6), plain)),
        identity(plain),
    ]
    assert len(set(identities)) == len(identities)
