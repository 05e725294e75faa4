"""`BatchLoss` gives the whole batch's update, with one set of bits."""

import copy
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import samestep as ss
from support.processes import agreed_on, errors_on
from support.warned import refusal_of
from support.workloads import course, points

BACKEND = {"SAMESTEP_EXCHANGE": "backend"}


class Towers(nn.Module):
    def __init__(self, dropout=0.0, width=4, norm=nn.Identity):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(8, 256), norm(256), nn.Dropout(dropout), nn.Linear(256, width))
        self.right = nn.Linear(8, width)
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("queue", torch.zeros(64, width))
        self.register_buffer("keys", torch.tensor(0))


def encode(model, micro_batch):
    inputs, labels = micro_batch
    return {"views": (model.left(inputs), model.right(inputs.flip(1))), "labels": labels}


def contrast(model, outputs):
    left, right = (F.normalize(view.float()) for view in outputs["views"])
    logits = left @ torch.cat([right, model.queue.clone()]).T * model.temperature.exp()
    if model.training:
        model.queue = torch.cat([right.detach(), model.queue])[:64]
        model.keys += len(right)
    loss = F.cross_entropy(logits, torch.arange(len(left))) + 0.01 * model.right.weight.square().sum()
    return loss, {"first label": outputs["labels"][0].float()}


CONTRASTIVE = ss.BatchLoss(encode, contrast)


def beside_a_plain_loop(**options):
    with ss.init(seed=5, device="cpu", strict=True):
        model, data = Towers(), points()
        twin = copy.deepcopy(model)
        step = ss.Step(model, optim.SGD(model.parameters(), 0.5), CONTRASTIVE, clip_norm=0.5, **options)
        optimizer, plan = (
            optim.SGD(twin.parameters(), 0.5),
            ss.Plan(75, batch_size=35, micro_batches=8, seed=5),
        )
        for batch in ss.Loader(data, batch_size=35, micro_batches=8).repeat(steps=6):
            result = step(batch)
            rows = torch.cat([torch.from_numpy(part) for part in plan.indices(batch.step)])
            loss, metrics = contrast(twin, encode(twin, data[rows]))
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            optimizer.step()
            assert (result.loss, result.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
            assert (result.count, result.metrics) == (len(rows), metrics)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=2e-6)
        return int(model.keys)


@pytest.mark.parametrize(("size", "options"), [(1, {}), (3, {"scaler": ss.Scaler()})])
def test_it_is_the_full_batch_update(size, options):
    assert agreed_on(size, beside_a_plain_loop, **options) == 150


SETTINGS = [({}, {}), ({"width": 4096}, {"precision": "bf16"}), ({}, {"recheck_every": 1})]


def train(steps=6, folder=None):
    found = []
    with ss.init(seed=5, device="cpu", strict=True):
        for number, (sizes, options) in enumerate(SETTINGS):
            torch.manual_seed(0)
            model = Towers(0.3, norm=nn.BatchNorm1d, **sizes)
            step = ss.Step(model, optim.AdamW(model.parameters()), CONTRASTIVE, **options)
            loader = ss.Loader(points(), batch_size=35, micro_batches=4)
            checkpoints = folder and ss.Checkpoints(folder / str(number), step, loader)
            digest, results = course(step, loader, steps)
            if checkpoints:
                checkpoints.close()
            found.append((digest, results[-1], ss.evaluate(model, loader, CONTRASTIVE), ss.digest(model)))
    return found


def test_equal_bits_with_dropout_and_a_queue_on_any_processes_and_through_a_resume(tmp_path):
    alone = agreed_on(1, train)
    assert alone[0] == alone[2]
    assert all(digest == after_evaluating for digest, *_, after_evaluating in alone)
    agreed_on(4, train, 2, tmp_path)
    assert agreed_on(3, train, 6, tmp_path, hosts="aab", env=BACKEND) == alone


def passes_and_graphs():
    outputs, most = [], []

    def noting(model, micro_batch):
        hidden = model.left(micro_batch[0])
        outputs.append(weakref.ref(hidden))
        most.append(sum(output() is not None for output in outputs))
        return hidden.square() * 2

    with ss.init(device="cpu"):
        model = Towers()
        step = ss.Step(model, optim.SGD(model.parameters()), ss.BatchLoss(noting, lambda _, z: z.std()))
        course(step, ss.Loader(points(), batch_size=32, micro_batches=4), 1)
    return len(outputs), max(most)


def test_one_graph_at_a_time_and_no_second_pass_for_one_micro_batch():
    assert passes_and_graphs() == (7, 1)
    assert agreed_on(4, passes_and_graphs) == (1, 1)


def test_evaluate_and_the_trainer_see_whole_batches(run):
    model, data = Towers(), points()
    loader = ss.Loader(data, batch_size=50, micro_batches=4, shuffle=False)
    model.eval()
    first, second = (
        contrast(model, encode(model, data[rows]))[0].item() for rows in (slice(50), slice(50, 75))
    )
    found = ss.evaluate(model, loader, CONTRASTIVE)
    assert found["loss"] == pytest.approx((2 * first + second) / 3)
    step = ss.Step(model, optim.SGD(model.parameters()), CONTRASTIVE)
    assert ss.Trainer(step, loader, val_loader=loader, progress=False).evaluate() == found
    assert ss.evaluate(model, loader, ss.BatchLoss(encode, lambda _, o: {"n": len(o["labels"])})) == {
        "n": pytest.approx(125 / 3)
    }


def test_an_overflow_keeps_the_queue_and_names_the_cause(run):
    model, (inputs, labels) = Towers(), points(16).tensors
    inputs[5] = torch.inf
    before = ss.digest(model)
    step = ss.Step(model, optim.SGD(model.parameters()), CONTRASTIVE)
    result = step(next(iter(ss.Loader(TensorDataset(inputs, labels), batch_size=16, micro_batches=4))))
    assert result.skipped
    assert "not finite" in result.reason
    assert ss.digest(model) == before


def digest_with(loss, steps=4, folder=None):
    with ss.init(device="cpu"):
        model = Towers()
        step = ss.Step(model, optim.SGD(model.parameters()), ss.BatchLoss(lambda m, b: m.left(b[0]), loss))
        loader = ss.Loader(points(), batch_size=16, micro_batches=2)
        with ss.Checkpoints(folder, step, loader) if folder else nullcontext():
            return course(step, loader, steps)[0]


def test_a_loss_that_changes_the_model_is_right_or_refused(tmp_path):
    def moves_the_encoder(model, outputs):
        model.left[0].bias.data += 0.1
        return outputs.std()

    def keeps_an_attribute(model, outputs):
        model.centre = (getattr(model, "centre", 0) + outputs.detach().mean(0)) / 2
        return (outputs - model.centre).std()

    def clamps_its_temperature(model, outputs):
        model.temperature.data.clamp_(max=0.5)
        return outputs.std() * model.temperature

    assert "When it ran again" in refusal_of(digest_with, moves_the_encoder)
    digest_with(keeps_an_attribute, 2, tmp_path)
    assert digest_with(keeps_an_attribute, 4, tmp_path) == digest_with(keeps_an_attribute)
    assert refusal_of(digest_with, clamps_its_temperature) is None


def one_step(encode, **options):
    with ss.init(device="cpu"):
        model = Towers()
        step = ss.Step(
            model, optim.SGD(model.parameters()), ss.BatchLoss(encode, lambda _, z: z.sum()), **options
        )
        course(step, ss.Loader(points(), batch_size=7, micro_batches=2), 1)


def ragged(model, micro_batch):
    return model.left(micro_batch[0])[:, : len(micro_batch[0])]


def test_refusals():
    with pytest.raises(ValueError, match=r"row for each sample.*shape \(\)"):
        one_step(lambda m, b: (m.left(b[0]), m.temperature))
    with pytest.raises(TypeError, match="returned a str"):
        one_step(lambda m, b: "text")
    with pytest.raises(ValueError, match="needs the exact reduction"):
        one_step(ragged, reduction="ddp")
    with pytest.raises(TypeError, match=r"loss must be a function of \(model, outputs\)"):
        ss.BatchLoss(encode, nn.MSELoss())
    assert all("pad them to one length" in output for output in errors_on(2, one_step, ragged))


def test_a_collator_that_joins_two_views(run):
    def both_views(samples):
        inputs = torch.stack([inputs for inputs, _ in samples])
        return torch.cat([inputs, -inputs])

    model, data = Towers(), points(16)
    loss = ss.BatchLoss(lambda m, x: m.left(x).chunk(2), lambda _, views: (views[0] @ views[1].T).std())
    expected = torch.autograd.grad(
        loss.loss(model, loss.encode(model, both_views(data))), list(model.left.parameters())
    )
    step = ss.Step(model, optim.SGD(model.parameters()), loss)
    result = step(next(iter(ss.Loader(data, batch_size=16, micro_batches=4, collate_fn=both_views))))
    assert (result.count, result.grad_norm) == (
        16,
        pytest.approx(nn.utils.get_total_norm(expected).item(), rel=1e-5),
    )
