"""A resume starts at the first batch that the loop did not train on."""

from collections import deque
from itertools import islice

import pytest
import torch

import samestep as ss


class Holed:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return torch.tensor([1 / (index % 4)])


class Stream:
    def __iter__(self):
        return iter(torch.arange(6.0)[:, None])


SOURCES = {
    "skipping": (Holed, {"on_error": "skip"}),
    "stream": (Stream, {}),
    "split stream": (lambda: ss.SplitStream(lambda *_: Stream()), {}),
    "sampler": (lambda: torch.arange(6.0)[:, None], {"sampler": torch.utils.data.RandomSampler(range(6))}),
}


def ahead(batches, depth):
    queue = deque(islice(batches, depth))
    for batch in batches:
        queue.append(batch)
        yield queue.popleft()
    yield from queue


def chunked(batches, size):
    while chunk := list(islice(batches, size)):
        yield from chunk


def train(folder, source, wrap, stop, skip=()):
    """The step that it resumed at, and then the weights and the loader's state."""
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    step = ss.Step(model, torch.optim.SGD(model.parameters(), lr=0.01), lambda m, x: m(x).square().mean())
    make, options = SOURCES[source]
    loader = ss.Loader(make(), batch_size=2, micro_batches=1, **options)
    with ss.Checkpoints(folder, step, loader, every=100) as checkpoints:
        start = loader.step
        for batch in wrap(loader.repeat(steps=9)):
            if batch.step == stop:
                break
            if batch.step in skip:
                continue
            step(batch)
            checkpoints.maybe_save()
    return start, ss.digest(model), loader.state_dict()


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("wrap", "stop"),
    [(iter, 2), (lambda b: ahead(b, 2), 2), (lambda b: ahead(b, 5), 0), (lambda b: chunked(b, 4), 4)],
)
def test_batches_that_were_read_ahead_come_again(run, tmp_path, source, wrap, stop):
    _, *whole = train(tmp_path / "whole", source, iter, None)
    train(tmp_path / "cut", source, wrap, stop)
    assert train(tmp_path / "cut", source, wrap, None) == (stop, *whole)


@pytest.mark.parametrize("wrap", [iter, lambda b: ahead(b, 2)])
def test_batches_that_were_left_out_stay_out(run, tmp_path, wrap):
    skip = (1, 2, 3, 7, 8)
    _, *whole = train(tmp_path / "whole", "stream", iter, None, skip)
    train(tmp_path / "cut", "stream", wrap, 5, skip)
    assert train(tmp_path / "cut", "stream", wrap, None, skip) == (5, *whole)
    assert train(tmp_path / "whole", "stream", iter, None, skip)[0] == 9
