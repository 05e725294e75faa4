"""A backward inside backward trains what it hides, at the thresholds that users run with."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import samestep as ss
from support.processes import agreed_on
from support.workloads import course, points


class Rerun(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, block, nests):
        # In a list, so that nothing shows it to be a checkpoint.
        context.hidden, context.blocks, context.nests = hidden.detach(), [block], nests
        return block(hidden)

    @staticmethod
    def backward(context, gradient):
        if not context.nests:
            return gradient, None, None
        with torch.enable_grad():
            context.blocks[0](context.hidden.requires_grad_()).backward(gradient)
        return context.hidden.grad, None, None


class Hiding(nn.Module):
    """Backward meets the large parameter first, which completes the one bucket that the graph shows."""

    def __init__(self, width, also_outside):
        super().__init__()
        self.block, self.large = nn.Linear(width, width), nn.Parameter(torch.randn(width, 1024) / 30)
        self.width, self.also_outside, self.nests = width, also_outside, True

    def forward(self, inputs):
        hidden = Rerun.apply(inputs.repeat(1, self.width // 8).requires_grad_(), self.block, self.nests)
        return ((self.block(hidden) if self.also_outside else hidden) @ self.large).square().mean()


def train():
    found = []
    with ss.init(device="cpu"):
        for width, also_outside in [(64, False), (64, True), (256, False), (256, True)]:
            model, data = Hiding(width, also_outside), points(16)
            twin = copy.deepcopy(model)
            step = ss.Step(model, optim.SGD(model.parameters(), 0.1), lambda m, b: m(b[0]))
            found.append(course(step, ss.Loader(data, batch_size=16, micro_batches=4), 3))
            optimizer = optim.SGD(twin.parameters(), 0.1)
            for _ in range(3):
                optimizer.zero_grad()
                twin(data.tensors[0]).backward()
                optimizer.step()
            torch.testing.assert_close(model.state_dict(), twin.state_dict())
    return found


def test_hidden_parameters_train_over_every_exchange():
    alone = agreed_on(1, train)
    assert agreed_on(2, train, env={"SAMESTEP_EXCHANGE": "backend"}) == alone
    assert agreed_on(4, train, hosts="aabb") == alone


def start_late(width, also_outside, nests_from):
    with ss.init(device="cpu"):
        model, data = Hiding(width, also_outside), points(16)
        twin = copy.deepcopy(model)
        step = ss.Step(model, optim.SGD(model.parameters(), 0.1), lambda m, b: m(b[0]))
        optimizer = optim.SGD(twin.parameters(), 0.1)
        for batch in ss.Loader(data, batch_size=16, micro_batches=4).repeat(steps=8):
            model.nests = twin.nests = batch.step >= nests_from
            if also_outside and batch.step == nests_from:
                with pytest.raises(RuntimeError, match="backward inside backward"):
                    step(batch)
            step(batch)
            optimizer.zero_grad()
            twin(data.tensors[0]).backward()
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
        return ss.digest(model)


def test_nesting_that_starts_late_trains_what_it_hides():
    alone = agreed_on(1, start_late, 64, False, 5)
    assert agreed_on(2, start_late, 64, False, 5, env={"SAMESTEP_EXCHANGE": "backend"}) == alone


def test_late_nesting_into_a_summed_gradient_is_refused_and_then_waited_for():
    alone = agreed_on(1, start_late, 256, True, 5)
    assert agreed_on(2, start_late, 256, True, 5) == alone


def checkpoint_a_weight_late():
    def loss_fn(model, micro_batch):
        hidden = model(micro_batch[0].repeat(1, 32))
        return checkpoint(model if is_late else torch.tanh, hidden, use_reentrant=True).square().mean()

    with ss.init(device="cpu"):
        model, data = nn.Linear(256, 256), points(16)
        twin = copy.deepcopy(model)
        step, optimizer = (
            ss.Step(model, optim.SGD(model.parameters(), 0.1), loss_fn),
            optim.SGD(twin.parameters(), 0.1),
        )
        for batch in ss.Loader(data, batch_size=16, micro_batches=4).repeat(steps=8):
            is_late = batch.step >= 5
            step(batch)
            optimizer.zero_grad()
            loss_fn(twin, data.tensors).backward()
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
        return ss.digest(model)


def test_a_reentrant_checkpoint_may_reach_any_weight_at_any_step():
    assert agreed_on(2, checkpoint_a_weight_late, hosts="ab") == agreed_on(1, checkpoint_a_weight_late)
