"""Data code with state of its own is made right, or refused on evidence, and harmless state is let be."""

import io
import itertools
import os
import random
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, random_split

import samestep as ss
from support.processes import agreed_on
from support.warned import refusal_of


class Data:
    def __len__(self):
        return 16


class OwnGenerator(Data):
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def __getitem__(self, index):
        return self.rng.random()


class Renewed(OwnGenerator):
    def set_epoch(self, epoch):
        self.rng = np.random.RandomState(epoch)


class Paired(Data):
    def __init__(self):
        self.image, self.mask, self.other = random.Random(1), random.Random(1), random.Random(2)

    def __getitem__(self, index):
        return torch.tensor([self.image.random(), self.mask.random(), self.other.random()])


class Transformed(Data):
    def __init__(self, transform):
        self.transform = transform

    def __getitem__(self, index):
        return self.transform(index)


def jitter():
    generator = torch.Generator().manual_seed(0)
    return lambda value, *_: value + torch.rand((), generator=generator)


def masking():
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate("pmabcdef")}, "a"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="p", mask_token="m")
    collator = DataCollatorForLanguageModeling(tokenizer, seed=3, mlm_probability=0.5)
    return [{"input_ids": [2, 3, 4, 5, 6] * 4}] * 16, {"collate_fn": lambda s: collator(s)["input_ids"]}


OWNERS = {
    "dataset": lambda: (OwnGenerator(), {}),
    "unseeded": lambda: (OwnGenerator(None), {}),
    "by rank": lambda: (OwnGenerator(int(os.environ.get("RANK", 0))), {}),
    "set_epoch": lambda: (Renewed(), {}),
    "wrapped": lambda: (ss.Mixture([ConcatDataset([OwnGenerator()])]), {}),
    "transform": lambda: (Transformed(jitter()), {}),
    "post_process": lambda: (torch.zeros(16), {"post_process": jitter()}),
    "stream": lambda: (ss.SplitStream(lambda *_: [0.0] * 8), {"post_process": jitter()}),
}


def drawn(make, start=0, gather=lambda parts: [parts], **more):
    dataset, options = make()
    loader = ss.Loader(dataset, batch_size=8, micro_batches=2, **options, **more)
    loader.load_state_dict({"step": start})
    batches = ([part.flatten().tolist() for part in batch] for batch in loader.repeat(steps=4))
    return [tuple(part) for parts in batches for own in gather(parts) for part in own]


def owners_on_processes():
    with ss.init(device="cpu") as run:
        return {name: drawn(make, gather=run.gather) for name, make in OWNERS.items()}


def test_generators_that_the_data_code_owns_follow_the_step_alone():
    shared = agreed_on(2, owners_on_processes)
    for name, make in OWNERS.items():
        alone = drawn(make)
        assert len(set(alone)) == 8, name
        assert shared[name] == drawn(make, num_workers=2) == alone, name
        assert drawn(make, start=1)[:2] == alone[2:4], name


def test_so_does_a_hugging_face_collator_with_a_seed():
    alone = drawn(masking)
    assert len(set(alone)) == 8
    assert drawn(masking, start=3) == alone[6:]


def test_equally_seeded_generators_stay_in_step():
    for part in drawn(lambda: (Paired(), {})):
        assert part[0::3] == part[1::3] != part[2::3]


class Counter(Data):
    def __init__(self, every=1):
        self.calls, self.every = 0, every

    def __getitem__(self, index):
        self.calls += 1
        return self.calls // self.every


class Vocabulary(Data):
    def __init__(self):
        self.numbers = {}

    def __getitem__(self, index):
        return self.numbers.setdefault(f"word {index}", len(self.numbers))


class CachedNoise(Data):
    def __init__(self):
        self.cache = {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = torch.rand(3)
        return self.cache[index]


class Spoiling(Data):
    def __init__(self):
        self.rows = torch.zeros(16, 2)

    def __getitem__(self, index):
        return self.rows[index].add_(1)


def numbering():
    numbers = itertools.count()
    return lambda samples: {"x": torch.tensor(samples) + next(numbers)}


def read(dataset, **options):
    return [part for batch in ss.Loader(dataset, batch_size=4, micro_batches=2, **options) for part in batch]


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (Counter(), {}, "fetched again, and fetching changes dataset.calls"),
        (Counter(), {"num_workers": 1}, "dataset.calls"),
        (Counter(every=1000), {}, "later in the run, and fetching changes dataset.calls"),
        (Vocabulary(), {}, "dataset.numbers"),
        (CachedNoise(), {}, "dataset.cache"),
        (Spoiling(), {}, "dataset.rows"),
        (Transformed(lambda _: np.random.default_rng().random()), {}, "when it is fetched again"),
        (range(16), {"collate_fn": numbering()}, "in its field ['x']"),
        (ss.SplitStream(lambda *_: range(8)), {"collate_fn": numbering()}, "in its field ['x']"),
    ],
)
def test_state_that_reaches_a_sample_is_refused_before_an_update(run, dataset, options, words):
    model = torch.nn.Linear(1, 1)
    step = ss.Step(model, torch.optim.SGD(model.parameters()), lambda m, _: m.weight.sum())
    message = refusal_of(step, next(iter(ss.Loader(dataset, batch_size=4, micro_batches=2, **options))))
    assert message.startswith("[data-state]") and words in message
    assert step.updates == 0


class Reseeded(Data):
    def __init__(self):
        self.rng = random.Random()

    def __getitem__(self, index):
        self.rng.seed(index)
        self.latest = np.random.default_rng(index)
        return index + 0 * (self.rng.random() + self.latest.random())


class Cached(Data):
    def __init__(self, size):
        self.size, self.cache, self.recent = size, OrderedDict(), []

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = torch.tensor(index)
            self.recent.append(index)
        sample = self.cache[index]
        if len(self.recent) > self.size:
            del self.cache[self.recent.pop(0)]
        return sample


class OpenShard(Data):
    shard = file = None

    def __getitem__(self, index):
        if self.shard != index // 2:
            if self.file is not None:
                self.file.close()
            self.shard, self.file = index // 2, io.BytesIO(bytes([index & ~1, index | 1]))
        self.file.seek(index % 2)
        return self.file.read(1)[0]


class Sequential(Data):
    """As a video is read: it seeks only if it must."""

    def __init__(self):
        self.file, self.place = io.BytesIO(bytes(range(16))), 0

    def __getitem__(self, index):
        if index != self.place:
            self.file.seek(index)
        self.place = index + 1
        return self.file.read(1)[0]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("make", [Reseeded, lambda: Cached(1), lambda: Cached(9), OpenShard, Sequential])
def test_caches_and_open_files_are_neither_refused_nor_disturbed(make, shuffle):
    samples = [int(sample) for part in read(make(), shuffle=shuffle, collate_fn=list) for sample in part]
    assert samples == torch.cat(read(range(16), shuffle=shuffle)).tolist()


def test_samples_that_cannot_be_compared_or_collated_twice_pass():
    from PIL import Image

    odd = Transformed(lambda _: (torch.tensor(torch.nan), Image.new("L", (2, 2)), lambda: 0, object()))
    assert len(read(odd, collate_fn=list)) == 8
    assert len(read([{"y": 1} for _ in range(16)], collate_fn=lambda s: [x.pop("y") for x in s])) == 8


class Tallied(Data):
    def __init__(self):
        self.reads, self.log, self.counts, self.cache = 0, [], np.zeros(16, int), {}

    def __getitem__(self, index):
        self.reads += 1
        self.log.append(index)
        self.counts[index] += 1
        return self.cache.setdefault(index, index)


def test_tallies_count_each_sample_once():
    samples = torch.cat(read(dataset := Tallied())).tolist()
    assert (dataset.reads, dataset.log, dataset.counts.tolist()) == (16, samples, [1] * 16)


def test_only_a_batch_that_changes_threads_is_refused():
    with ThreadPoolExecutor(1) as pool:
        loader = ss.Loader(range(16), batch_size=4, micro_batches=2)
        assert len(pool.submit(lambda: [list(batch) for batch in loader]).result()) == 4
        assert refusal_of(list, pool.submit(next, iter(loader)).result()).startswith("[data-thread]")


class Labelled(Data):
    def __init__(self, labels, scratch):
        self.labels, self.scratch = labels, scratch

    def __getitem__(self, index):
        return self.labels[index]


def first_steps():
    torch.manual_seed(rank := int(os.environ["RANK"]))
    cases = {
        "split": random_split(torch.arange(32.0), [16, 16])[0],
        "rank": Transformed(lambda _: float(dist.get_rank())),
        "one label": Labelled(torch.eye(16)[15] * rank, torch.zeros(3)),
        "scratch": Labelled(torch.zeros(16), torch.rand(3)),
        "tallied": Tallied(),
    }
    found = {}
    with ss.init(device="cpu"):
        for (name, dataset), workers in itertools.product(cases.items(), (1, 0)):
            model = torch.nn.Linear(1, 1)
            step = ss.Step(model, torch.optim.SGD(model.parameters()), lambda m, _: m.weight.sum())
            loader = ss.Loader(
                dataset, batch_size=4, micro_batches=2, shuffle=False, num_workers=workers, seed=0
            )
            message = refusal_of(step, next(iter(loader))) or ""
            found.setdefault(name, set()).add((message.partition(" ")[0], step.updates))
    return found, cases["tallied"].reads


def test_processes_that_hold_different_data_are_refused_before_an_update():
    assert agreed_on(2, first_steps) == (
        {
            "split": {("[different-data]", 0)},
            "rank": {("[rank-in-data]", 0)},
            "one label": {("[different-data]", 0)},
            "scratch": {("", 1)},
            "tallied": {("", 1)},
        },
        2,
    )
