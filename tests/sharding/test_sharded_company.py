"""A sharded model with what users put around it: losses, checks, optimizers and code between steps."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn import functional as F

import samestep as ss
from support.marks import slow
from support.processes import STRICT, agreed_on
from support.sharded import Decoder, build, trained
from support.workloads import token_loss

TOKENS = torch.arange(12).view(2, 6)


class Lion(optim.Optimizer):
    """With state from its constructor, and a count in its groups."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 1e-2, "count": 0})
        for parameter in model.parameters():
            self.state[parameter]["average"] = torch.full_like(parameter, 0.01)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in filter(lambda p: p.grad is not None, group["params"]):
                average = self.state[parameter]["average"]
                parameter.sub_(average.lerp(parameter.grad, 0.1).sign(), alpha=group["lr"] / group["count"])
                average.lerp_(parameter.grad, 0.01)


def contrastive(model, outputs):
    scores = outputs @ outputs.T * model.temperature + model.embedding.weight.mean()
    return F.cross_entropy(scores, torch.arange(len(outputs)))


CASES = {
    "BatchLoss": {"loss_fn": ss.BatchLoss(lambda model, batch: model(batch[0]).mean(1), contrastive)},
    "rechecked": {"recheck_every": 1},
    "another optimizer": {"optimizer": Lion},
    "and in bf16": {"optimizer": Lion, "model": lambda: Decoder().bfloat16()},
}


def resumed(sharded, folder, name):
    for until in 2, 4:
        step, loader = build(sharded, **CASES[name])
        with ss.Checkpoints(folder / f"{name} {sharded}", step, loader):
            for batch in loader.repeat(steps=until):
                step(batch)
    return ss.digest(step.model)


def between_steps(sharded, run):
    step, loader = build(sharded)
    model, seen = step.model, []
    with ss.gathered(model):
        average, kept = copy.deepcopy(model), model.blocks[0].up.weight.data
    for batch in loader.repeat(steps=3):
        step(batch)
        seen.append(model.embedding(TOKENS).sum().item())
        with ss.gathered(model), torch.no_grad():
            if run.is_main:
                seen += [p.norm().item() for p in model.parameters()]
                seen += [model.eval()(TOKENS).sum().item(), kept.sum().item()]
                model.train()
            if dist.is_initialized():
                dist.barrier()
            for own, parameter in zip(average.parameters(), model.parameters(), strict=True):
                own.lerp_(parameter, 0.5)
            model.blocks[1].up.weight[3] = 0
            model.embedding.weight.data[:, 2].zero_()
            model.blocks[2].down.bias.data = torch.ones(22)
            swapped, model.blocks[2].up.bias.data = model.blocks[2].up.bias.data, torch.zeros(50)
            seen.append(model.blocks[2].up.bias.sum().item())
            model.blocks[2].up.bias.data = swapped
            backup = copy.deepcopy(model.state_dict())
            model.load_state_dict(average.state_dict())
            if run.is_main:  # While the others go on, and write the weights again.
                seen.append(model.eval()(TOKENS).sum().item())
            model.train().load_state_dict(backup)
    return ss.digest(model), ss.digest(average), average.eval()(TOKENS).tolist(), run.broadcast(seen)


def everything(sharded, folder):
    with ss.init(seed=5, device="cpu") as run:
        found = {name: trained(sharded, **options) for name, options in CASES.items()}
        for name in "another optimizer", "and in bf16":
            assert resumed(sharded, folder, name) == found[name][0], name
        return found | {"between steps": between_steps(sharded, run)}


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    return agreed_on(1, everything, False, tmp_path_factory.mktemp("unsharded"))


@pytest.mark.parametrize(("hosts", "env"), [slow("a", {}), slow("aa", {}), slow("aba", STRICT)])
def test_the_bits_are_the_unsharded_models(unsharded, hosts, env, tmp_path):
    found = agreed_on(len(hosts), everything, True, tmp_path, hosts=hosts, env=env)
    assert [name for name in found if found[name] != unsharded[name]] == []


def most_held():
    with ss.init(device="cpu"):
        model, counts = ss.shard(nn.Sequential(*(nn.Linear(7, 5, bias=False) for _ in range(8)))), []
        with ss.gathered(model), torch.no_grad():
            for parameter in model.parameters():
                parameter.norm()
                counts.append(sum(type(t) is torch.Tensor and t.shape == (5, 7) for t in gc.get_objects()))
        return max(counts)


@pytest.mark.slow
def test_a_parameter_that_nothing_refers_to_is_freed():
    assert 1 <= agreed_on(2, most_held) <= 3


def runs_out(sharded, own_loop):
    def hungry(gradient):
        if fails:
            raise torch.OutOfMemoryError("no more memory")

    with ss.init(seed=5, device="cpu"):
        step, loader = build(sharded, micro_batches=2, loss_fn=None if own_loop else token_loss)
        step.model.blocks[1].up.register_forward_hook(lambda *call: call[2].register_hook(hungry) and None)

        def take(batch):
            if not own_loop:
                return step(batch)
            for micro_batch in step.micro_batches(batch):
                step.backward(token_loss(step.model, micro_batch))
            return step.update()

        for batch in loader.repeat(steps=2):
            if fails := sharded:
                with pytest.raises(torch.OutOfMemoryError, match="no more memory"):
                    take(batch)
            fails = False
            take(batch)
        return ss.digest(step.model)


@pytest.mark.parametrize("own_loop", [False, slow(True)])
def test_running_out_of_memory_in_backward_says_so_and_spoils_nothing(own_loop):
    assert agreed_on(2, runs_out, True, own_loop) == agreed_on(1, runs_out, False, own_loop)
