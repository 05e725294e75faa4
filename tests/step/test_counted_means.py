"""A mean over counted tokens or labels is the whole batch's, or is refused."""

import copy
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import samestep as ss
from support.processes import agreed_on
from support.warned import refusal_of

CLASSES, LENGTH, SAMPLES = 5, 6, 10


def data(even=False):
    """Three batches. Some micro-batches have no label at all, unless all samples have as many."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3 * SAMPLES, LENGTH, 8, generator=generator)
    labels = torch.randint(CLASSES, (3 * SAMPLES, LENGTH), generator=generator)
    lengths = torch.randint(1, LENGTH + 1, (3 * SAMPLES, 1), generator=generator)
    lengths[SAMPLES : SAMPLES + 3] = lengths[-2:] = 0
    return TensorDataset(inputs, labels.masked_fill(torch.arange(LENGTH) >= (4 if even else lengths), -100))


def tokens(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def masked(logits, labels):
    return (logits.square().sum(-1) * (labels >= 0)).sum()


def guarded(logits, labels, _):
    return tokens(logits, labels) if (labels >= 0).any() else logits.sum() * 0


def penalties(weight):
    anchor = torch.ones_like(weight)
    near = (
        (anchor * (weight - anchor).square()).sum() / 2
        + F.l1_loss(weight, anchor)
        + F.mse_loss(weight, anchor)
    )
    return (
        near + (weight @ weight.T).square().mean() + weight.sigmoid().mean() + (0.5 * weight * weight).sum()
    )


def each_sample(logits, labels, _):
    return sum(F.cross_entropy(*pair) for pair in zip(logits, labels.clamp(min=0), strict=True)) / len(logits)


def each_row(logits, labels, _):
    return ((logits.square().sum(-1) * (labels >= 0)).sum(1) / (labels >= 0).sum(1).clamp(min=1)).mean()


WEIGHTS = torch.tensor([1.0, 9, 1, 3, 0.5])
LOSSES = {
    "ignored labels": lambda z, y, _: tokens(z, y),
    "pixels": lambda z, y, _: F.cross_entropy(z.transpose(1, 2), y),
    "label smoothing": lambda z, y, _: tokens(z, y, label_smoothing=0.1),
    "class weights": lambda z, y, _: F.cross_entropy(z[:, 0], y[:, 0].clamp(min=0), weight=WEIGHTS),
    "scaled": lambda z, y, _: 2 * tokens(z, y).float() / 3,
    "two heads": lambda z, y, _: tokens(z, y) + 0.3 * tokens(z.tanh(), y),
    "a penalty": lambda z, y, m: tokens(z, y) + 0.1 * sum(p.square().sum() for p in m.parameters()),
    "sum over a count": lambda z, y, _: masked(z, y) / (y >= 0).sum(),
    "sum over a clamped count": lambda z, y, _: masked(z, y) / (y >= 0).sum().clamp(min=1),
    "sum over a number": lambda z, y, _: tokens(z, y, reduction="sum") / max(1, int((y >= 0).sum())),
    "chosen rows": lambda z, y, _: F.mse_loss(z[y >= 0], torch.ones_like(z[y >= 0]).detach()),
    "chosen losses": lambda z, y, _: tokens(z, y, reduction="none")[y.flatten() >= 0].mean(),
    "checkpointed": lambda z, y, _: checkpoint(tokens, z, y, use_reentrant=False),
    "more penalties": lambda z, y, m: tokens(z, y) + 0.1 * penalties(m[0].weight),
    "no NaN": lambda z, y, _: torch.nan_to_num(tokens(z, y)),
    "where any": lambda z, y, _: torch.where((y >= 0).any(), tokens(z, y), 0.0),
    "a learnt weight": lambda z, y, m: tokens(z, y) * (-2 * m[1].bias[0]).exp() + m[1].bias[0],
    "a term that is off": lambda z, y, _: tokens(z, y) + 0.0 * z.sum() + 0 * z.square().mean(),
    "mean over a mask's mean": lambda z, y, _: (
        (z[..., 0].square() * (y >= 0)).mean() / (y >= 0).float().mean()
    ),
    "a guard": guarded,
    # These are means over samples, which only look alike.
    "sum over samples": lambda z, y, _: masked(z, y) / len(z),
    "sum over a constant": lambda z, *_: (z.mean(0) * WEIGHTS).sum() / 10,
    "each sample's own mean": each_sample,
    "each row's own mean": each_row,
}
MIXED = {
    "tokens and samples": lambda z, y, _: tokens(z, y) + z.square().mean(),
    "a function of the mean": lambda z, y, _: tokens(z, y).exp(),
    "a weight times data": lambda z, y, m: tokens(z, y) + (next(m.parameters())[0, 0] * z.detach()).mean(),
    "two counts": lambda z, y, _: tokens(z, y) + tokens(z[:, :2], y[:, :2]),
    "a weight for each pass": lambda z, y, _: tokens(z, y) * z.detach().std(),
}


def train(loss, samples, steps=3, folder=None, **options):
    with ss.init(seed=1, device="cpu"):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, CLASSES))
        twin = copy.deepcopy(model)
        if options.pop("shard", False):
            ss.shard(model := Stack(model), blocks=nn.Linear)
        optimizer = optim.SGD(model.parameters(), 0.1)
        step = ss.Step(model, optimizer, lambda m, batch: loss(m(batch[0]), batch[1], m), **options)
        loader = ss.Loader(samples, batch_size=SAMPLES, micro_batches=4, shuffle=False)
        checkpoints = folder and ss.Checkpoints(folder, step, loader)
        results = [step(batch) for batch in loader.repeat(steps=steps)]
        if checkpoints:
            checkpoints.close()
        weights = [value.clone() for value in step.state_dict()["model"].values()]
    return weights, results, twin


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, inputs):
        return self.layers(inputs)


def plain_loop(loss, model, samples):
    optimizer, losses = optim.SGD(model.parameters(), 0.1), []
    for inputs, labels in torch.utils.data.DataLoader(samples, SAMPLES):
        optimizer.zero_grad()
        losses.append(value := loss(model(inputs), labels, model))
        value.backward()
        optimizer.step()
    return list(model.state_dict().values()), [value.item() for value in losses]


@pytest.mark.parametrize("name", LOSSES)
def test_it_is_a_plain_loops(name):
    weights, results, twin = train(LOSSES[name], data())
    expected, losses = plain_loop(LOSSES[name], twin, data())
    torch.testing.assert_close(weights, expected)
    assert [result.loss for result in results] == pytest.approx(losses, rel=1e-5)


def test_the_result_counts_tokens():
    counts = [(labels >= 0).sum().item() for labels in data().tensors[1].split(SAMPLES)]
    assert [result.count for result in train(LOSSES["ignored labels"], data())[1]] == counts


def test_in_fp16_a_weight_in_tokens_does_not_overflow():
    options = {"precision": "fp16", "scaler": ss.Scaler(2.0**13)}
    weights, results, twin = train(LOSSES["ignored labels"], data(), **options)
    assert not any(result.skipped for result in results)
    torch.testing.assert_close(
        weights, plain_loop(LOSSES["ignored labels"], twin, data())[0], atol=1e-3, rtol=0
    )


def hidden(loss):
    """The same gradient, from a graph that shows no count."""
    return lambda *arguments: loss(*arguments)[None][0]


@pytest.mark.parametrize("name", ["ignored labels", "sum over a count", "tokens and samples"])
def test_with_as_many_for_each_sample_the_bits_are_those_of_weights_by_samples(name):
    loss = (LOSSES | MIXED)[name]
    found, expected = (train(each, data(even=True))[0] for each in (loss, hidden(loss)))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def bits(loss, *arguments, **options):
    return [weights.tolist() for weights in train(loss, data(), *arguments, **options)[0]]


def everything(steps, folder):
    dist.init_process_group("gloo")
    found = {name: bits(loss, steps, folder and folder / name) for name, loss in LOSSES.items()}
    found["sharded"] = bits(LOSSES["ignored labels"], shard=True)
    found["rechecked"] = bits(LOSSES["ignored labels"], recheck_every=1)
    found["ddp"] = train(LOSSES["ignored labels"], data(), reduction="ddp")[0][0].tolist()
    return found, {name: refusal_of(bits, loss) for name, loss in MIXED.items()}


@cache
def alone():
    return agreed_on(1, everything, 3, None)


def test_bits_on_any_number_of_processes_and_after_a_resume(tmp_path):
    for name, loss in LOSSES.items():
        bits(loss, 1, tmp_path / name)
    (found, refusals), expected = agreed_on(3, everything, 3, tmp_path), dict(alone()[0])
    torch.testing.assert_close(found.pop("ddp"), expected["ignored labels"][0], atol=1e-6, rtol=0)
    del expected["ddp"]
    assert (found, refusals) == (expected, alone()[1])
    assert found["sharded"] == found["rechecked"] == found["ignored labels"]


@pytest.mark.parametrize("name", MIXED)
def test_what_no_weight_makes_right_is_refused(name):
    assert alone()[1][name].startswith("[mixed-means]")
    assert "BatchLoss" in alone()[1][name]


def test_the_way_out_for_mixed_means_is_exact():
    def encode(model, batch):
        logits = model(batch[0])
        totals = F.cross_entropy(logits.transpose(1, 2), batch[1], reduction="none").sum(1)
        return totals, (batch[1] >= 0).sum(1), logits.square().mean((1, 2))

    with ss.init(device="cpu"):
        twin = copy.deepcopy(model := nn.Linear(8, CLASSES))
        whole = ss.BatchLoss(encode, lambda _, parts: parts[0].sum() / parts[1].sum() + parts[2].mean())
        step = ss.Step(model, optim.SGD(model.parameters(), 0.1), whole)
        for batch in ss.Loader(data(), batch_size=SAMPLES, micro_batches=4, shuffle=False):
            step(batch)
    expected, _ = plain_loop(MIXED["tokens and samples"], twin, data())
    torch.testing.assert_close(list(model.state_dict().values()), expected)


def two_logits():
    with ss.init(device="cpu"):
        model = nn.ParameterList([torch.zeros(2)])
        labels = torch.tensor([[0, 0, 0, 0], [-100, -100, -100, 1]])
        step = ss.Step(model, optim.SGD(model.parameters(), 1))
        for row in step.micro_batches(next(iter(ss.Loader(labels, batch_size=2, micro_batches=2)))):
            step.backward(F.cross_entropy(model[0].expand(4, 2), row[0]))
        step.update()
        return (-model[0]).tolist()


def test_two_logits_in_an_own_loop():
    assert agreed_on(2, two_logits) == two_logits() == pytest.approx([-0.3, 0.3])


def test_gpt2s_own_loss(run):
    from transformers import GPT2Config, GPT2LMHeadModel

    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=CLASSES, n_embd=8, n_layer=1, n_head=2, initializer_range=0.5, **dropout)
    )
    twin, labels = copy.deepcopy(model), data().tensors[1][:SAMPLES]
    step = ss.Step(model, optim.SGD(model.parameters(), 1), lambda m, y: m(y.clamp(min=0), labels=y).loss)
    result = step(next(iter(ss.Loader(labels, batch_size=SAMPLES, micro_batches=4))))
    (loss := twin(labels.clamp(min=0), labels=labels).loss).backward()
    assert result.loss == pytest.approx(loss.item())
    torch.testing.assert_close(list(model.parameters()), [p - p.grad for p in twin.parameters()])


def test_a_count_inside_compiled_code_is_refused_where_it_is_uneven():
    compiled = torch.compile(LOSSES["ignored labels"], backend="aot_eager")
    assert refusal_of(train, compiled, data(even=True)) is None
    assert "outside the compiled code" in refusal_of(train, compiled, data())
