"""What a pass keeps outside the rules is made right, or refused on evidence."""

import copy
import itertools
import random
import re
import warnings
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed import all_reduce
from torch.distributed.nn import functional as differentiable
from torch.nn import functional as F

import samestep as ss
from support.marks import slow
from support.processes import agreed_on, run_on
from support.warned import promise_warnings, refusal_of
from support.workloads import Vision, classification_loss, mlp, points


class Around(nn.Module):
    """The MLP, with `change(self, inputs)` before it."""

    def __init__(self, change, buffers=(), persistent=True, **attributes):
        super().__init__()
        self.net, self.change = mlp(), change
        for name, value in dict(buffers).items():
            self.register_buffer(name, value, persistent=persistent)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, inputs):
        return self.net(self.change(self, inputs))


def plain(change, *arguments, **options):
    return lambda: (Around(change, *copy.deepcopy(arguments), **copy.deepcopy(options)), classification_loss)


def warm_up(self, x):
    self.calls += 1
    return x * min(1, self.calls / 100)


def first_batch_sets(self, x):
    if self.scale is None:
        self.scale = x.std()
    return x / self.scale


def sets_a_parameter(self, x):
    self.net[0].bias.data.copy_(x.mean())
    return x


def enqueue(self, x):
    at = int(self.at)
    self.queue[at : at + len(x)] = x
    self.at.fill_((at + len(x)) % 320)
    return x + self.queue.mean()


def counts_samples(self, x):
    self.seen += len(x)
    return x * self.seen


def reduces(self, x):
    mean = x.mean(0)
    all_reduce(mean)
    return x - mean


def builds_late(self, x):
    if not hasattr(self, "projection"):
        self.projection = nn.Linear(8, 8, bias=False)
        nn.init.zeros_(self.projection.weight)
    return F.dropout(x)


def reseeds(self, x):
    torch.seed()
    return F.dropout(x)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, outputs):
        self.centre.lerp_(outputs.detach().mean(0), 0.5)
        return (outputs - self.centre).square().mean()


def outside_criterion():
    criterion = Centred()
    return mlp(), lambda model, batch: criterion(model(batch[0]))


def counter_in_closure():
    calls = 0

    def loss_fn(model, batch):
        nonlocal calls
        calls += 1
        return model(batch[0]).square().mean() * calls

    return mlp(), loss_fn


def remembers(self, x):
    self.means.append(x.mean().item())
    return x - sum(self.means) / len(self.means)


def logs_and_counts(self, x):
    self.calls += 1
    self.log.append(x.mean().item())
    return x * (2 if self.calls > 100 else 1)


def averages(self, x):
    self.mean.lerp_(x.mean(0), 0.1)
    return x if self.training else x - self.mean


def moves_a_centre(self, x):
    self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
    return x - self.centre


def an_iterator():
    calls = itertools.count(1)
    return mlp(), lambda model, batch: model(batch[0]).square().mean() * next(calls)


def generator_in_closure():
    rng = np.random.default_rng(0)
    return mlp(), lambda model, batch: model(batch[0] * rng.random()).square().mean()


def teacher_moved_in_the_loss():
    teacher = mlp()

    def loss_fn(model, batch):
        teacher[0].bias.data.lerp_(model[0].bias.data, 0.1)
        return F.mse_loss(model(batch[0]), teacher(batch[0]).detach())

    return mlp(), loss_fn


def gathered_loss(model, batch):
    return torch.cat(differentiable.all_gather(model(batch[0]))).square().mean()


def own_backward(model, batch):
    model(batch[0]).sum().backward()
    return classification_loss(model, batch)


QUEUE = {"queue": torch.zeros(320, 8), "at": torch.tensor(0)}
# Each with its cause, and words of its message.
REFUSED = {
    "closure's counter": (counter_in_closure, "pass-state.*change calls,"),
    "list": (plain(remembers, means=[]), "pass-state.*change model.means,"),
    "counter beside a list": (plain(logs_and_counts, calls=0, log=[]), "pass-state.*count in model.calls,"),
    "late module": (plain(builds_late), "pass-state.*model.projection"),
    "parameter": (plain(sets_a_parameter), "parameter-writes.*model.net.0.bias"),
    "teacher's weights": (teacher_moved_in_the_loss, "parameter-writes.*teacher.0.bias"),
    "queue": (plain(enqueue, QUEUE), "buffer-writes.*model.queue.*BatchLoss"),
    "unsaved queue": (plain(enqueue, QUEUE, False), "buffer-writes.*model.queue"),
    "sample count": (plain(counts_samples, {"seen": torch.tensor(0)}), "buffer-writes.*model.seen"),
    "average for evaluation": (plain(averages, {"mean": torch.zeros(8)}), "buffer-writes.*model.mean"),
    "centre in an attribute": (plain(moves_a_centre, centre=torch.zeros(8)), "buffer-writes.*model.centre"),
    "criterion's centre": (outside_criterion, "buffer-writes.*criterion.centre"),
    "unseeded generator": (
        plain(lambda _, x: x * np.random.default_rng().random()),
        "not-repeatable.*first in the forward of ",
    ),
    "system seed": (plain(reseeds), "not-repeatable"),
    "iterator": (an_iterator, "not-repeatable"),
    "own backward": (lambda: (mlp(), own_backward), "stray-backward"),
}


def lazy_mask(self, x):
    if self.mask is None or len(self.mask) != len(x):
        self.mask = torch.ones(len(x), len(x)).tril()
    return self.mask @ x


def cache_in_a_buffer(self, x):
    if len(x) > self.length:
        self.length = len(x)
        self.register_buffer("table", torch.arange(float(len(x))), persistent=False)
    return x + self.table[: len(x), None]


def tallies(self, x):
    self.calls += 1
    self.log.append(x.mean().item())
    self.last = x * 2
    return self.last


def teacher_with_statistics():
    teacher = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4)).requires_grad_(False)
    model = mlp()
    model.report = lambda: (ss.digest(teacher), int(teacher[0].num_batches_tracked))
    return model, lambda model, batch: F.mse_loss(
        model(batch[0]), teacher(batch[0]) + teacher[0].running_mean[:4]
    )


def scripted_teacher():
    teacher = torch.jit.trace(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4)).eval(), torch.ones(2, 8))
    return mlp(), lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0]).detach())


def starts_late(self, x):
    self.calls += 1
    return x * (2 if self.calls > 3 else 1)


def counts_in_place(self, x):
    self.calls.add_(1)
    return x * self.calls


def hooks_itself(self, x):
    if not self.is_ready:
        self.is_ready, self.width = True, len(x[0])
        self.net.register_forward_hook(lambda _, __, output: output * 2)
    return x


def table_in_a_helper(self, x):
    if self.length != len(x):
        self.length, self.tables["ramp"] = len(x), torch.arange(float(len(x)))[:, None]
    return x + self.tables["ramp"]


def masks_its_weights(self, x):
    self.net[0].weight.data[:, 4:] = 0
    return x


def counts_usage(self, x):
    self.usage += (x > 0).sum(0)
    return x


def changes_its_data(model, batch):
    batch[0].mul_(2)
    return classification_loss(model, batch)


class WarmingUp(nn.Module):
    calls = 0

    def forward(self, outputs):
        self.calls += 1
        return outputs.square().mean() * self.calls


def criterion_with_a_counter():
    criterion = WarmingUp()
    return mlp(), lambda model, batch: criterion(model(batch[0]))


RIGHT = {
    "counter": plain(warm_up, calls=0),
    "counter with a threshold": plain(starts_late, calls=0),
    "counter in a tensor": plain(counts_in_place, calls=torch.zeros(())),
    "criterion's counter": criterion_with_a_counter,
    "first batch sets": plain(first_batch_sets, scale=None),
    "torch generator": plain(lambda s, x: x + torch.rand((), generator=s.g), g=torch.Generator()),
    "python generator": plain(lambda s, x: x * s.rng.random(), rng=random.Random(0)),
    "closure's generator": generator_in_closure,
    "lazy mask": plain(lazy_mask, mask=None),
    "lazy hook": plain(hooks_itself, is_ready=False),
    "cache in a buffer": plain(cache_in_a_buffer, {"table": torch.zeros(0)}, False, length=0),
    "cache in a helper": plain(table_in_a_helper, length=0, tables={}),
    "tallies": plain(tallies, calls=0, log=[]),
    "tally in a buffer": plain(counts_usage, {"usage": torch.zeros(8)}),
    "masked weights": plain(masks_its_weights),
    "data changed in place": lambda: (mlp(), changes_its_data),
    "teacher's statistics": teacher_with_statistics,
    "scripted teacher": scripted_teacher,
    "frozen SyncBatchNorm": lambda: (nn.Sequential(nn.SyncBatchNorm(8).eval(), mlp()), classification_loss),
    "spectral norm": lambda: (nn.utils.spectral_norm(nn.Linear(8, 4)), classification_loss),
    "weight norm": lambda: (nn.utils.weight_norm(nn.Linear(8, 4)), classification_loss),
    "seeded for each pass": plain(
        lambda s, x: x * (s.rng.seed(x.sum().item()) or s.rng.random()), rng=random.Random()
    ),
}


def train(make, steps=5, folder=None, own_loop=False, batch_size=16, **options):
    with ss.init(seed=1, device="cpu", **options):
        model, loss_fn = make()
        step = ss.Step(model, optim.SGD(model.parameters(), 0.05), None if own_loop else loss_fn)
        loader = ss.Loader(points(320), batch_size=batch_size, micro_batches=4)
        checkpoints = folder and ss.Checkpoints(folder, step, loader)
        for batch in loader.repeat(steps=steps):
            if own_loop:
                for micro_batch in step.micro_batches(batch):
                    step.backward(loss_fn(model, micro_batch))
                step.update()
            else:
                step(batch)
        if checkpoints:
            checkpoints.close()
    state = torch.cat([value.flatten().float() for value in model.state_dict().values()])
    return state.tolist(), getattr(model, "report", tuple)()


def in_one_job(function, cases, *arguments):
    dist.init_process_group("gloo")
    return {name: function(name, *arguments) for name in cases}


def refusal(name):
    return refusal_of(train, REFUSED[name][0], steps=2)


@cache
def refusals_on(size):
    return run_on(size, in_one_job, refusal, list(REFUSED))


@pytest.mark.parametrize("size", [2, slow(1), slow(4)])
@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_on_every_process_within_two_steps(name, size):
    for found in refusals_on(size):
        assert re.search(REFUSED[name][1], found[name] or "none"), found[name]
        assert f"allow=['{REFUSED[name][1].partition('.')[0]}']" in found[name]


def right(name, steps=5, folder=None, own_loop=False):
    with promise_warnings() as messages:
        found = train(RIGHT[name], steps, folder and folder / name, own_loop, batch_size=18)
    assert messages == []
    return found


@pytest.mark.parametrize(("first", "second"), [(1, 2), slow(3, 4)])
def test_what_can_be_right_is_right_and_quiet(tmp_path, first, second):
    alone = run_on(1, in_one_job, right, list(RIGHT))[0]
    assert alone["teacher's statistics"][1][1] == 5
    run_on(first, in_one_job, right, list(RIGHT), 2, tmp_path)
    assert agreed_on(second, in_one_job, right, list(RIGHT), 5, tmp_path) == alone


def test_an_own_loop_follows_the_same_rules(tmp_path):
    names = ["counter", "criterion's counter", "closure's generator", "tallies", "data changed in place"]
    alone = run_on(1, in_one_job, right, names, 5, None, True)[0]
    run_on(2, in_one_job, right, names, 2, tmp_path, True)
    assert run_on(1, in_one_job, right, names, 5, tmp_path, True)[0] == alone
    assert alone["criterion's counter"] == right("criterion's counter")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.zeros(())), 0

    def forward(self):
        self.calls += 1
        return -self.weight * self.calls


def counted(steps, folder):
    with ss.init(device="cpu"):
        model = Counting()
        step = ss.Step(model, optim.SGD(model.parameters(), 1), lambda model, _: model())
        loader = ss.Loader(points(8), batch_size=2, micro_batches=2)
        with ss.Checkpoints(folder, step, loader):
            for batch in loader.repeat(steps=steps):
                step(batch)
                ss.evaluate(model, loader, lambda model, _: {"loss": model()})
        return model.weight.item(), model.calls


def test_a_count_of_calls_is_a_plain_loops(tmp_path):
    assert counted(4, tmp_path / "whole") == (1 + 2 + 3 + 4, 4)
    counted(2, tmp_path / "cut")
    assert agreed_on(2, counted, 4, tmp_path / "cut") == (10, 4)


def test_a_generator_of_ones_own_gives_new_numbers_and_keeps_pairs(run):
    first, second, other, drawn = (*map(np.random.default_rng, (0, 0, 1)), [])

    def loss_fn(model, batch):
        drawn.append((first.random(), second.random(), other.random()))
        return classification_loss(model, batch)

    model = mlp()
    step = ss.Step(model, optim.SGD(model.parameters()), loss_fn)
    for batch in ss.Loader(points(48), batch_size=8, micro_batches=2):
        step(batch)
    assert all(one == two for one, two, _ in drawn)
    assert len({number for each in drawn for number in each}) == 2 * 12
    assert first.random() == np.random.default_rng(0).random()


class AverageMeter:
    __slots__ = ("average", "count", "sum")

    def __init__(self):
        self.sum = self.count = 0

    def update(self, value, count):
        self.sum += value * count
        self.count += count
        self.average = self.sum / self.count


def test_tallies_count_every_pass_and_no_more(run):
    from torchmetrics.classification import MulticlassAccuracy

    (model, _), meter, log, total = RIGHT["tallies"](), AverageMeter(), {"calls": 0}, torch.zeros(())
    model.accuracy = MulticlassAccuracy(4)

    def loss_fn(model, batch):
        logits = model(batch[0])
        model.accuracy(logits, batch[1])
        meter.update((loss := F.cross_entropy(logits, batch[1])).item(), len(logits))
        log["calls"] += 1
        total.add_(len(logits))
        return loss

    step = ss.Step(model, optim.SGD(model.parameters()), loss_fn)
    with warnings.catch_warnings(action="error"):
        results = [step(batch) for batch in ss.Loader(points(320), batch_size=16, micro_batches=4)]
    assert model.calls == len(model.log) == log["calls"] == model.accuracy.update_count == 80
    assert meter.count == total == (model.accuracy.tp + model.accuracy.fn).sum() == 320
    assert meter.average == pytest.approx(np.mean([result.loss for result in results]))


def centre_of(steps, folder):
    return train(outside_criterion, steps, folder, allow=["buffer-writes"])[0]


@pytest.mark.filterwarnings("ignore::samestep.PromiseWarning")
def test_a_waived_outside_buffer_is_kept_as_the_models_are(tmp_path):
    agreed_on(2, centre_of, 2, tmp_path)
    assert agreed_on(3, centre_of, 5, tmp_path) == centre_of(5, None)


@pytest.mark.parametrize("waiver", [{"allow": ["pass-state"]}, {"allow": "pass-state"}, {"strict": False}])
def test_a_waived_cause_warns_once(waiver):
    with promise_warnings() as messages:
        train(counter_in_closure, **waiver)
    assert [message.partition(" ")[0] for message in messages] == ["[pass-state]"]


def test_a_waiver_covers_its_own_cause_only():
    with pytest.raises(ss.PromiseError, match=r"allow=\['buffer-writes', 'pass-state'\]") as refused:
        train(counter_in_closure, allow=["buffer-writes"])
    assert refused.value.causes == ("pass-state",)
    with pytest.raises(ValueError, match="Did you mean 'pass-state'"):
        ss.init(allow=["pass_state"])


def test_a_refusal_comes_before_the_update(run):
    model, loss_fn = counter_in_closure()
    step, start = ss.Step(model, optim.SGD(model.parameters(), 0.1), loss_fn), ss.digest(model)
    with pytest.raises(ss.PromiseError):
        step(next(iter(ss.Loader(points(), batch_size=8, micro_batches=2))))
    assert ss.digest(model) == start


def test_a_count_that_steers_late_is_refused_at_the_next_look(run):
    model, calls = mlp(), 0

    def loss_fn(model, batch):
        nonlocal calls
        calls += 1
        return model(batch[0]).square().mean() * (2 if calls > 20 else 1)

    step = ss.Step(model, optim.SGD(model.parameters()), loss_fn)
    with pytest.raises(ss.PromiseError, match="change calls"):
        for batch in ss.Loader(points(), batch_size=8, micro_batches=2).repeat(steps=19):
            step(batch)
    assert step.updates == 17


def collective_in_step_five():
    with ss.init(device="cpu"):
        model = Around(lambda self, x: reduces(self, x) if step.updates == 5 else x)
        step = ss.Step(model, optim.SGD(model.parameters()), classification_loss)
        batches = ss.Loader(points(320), batch_size=8, micro_batches=2).repeat(steps=9)
        return len(list(map(step, batches))), ss.digest(model)


def test_a_collective_may_come_in_any_step():
    assert agreed_on(2, collective_in_step_five) == agreed_on(1, collective_in_step_five)


@pytest.mark.parametrize("own_loop", [False, True])
def test_a_resume_refuses_to_lose_a_teacher(tmp_path, own_loop):
    def with_a_teacher(steps, folder, listed):
        with ss.init(device="cpu"):
            model, teacher = mlp(), mlp()

            def loss_fn(model, batch):
                return F.mse_loss(model(batch[0]), teacher(batch[0]))

            step = ss.Step(model, optim.SGD(model.parameters()), None if own_loop else loss_fn)
            loader = ss.Loader(points(), batch_size=8, micro_batches=2)
            with ss.Checkpoints(tmp_path / folder, step, loader, *[teacher] * listed):
                for batch in loader.repeat(steps=steps):
                    if own_loop:
                        for micro_batch in step.micro_batches(batch):
                            step.backward(loss_fn(model, micro_batch))
                    step.update() if own_loop else step(batch)
                    teacher[0].weight.data.lerp_(model[0].weight.data, 0.1)
        return ss.digest(model)

    with_a_teacher(2, "listed", True)
    assert with_a_teacher(4, "listed", True) == with_a_teacher(4, "whole", True)
    with_a_teacher(2, "not", False)
    with pytest.raises(ss.PromiseError, match=r"lost-state.*teacher, which is not as it was"):
        with_a_teacher(4, "not", False)


def under_ddp(_):
    def train(micro_batches, loss_fn):
        with ss.init(device="cpu"):
            model = mlp()
            step = ss.Step(model, optim.SGD(model.parameters()), loss_fn, reduction="ddp")
            step(next(iter(ss.Loader(points(), batch_size=64, micro_batches=micro_batches))))

    return [
        refusal_of(train, *case)
        for case in [(4, gathered_loss), (2, gathered_loss), (4, classification_loss)]
    ]


def test_ddp_refuses_a_gathered_loss_that_sees_part_of_the_batch():
    partial, *others = agreed_on(2, in_one_job, under_ddp, [""])[""]
    assert "about 32 of the batch's 64 samples" in partial
    assert others == [None, None]


def llama(lengths, steps, folder=None):
    from transformers import LlamaConfig, LlamaForCausalLM

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=32, max_position_embeddings=4, rope_parameters=rope, initializer_range=0.5, **sizes
    )
    with promise_warnings() as messages, ss.init(device="cpu"):
        model = LlamaForCausalLM(config)
        data = [torch.randint(32, (length,)) for length in lengths]
        twin = copy.deepcopy(model)
        step = ss.Step(
            model,
            optim.SGD(model.parameters(), 0.1),
            lambda m, x: ss.Loss(m(x, labels=x).loss * (x.numel() - 1), x.numel() - 1),
        )
        loader = ss.Loader(data, batch_size=4, micro_batches=4, shuffle=False)
        checkpoints = folder and ss.Checkpoints(folder, step, loader)
        losses = [step(batch).loss for batch in loader.repeat(steps=steps)]
        if checkpoints:
            checkpoints.close()
    if len(set(lengths)) == 1:
        assert losses[0] == pytest.approx(
            twin(torch.stack(data), labels=torch.stack(data)).loss.item(), rel=1e-6
        )
    return ss.digest(model), messages


def llamas(steps, folder=None):
    varied = [12, 6, 20, 3, 7, 14, 9, 5, 8, 2, 30, 6, 3, 16, 5, 5, 9, 3, 3, 18]
    return llama([12] * 4, 2), llama(varied, steps, folder)


def test_llama_with_a_dynamic_rotary_embedding(tmp_path):
    alone = llamas(5)
    assert [messages for _, messages in alone] == [[], []]
    llamas(2, tmp_path)
    assert agreed_on(2, llamas, 5, tmp_path) == alone


def test_the_projects_own_models_raise_no_alarm():
    with ss.init(device="cpu"):
        model = Vision()
        step = ss.Step(model, optim.SGD(model.parameters()), classification_loss)
        data = torch.utils.data.TensorDataset(torch.randn(75, 3, 6, 6), torch.randint(4, (75,)))
        for batch in ss.Loader(data, batch_size=35, micro_batches=8).repeat(steps=19):
            step(batch)
    assert step.updates == 19


@pytest.mark.parametrize("use_cache", [None, True, False])
def test_packed_documents_do_not_see_each_other(run, use_cache):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, initializer_range=0.5, **sizes))
    row = {"input_ids": torch.arange(8), "position_ids": torch.arange(8) % 4}
    apart = model(row["input_ids"].view(2, 4)).logits.std().item()

    def loss_fn(model, rows):
        return model(**rows, use_cache=use_cache).logits.std()

    loader = ss.Loader([row], batch_size=1, micro_batches=1)
    assert ss.evaluate(model, loader, lambda *both: {"": loss_fn(*both)})[""] == pytest.approx(apart)
    assert ss.Step(model, optim.SGD(model.parameters()), loss_fn)(next(iter(loader))).loss == pytest.approx(
        apart
    )
    assert not model.model._forward_pre_hooks


def with_an_optimizer_of_its_own(kind):
    with ss.init(device="cpu"):
        model, head, gain = mlp(), nn.Linear(4, 1), nn.Parameter(torch.ones(()))
        step = ss.Step(
            model, optim.SGD(model[0].parameters()), lambda m, b: (gain * head(m(b[0]))).square().mean()
        )
        own = optim.SGD(
            {
                "model.2.weight": model[2].parameters(),
                "head": head.parameters(),
                "gain": [gain],
                "": [torch.zeros(1)],
            }[kind],
            0.1,
        )
        for batch in ss.Loader(points(), batch_size=16, micro_batches=2).repeat(steps=3):
            step(batch)
            own.step()
            own.zero_grad()


def parting(kind):
    return refusal_of(with_an_optimizer_of_its_own, kind)


def test_weights_that_part_between_steps_are_refused():
    found = agreed_on(2, in_one_job, parting, ["model.2.weight", "head", "gain", ""])
    assert found.pop("") is None
    for name, message in found.items():
        assert re.match(rf"\[different-weights\].*{name}", message)


def seeded(seed, steps=3, folder=None):
    with ss.init(device="cpu") as run:
        model = nn.Sequential(nn.Dropout(), mlp())
        if seed is not None:
            ss.seed_everything(seed + run.rank)
        step = ss.Step(model, optim.SGD(model.parameters(), 0.1), classification_loss)
        loader = ss.Loader(points(), batch_size=8, micro_batches=2, shuffle=False)
        with ss.Checkpoints(folder, step, loader) if folder else nullcontext():
            for batch in loader.repeat(steps=steps):
                step(batch)
                ss.seed_everything(batch.step)
        return ss.digest(model)


def test_seed_everything_chooses_the_dropout_of_a_step_that_has_not_begun(tmp_path):
    assert seeded(None) == seeded(0) != seeded(1) != seeded(2)
    agreed_on(2, seeded, 1, 2, tmp_path)
    with pytest.raises((ss.PromiseError, ss.CheckpointError), match="seed"):
        seeded(2, 3, tmp_path)
    assert seeded(1, 3, tmp_path) == seeded(1)
