"""What a pass keeps outside the rules is either made right, or named in the first steps."""

import copy
import random
from functools import cache

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn, optim
from torch.distributed import all_reduce
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import samestep as ss
from support.processes import agreed_on, errors_on, run_on
from support.warned import promise_warnings
from support.workloads import Language, Vision, classification_loss, mlp, points, sentences, token_loss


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
    return x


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


def hidden_criterion():
    criteria = {(1, 2): Centred()}  # No path leads through such a key.
    return mlp(), lambda model, batch: criteria[1, 2](model(batch[0]))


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


def weighted_labels(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], weight=torch.tensor([1.0, 9, 1, 1]))


def masked_mean(model, batch):
    outputs, mask = model(batch[0]).square(), batch[0][:, :4] > 0
    return (outputs * mask).sum() / mask.sum() + 0.1 * outputs.mean()


QUEUE = {"queue": torch.zeros(320, 8), "at": torch.tensor(0)}
# Each with the words of its one warning.
NAMED = {
    "counter": (plain(warm_up, calls=0), "model.calls carries state"),
    "parameter": (plain(sets_a_parameter), "changes the parameter model.net.0.bias"),
    "queue": (plain(enqueue, QUEUE), "buffer model.queue.*BatchLoss"),
    "unsaved queue": (plain(enqueue, QUEUE, False), "buffer model.queue"),
    "sample count": (plain(counts_samples, {"seen": torch.tensor(0)}), "buffer model.seen"),
    "torch generator": (
        lambda: (
            Around(lambda s, x: x + torch.rand((), generator=s.g), g=torch.Generator()),
            classification_loss,
        ),
        "generator of its own, model.g,",
    ),
    "python generator": (plain(lambda s, x: x * s.rng.random(), rng=random.Random(0)), "model.rng"),
    "closure's generator": (generator_in_closure, "generator of its own, rng,"),
    "unseeded generator": (
        plain(lambda _, x: x * np.random.default_rng().random()),
        r"unseeded np.random.default_rng\(\)",
    ),
    "late module": (plain(builds_late), "builds the module model.projection"),
    "system seed": (plain(reseeds), r"torch.seed\(\)"),
    "all-reduce": (plain(reduces), r"collective at .*test_hidden_state_in_passes.py:\d+, in reduces"),
    "all-gather": (lambda: (mlp(), gathered_loss), "collective at .* in gathered_loss"),
    "centre": (outside_criterion, "buffer criterion.centre"),
    "unreachable centre": (hidden_criterion, "a Centred.centre"),
    "teacher's weights": (teacher_moved_in_the_loss, "parameter teacher.0.bias"),
    "own backward": (lambda: (mlp(), own_backward), "backward of its own"),
    "class weights": (lambda: (mlp(), weighted_labels), r"Loss\(loss \* count, count\)"),
    "masked mean": (lambda: (mlp(), masked_mean), "mean over tokens"),
    "first batch sets": (plain(first_batch_sets, scale=None), "model.scale, which holds other values"),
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


RIGHT = {
    "lazy mask": plain(lazy_mask, mask=None),
    "cache in a buffer": plain(cache_in_a_buffer, {"table": torch.zeros(0)}, False, length=0),
    "tallies": plain(tallies, calls=0, log=[]),
    "teacher's statistics": teacher_with_statistics,
    "scripted teacher": scripted_teacher,
    "spectral norm": lambda: (nn.utils.spectral_norm(nn.Linear(8, 4)), classification_loss),
    "weight norm": lambda: (nn.utils.weight_norm(nn.Linear(8, 4)), classification_loss),
    "seeded for each pass": plain(
        lambda s, x: x * (s.rng.seed(x.sum().item()) or s.rng.random()), rng=random.Random()
    ),
    "sum over a constant": lambda: (
        mlp(),
        lambda model, batch: model(batch[0]).square().sum() / len(batch[0]),
    ),
}


def train(make, steps=5, folder=None, **options):
    with promise_warnings() as messages, ss.init(seed=1, device="cpu", **options):
        model, loss_fn = make()
        step = ss.Step(model, optim.SGD(model.parameters(), 0.05), loss_fn)
        loader = ss.Loader(points(320), batch_size=16, micro_batches=4)
        checkpoints = folder and ss.Checkpoints(folder, step, loader)
        for batch in loader.repeat(steps=steps):
            step(batch)
        if checkpoints:
            checkpoints.close()
    return ss.digest(model), getattr(model, "report", tuple)(), messages


def in_one_job(function, cases, *arguments):
    dist.init_process_group("gloo")
    return {name: function(name, *arguments) for name in cases}


def named(name):
    return train(NAMED[name][0], steps=3)[2]


@cache
def messages_on(size):
    return run_on(size, in_one_job, named, list(NAMED))


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", NAMED)
def test_it_is_named_once_within_three_steps(name, size):
    first, *others = (found[name] for found in messages_on(size))
    if (name, size) == ("first batch sets", 1):
        assert first == []  # One process has nothing to differ from, until it resumes.
        return
    assert len(first) == 1, first
    with pytest.raises(ss.PromiseWarning, match=NAMED[name][1]):
        raise ss.PromiseWarning(first[0])
    assert not any(others)


def right(name, steps=5, folder=None):
    return train(RIGHT[name], steps, folder and folder / name)


def test_what_can_be_right_is_right_and_quiet(tmp_path):
    alone = run_on(1, in_one_job, right, list(RIGHT))[0]
    assert {name: found[2] for name, found in alone.items() if found[2]} == {}
    assert alone["teacher's statistics"][1][1] == 5
    assert agreed_on(3, in_one_job, right, list(RIGHT)) == alone
    run_on(2, in_one_job, right, list(RIGHT), 2, tmp_path)
    assert agreed_on(4, in_one_job, right, list(RIGHT), 5, tmp_path) == alone


def centre_of(steps, folder):
    return train(outside_criterion, steps, folder)[0]


def test_an_outside_buffer_is_kept_as_the_models_are(tmp_path):
    agreed_on(2, centre_of, 2, tmp_path)
    assert agreed_on(3, centre_of, 5, tmp_path) == train(outside_criterion)[0]


def test_tallies_count_every_pass_and_no_more(run):
    model, loss_fn = RIGHT["tallies"]()
    step = ss.Step(model, optim.SGD(model.parameters()), loss_fn)
    for batch in ss.Loader(points(96), batch_size=16, micro_batches=4):
        step(batch)
    assert model.calls == len(model.log) == 24


def test_a_checkpointed_loss_is_not_run_again_to_look_at_it(run):
    model, calls = mlp(), []

    def loss(inputs, labels):
        calls.append(1)
        return 2 * F.cross_entropy(model(inputs), labels)

    step = ss.Step(
        model, optim.SGD(model.parameters()), lambda _, batch: checkpoint(loss, *batch, use_reentrant=False)
    )
    step(next(iter(ss.Loader(points(), batch_size=8, micro_batches=2))))
    assert len(calls) == 4


def test_state_that_starts_late_is_found_at_the_next_look():
    def late(self, x):
        return warm_up(self, x) if self.is_late[0] else x

    with promise_warnings() as messages, ss.init(device="cpu"):
        model = Around(late, calls=0, is_late=[False])
        step = ss.Step(model, optim.SGD(model.parameters()), classification_loss)
        for batch in ss.Loader(points(), batch_size=8, micro_batches=2).repeat(steps=19):
            model.is_late[0] = batch.step > 8
            step(batch)
    assert len(messages) == 1


def test_a_resume_names_what_it_could_not_restore(tmp_path):
    make = NAMED["first batch sets"][0]
    assert train(make, 2, tmp_path / "scale")[2] == []
    (message,) = train(make, 5, tmp_path / "scale")[2]
    assert "model.scale, which is not as it was" in message

    def with_a_teacher(steps, folder, listed):
        with promise_warnings() as messages, ss.init(device="cpu"):
            model, teacher = mlp(), mlp()
            step = ss.Step(
                model, optim.SGD(model.parameters()), lambda m, b: F.mse_loss(m(b[0]), teacher(b[0]))
            )
            loader = ss.Loader(points(), batch_size=8, micro_batches=2)
            with ss.Checkpoints(tmp_path / folder, step, loader, *[teacher] * listed):
                for batch in loader.repeat(steps=steps):
                    step(batch)
                    teacher[0].weight.data.lerp_(model[0].weight.data, 0.1)
        return messages

    assert with_a_teacher(2, "listed", True) == with_a_teacher(4, "listed", True) == []
    assert with_a_teacher(2, "not", False) == []
    (message,) = with_a_teacher(4, "not", False)
    assert "teacher, which is not as it was" in message


def strictly(name):
    train(NAMED[name][0], strict=True)


@pytest.mark.parametrize("name", ["counter", "all-reduce"])
def test_strict_makes_it_an_error_on_every_process(name):
    assert all("PromiseWarning: " in output for output in errors_on(3, strictly, name))


def test_a_token_mean_is_named_and_its_loss_is_not():
    def mean(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), label_smoothing=0.1)

    def messages_of(loss_fn):
        with promise_warnings() as messages, ss.init(device="cpu"):
            model, data = Language(), sentences()
            data.tensors[1][:, 0] = 1
            step = ss.Step(model, optim.SGD(model.parameters()), loss_fn)
            step(next(iter(ss.Loader(data, batch_size=16, micro_batches=4))))
        return messages

    assert len(messages_of(mean)) == 1
    assert messages_of(token_loss) == []


def under_ddp(micro_batches):
    with promise_warnings() as messages, ss.init(device="cpu"):
        model = mlp()
        step = ss.Step(model, optim.SGD(model.parameters()), gathered_loss, reduction="ddp")
        step(next(iter(ss.Loader(points(), batch_size=64, micro_batches=micro_batches))))
    return messages


def test_ddp_says_how_much_of_the_batch_a_gathered_loss_sees():
    assert "about 32 of the batch's 64 samples" in run_on(2, under_ddp, 4)[0][0]
    assert run_on(2, under_ddp, 2)[0] == []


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
    with ss.init(device="cpu", strict=True):
        model = Vision()
        step = ss.Step(model, optim.SGD(model.parameters()), classification_loss)
        data = torch.utils.data.TensorDataset(torch.randn(75, 3, 6, 6), torch.randint(4, (75,)))
        for batch in ss.Loader(data, batch_size=35, micro_batches=8).repeat(steps=19):
            step(batch)
    assert step.updates == 19


@pytest.mark.parametrize("use_cache", [None, False])
def test_packed_documents_that_see_each_other_are_named(use_cache):
    from transformers import LlamaConfig, LlamaForCausalLM

    with promise_warnings() as messages, ss.init(device="cpu"):
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=32,
                hidden_size=16,
                intermediate_size=16,
                num_hidden_layers=1,
                num_attention_heads=2,
            )
        )
        row = {"input_ids": torch.arange(8), "position_ids": torch.arange(8) % 4}
        step = ss.Step(
            model, optim.SGD(model.parameters()), lambda m, b: m(**b, use_cache=use_cache).logits.std()
        )
        step(next(iter(ss.Loader([row] * 2, batch_size=2, micro_batches=1))))
    packed = model(row["input_ids"][None], position_ids=row["position_ids"][None], use_cache=use_cache)
    sees_across = not torch.allclose(
        packed.logits[:, 4:], model(row["input_ids"][None, 4:]).logits, atol=1e-5
    )
    assert len(messages) == sees_across == (use_cache is None)


def with_an_optimizer_of_its_own(kind):
    with promise_warnings() as messages, ss.init(device="cpu"):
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
    return messages


def test_weights_that_part_between_steps_are_named():
    found = run_on(2, in_one_job, with_an_optimizer_of_its_own, ["model.2.weight", "head", "gain", ""])[0]
    assert found.pop("") == []
    for name, (message,) in found.items():
        assert name in message
