"""State in data code that follows the process is named, and harmless state is not."""

import io
import itertools
import os
import random
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import samestep as ss
from support.processes import agreed_on


class Data:
    def __len__(self):
        return 64


class OwnGenerator(Data):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.rng.random()


class Counter(Data):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return self.calls


class Transformed(Data):
    def __init__(self, transform):
        self.transform = transform

    def __getitem__(self, index):
        return self.transform(index)


class Reseeded(Data):
    def __init__(self):
        self.rng, self.generator = random.Random(), torch.Generator()

    def __getitem__(self, index):
        self.rng.seed(index)
        return self.rng.random() + torch.rand((), generator=self.generator.manual_seed(index))


class Cached(Data):
    def __init__(self):
        self.cache, self.recent, self.reads = OrderedDict(), [], 0

    def __getitem__(self, index):
        self.reads += 1
        if index not in self.cache:
            self.cache[index] = torch.tensor(index)
            self.recent.append(index)
        if len(self.recent) > 8:
            del self.cache[self.recent.pop(0)]
        return self.cache[index]


class OpenShard(Data):
    def __init__(self, size):
        self.size, self.shard, self.file = size, None, None

    def __getitem__(self, index):
        if self.shard != index // self.size:
            self.shard, self.file = index // self.size, io.BytesIO(bytes(range(64)))
        self.file.seek(index)
        return self.file.read(1)[0]


class LoadedBlock(Data):
    block, rows = -1, ()

    def __getitem__(self, index):
        if self.block != index // 32:
            self.block, self.rows = index // 32, [index // 32] * 32
        return self.rows[index % 32]


def on_a_thread(loader):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(list, loader).result()


def told(dataset, read=iter, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in read(ss.Loader(dataset, batch_size=4, micro_batches=2, **options)):
            pass
    return [str(warning.message) for warning in caught if warning.category is ss.PromiseWarning]


def jitter():
    generator = torch.Generator().manual_seed(0)
    return lambda value, *_: value + torch.rand((), generator=generator)


def tokens():
    rng = random.Random(0)
    return lambda _: [rng.randrange(9)]


def numbering():
    numbers = itertools.count()
    return lambda samples: torch.tensor(samples) + next(numbers)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: told(OwnGenerator()), "dataset.rng"),
        (lambda: told(OwnGenerator(), num_workers=2), "dataset.rng"),
        (lambda: told(ss.Mixture([OwnGenerator()])), ".rng"),
        (lambda: told(range(64), read=on_a_thread), "another thread"),
        (lambda: told(ss.Packed(Transformed(tokens()), 1)), "rng"),
        (lambda: told(Counter()), "dataset.calls"),
        (lambda: told(Transformed(jitter())), "generator"),
        (lambda: told(torch.zeros(64), post_process=jitter()), "generator"),
        (lambda: told(range(64), collate_fn=numbering()), "numbers"),
        (lambda: told(ss.SplitStream(lambda *_: range(32)), collate_fn=numbering()), "numbers"),
        (lambda: told(Transformed(lambda index: int(os.environ.get("RANK", 0)))), "the variable RANK"),
    ],
)
def test_it_is_named_once(make, name):
    (message,) = make()
    assert name in message


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        Reseeded,
        Cached,
        LoadedBlock,
        lambda: OpenShard(2),
        lambda: OpenShard(32),
        lambda: Transformed(np.random.rand),
    ],
)
def test_harmless_state_is_not(make, shuffle):
    assert told(make(), shuffle=shuffle, collate_fn=list) == []


@pytest.mark.parametrize("seed", [3, None])
def test_a_hugging_face_collator_is_named_if_it_has_a_seed(seed):
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate("pmabcdef")}, "a"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="p", mask_token="m")
    collator = DataCollatorForLanguageModeling(tokenizer, seed=seed)
    messages = told([{"input_ids": [2, 3, 4, 5, 6]}] * 64, collate_fn=collator)
    assert ["collate_fn.generator" in message for message in messages] == [True] * (seed is not None)


def test_no_function_is_called_for_the_watch():
    read = []
    told(Transformed(lambda index: read.append(index) or index))
    assert sorted(read) == list(range(64))


def train_on_rank():
    with ss.init(device="cpu", strict=True):
        model = torch.nn.Linear(1, 1)
        step = ss.Step(model, torch.optim.SGD(model.parameters()), lambda m, x: m(x).mean())
        ranked = Transformed(lambda index: torch.tensor([1.0 * (index == 2 and dist.get_rank())]))
        with pytest.raises(ss.PromiseWarning) as raised:
            for batch in ss.Loader(ranked, batch_size=4, micro_batches=2, shuffle=False, num_workers=1):
                step(batch)
    return str(raised.value)


def test_what_one_process_finds_stops_a_strict_run_everywhere():
    assert f"torch.distributed.get_rank at {__file__}" in agreed_on(2, train_on_rank)
