"""Optimizers of the kinds that people write, and a loop in which all arithmetic is exact."""

import importlib.util
import random
import sys
from collections import defaultdict
from functools import cache

import pytest
import torch
from torch import nn, optim

import samestep as ss


class Slopes(nn.Module):
    """Each weight starts at 0. Its gradient is minus the batch's mean."""

    def __init__(self, dtype=torch.float32, sizes=(3, 2, 1)):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in sizes)

    def forward(self, x):
        return -x.mean() * sum(weight.float().sum() for weight in self.weights)

    def values(self):
        return [weight.tolist() for weight in self.weights]


def use_small_chunks():
    from samestep.step import pieces
    from samestep.step.reduce import accumulate

    # For sweeps over many optimizers. The "large" workload has chunks of the real size.
    patch = pytest.MonkeyPatch()
    patch.setattr(pieces, "CHUNK", 64)
    patch.setattr(accumulate, "CHUNK", 64)
    patch.setattr(pieces, "_WHOLE_UP_TO", 100)


@cache
def timm_schedulers():
    """Without timm's own `__init__`, which imports torchvision."""
    if "timm" in sys.modules:
        return importlib.import_module("timm.scheduler")
    sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    try:
        return importlib.import_module("timm.scheduler")
    finally:
        del sys.modules["timm"]


def slope_loss(model, x):
    return model(x)


def ones():
    return ss.Loader(torch.ones(64), batch_size=4, micro_batches=4)


def quarters():
    return ss.Loader(torch.arange(64.0) % 7, batch_size=4, micro_batches=4, shuffle=False)


class Momentum(optim.SGD):
    """A subclass, which samestep cannot know."""

    def __init__(self, parameters, lr=2**-9):
        super().__init__(parameters, lr=lr, momentum=0.5)


class Wrapper(optim.Optimizer):
    """It shares its inner optimizer's groups, and its `state_dict` knows nothing of that one's momentum."""

    def __init__(self, parameters):
        self.inner = optim.SGD(parameters, lr=0.25, momentum=0.5)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        self.inner.step()


class Lookahead(optim.Optimizer):
    """It never calls `Optimizer.__init__`, counts in its groups, and syncs only what has a gradient."""

    def __init__(self, parameters, k=4):
        self.inner, self.k = optim.SGD(parameters, lr=0.25, momentum=0.5), k
        self.param_groups, self.defaults, self.state = self.inner.param_groups, {}, defaultdict(dict)
        self.slow = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]

    @torch.no_grad()
    def sync(self):
        for fast, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
            if fast.grad is not None:
                fast.copy_(slow.lerp_(fast, 0.5))

    def step(self, closure=None):
        self.inner.step()
        group = self.param_groups[0]
        group["count"] = group.get("count", 0) + 1
        if group["count"] % self.k == 0:
            self.sync()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class ScheduleFree(optim.Optimizer):
    """`eval` and `train` move the weights, by state of the weights' own type."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.25, "training": True})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            z = self.state[parameter].setdefault("z", parameter.clone())
            parameter.lerp_(z.sub_(parameter.grad, alpha=self.param_groups[0]["lr"]), 0.5)

    def eval(self):
        self._move(training=False, weight=-1.0)

    def train(self):
        self._move(training=True, weight=0.5)

    @torch.no_grad()
    def _move(self, training, weight):
        if self.param_groups[0]["training"] != training:
            self.param_groups[0]["training"] = training
            for parameter, state in self.state.items():
                parameter.lerp_(state["z"], weight)


class Tally:
    def __init__(self):
        self.total = 0.0


class Scattered(optim.Optimizer):
    """It keeps state everywhere but in a parameter's entry, and reaches the weights by its own list."""

    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {"lr": 0.25, "warm_up": lambda count: min(count, 2)})
        self.parameters, self.count, self.draws = parameters, 0, random.Random(1)
        self.by_id, self.flat = {}, torch.zeros(len(parameters))
        self.views = list(self.flat)

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        self.state["all"] = self.state.get("all", 0) + self.draws.randrange(4)
        self.flat += 1
        for parameter, view in zip(self.parameters, self.views, strict=True):
            tally = self.by_id.setdefault(id(parameter), Tally())
            tally.total += parameter.grad.sum().item()
            self.state[parameter]["mode"] = "an int64", torch.tensor(2**40 + self.count)
            rate = self.param_groups[0]["lr"] * self.param_groups[0]["warm_up"](self.count)
            parameter += rate * (self.state["all"] + view - tally.total)


class Sealed(optim.Optimizer):
    """Only its own `state_dict` reaches its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        box = [0]
        self.read, self.write = lambda: box[0], lambda value: box.__setitem__(0, value)

    @torch.no_grad()
    def step(self, closure=None):
        self.write(self.read() + 1)
        for parameter in self.param_groups[0]["params"]:
            parameter -= parameter.grad * self.read() / 8

    def state_dict(self):
        return super().state_dict() | {"count": self.read()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.write(state["count"])


class Aliasing(optim.Optimizer):
    """It writes through views of the weights, which it took when it was built."""

    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {})
        self.views = [parameter.data for parameter in parameters]

    def step(self, closure=None):
        for view, parameter in zip(self.views, self.param_groups[0]["params"], strict=True):
            view.sub_(parameter.grad)
