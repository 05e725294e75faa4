"""Gradients whose memory has other holders are summed, and left as they were."""

from functools import cache

import pytest
import torch
from torch import nn

import samestep as ss
from support.marks import slow
from support.processes import agreed_on
from support.workloads import classification_loss, course, points

SHAPE = 1024, 1024  # Four fill a bucket.


class ThroughWorkspace(torch.autograd.Function):
    """Every backward returns the same memory."""

    @staticmethod
    def forward(context, weight, workspace):
        context.workspace = workspace
        return weight.clone()

    @staticmethod
    def backward(context, gradient):
        context.workspace[:] = gradient
        return torch.as_tensor(context.workspace).view(SHAPE), None


class Entangled(nn.Module):
    """Large parameters whose gradients' memory has other holders, and one whose has none."""

    def __init__(self):
        super().__init__()
        names = "plain", "twin", "other_twin", "top", "bottom", "reused", "foreign", "watched", "rare"
        self.weights = nn.ParameterDict({name: torch.randn(SHAPE) / 100 for name in names})
        self.first, self.last = nn.Linear(8, 1024), nn.Linear(1024, 4)
        self.workspace, self.array, self.seen = torch.empty(SHAPE), torch.empty(SHAPE).numpy(), []
        self.weights["watched"].register_hook(lambda g: self.seen.append((g.detach(), g.clone())))

    def forward(self, inputs):
        w, hidden = self.weights, self.first(inputs)
        matrices = [
            w["plain"],
            (w["twin"].flatten() + w["other_twin"].flatten()).view(SHAPE),
            ThroughWorkspace.apply(w["reused"], self.workspace),
            ThroughWorkspace.apply(w["foreign"], self.array),
            w["watched"],
            *([w["rare"]] if inputs[0, 0] > 0 else []),
        ]
        for matrix in matrices:
            hidden = hidden + (hidden @ matrix).tanh()
        return self.last(hidden + hidden.repeat(1, 2) @ torch.cat([w["top"], w["bottom"]]))


def train(**options):
    with ss.init(device="cpu"):
        model = Entangled()
        step = ss.Step(model, torch.optim.SGD(model.parameters(), 0.1), classification_loss, **options)
        found = course(step, ss.Loader(points(), batch_size=35, micro_batches=5), 3)
        assert model.seen
        assert all(torch.equal(now, then) for now, then in model.seen), "a hook's gradient was overwritten"
        return found


@cache
def alone():
    return agreed_on(1, train)


@pytest.mark.parametrize(
    ("hosts", "exchange", "sharded"),
    [
        ("a", "auto", True),
        slow("aa", "auto", True),
        ("aaa", "backend", True),
        ("aab", "auto", True),
        slow("ab", "auto", False),
        ("aa", "auto", False),
    ],
)
def test_gradients_that_share_memory(hosts, exchange, sharded):
    env = {"SAMESTEP_EXCHANGE": exchange}
    assert agreed_on(len(hosts), train, hosts=hosts, env=env, shard_optimizer=sharded) == alone()


def count_gradients_held(path):
    """In a file, since a rerun's changes to a list are taken back."""
    with ss.init(device="cpu"):
        model = nn.Sequential(nn.Linear(8, 256), *(nn.Linear(256, 256, bias=False) for _ in range(8)))

        def count(_):
            with path.open("a") as file:
                print(sum(p.grad is not None for p in model.parameters()), file=file)

        def loss_fn(model, micro_batch):
            hidden = model[0](micro_batch[0])
            hidden.register_hook(count)
            return model[1:](hidden).square().mean()

        step = ss.Step(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
        course(step, ss.Loader(points(), batch_size=8, micro_batches=2), 3)


def test_large_gradients_go_as_they_come_in_passes_and_in_their_reruns(tmp_path):
    agreed_on(1, count_gradients_held, tmp_path / "held")
    first, *later = map(int, (tmp_path / "held").read_text().split())
    assert first == 8  # The one pass that looks for a backward inside backward.
    assert later == [0] * len(later)
    assert len(later) > 5
