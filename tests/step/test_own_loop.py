"""A loop over `step.micro_batches` is `step(batch)`, and each slip of habit is right or a clear error."""

import copy
import random
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn, optim

import samestep as ss
from support.processes import agreed_on, errors_on
from support.workloads import WORKLOADS, build, classification_loss, course, mlp, points

SETTINGS = [
    ("vision", {}),
    ("language", {"precision": "bf16"}),
    ("language", {"precision": "fp16"}),
    ("vision", {"recheck_every": 2}),
]


def own_course(step, loader, steps=7):
    results = []
    for batch in loader.repeat(steps=steps):
        for micro_batch in step.micro_batches(batch):
            step.backward(step.loss_fn(step.model, micro_batch))
        results.append(step.update())
    return ss.digest(step.model), [f"{result} {result.fingerprint}" for result in results]


def train(loop):
    with ss.init(seed=5, device="cpu"):
        return [loop(*build(workload, **options)) for workload, options in SETTINGS]


def test_it_has_the_bits_and_results_of_a_call():
    called = agreed_on(1, train, course)
    assert agreed_on(1, train, own_course) == called
    assert agreed_on(3, train, own_course, hosts="aab") == called


def with_a_teacher(steps, folder):
    with ss.init(seed=5, device="cpu"):
        model, teacher = mlp(), nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))
        scaler = ss.Scaler(2.0**20, growth_interval=2)
        step = ss.Step(model, optim.AdamW(model.parameters()), precision="fp16", scaler=scaler)
        loader = ss.Loader(points(), batch_size=32, micro_batches=4)
        total, losses, skipped = 0.0, [], 0
        with ss.Checkpoints(folder, step, loader, every=3) as checkpoints:
            for batch in loader.repeat(steps=steps):
                for x, _ in step.micro_batches(batch):
                    loss = (model(x) - teacher(x) - teacher[0].running_mean[:4]).float().square().mean()
                    step.backward(loss)
                    total += loss.item()
                    losses.append(loss.item())
                skipped += step.update().skipped
                checkpoints.maybe_save()
        return ss.digest(model), ss.digest(teacher), scaler.get_scale(), step.updates


def test_a_scaler_and_an_outside_module_through_a_resume(tmp_path):
    whole = agreed_on(1, with_a_teacher, 12, tmp_path / "whole")
    assert 0 < whole[3] < 12
    agreed_on(2, with_a_teacher, 7, tmp_path / "cut")
    assert agreed_on(3, with_a_teacher, 12, tmp_path / "cut") == whole


def simple(**options):
    model = mlp()
    step = ss.Step(model, optim.SGD(model.parameters(), 0.1, 0.9), **options)
    return step, ss.Loader(points(), batch_size=16, micro_batches=4)


def loss_of(step, micro_batch):
    return classification_loss(step.model, micro_batch)[0]


def loop(step, batch, body=None, after=None):
    for micro_batch in step.micro_batches(batch):
        (body or ss.Step.backward)(step, loss_of(step, micro_batch))
    if after:
        after(step)
    return step.update()


def with_break(step, batch):
    for micro_batch in step.micro_batches(batch):
        step.backward(loss_of(step, micro_batch))
        break
    step.update()


def with_a_held_iterator(step, batch):
    turns = step.micro_batches(batch)
    step.backward(loss_of(step, next(turns)))
    step.update()


def without_update(step, batch):
    for _ in range(2):
        for micro_batch in step.micro_batches(batch):
            step.backward(loss_of(step, micro_batch))


def update_inside(step, batch):
    loop(step, batch, lambda step, loss: (step.backward(loss), step.update()))


def extra_backward(step, loss):
    loss.backward(retain_graph=True)
    step.backward(loss)


def penalty(step):
    step.model[0].weight.square().sum().backward()


SLIPS = {
    "loss.backward()": (
        lambda s, b: loop(s, b, lambda _, loss: loss.backward()),
        r"step.backward\(loss\) for",
    ),
    "both backwards": (lambda s, b: loop(s, b, extra_backward), "A backward other than"),
    "a late backward": (lambda s, b: loop(s, b, after=penalty), "A backward other than"),
    "two backwards": (lambda s, b: loop(s, b, lambda _, x: [s.backward(x), s.backward(x)]), "twice"),
    "break": (with_break, "break"),
    "a held iterator": (with_a_held_iterator, "before the loop"),
    "no update": (without_update, "never reached step.update"),
    "update inside": (update_inside, "before the loop"),
    "update alone": (lambda s, b: s.update(), "no step to end"),
    "backward alone": (lambda s, b: s.backward(loss_of(s, next(iter(b)))), "outside a loop"),
    "a call": (lambda s, b: s(b), "no loss_fn"),
}
AFTER_THE_LOOP = {
    "optimizer.step()": (lambda step: step.optimizer.step(), r"optimizer\.step"),
    "clipping": (lambda step: nn.utils.clip_grad_norm_(step.model.parameters(), 1), "clip_norm"),
}


def right_digest():
    with ss.init(seed=1, device="cpu"):
        step, loader = simple()
        for batch in loader.repeat(steps=6):
            loop(step, batch)
        return ss.digest(step.model)


@pytest.mark.parametrize("at", [0, 5], ids=["first step", "later"])
@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_an_error_that_leaves_no_trace(name, at):
    expected = right_digest()
    with ss.init(seed=1, device="cpu"):
        step, loader = simple()
        for batch in loader.repeat(steps=6):
            if batch.step == at:
                state = random.getstate()
                with pytest.raises((RuntimeError, TypeError), match=SLIPS[name][1]):
                    SLIPS[name][0](step, batch)
                assert random.getstate() == state
                if name == "a late backward" and at == 0:  # It was stopped before it did anything.
                    step.update()
                    continue
            loop(step, batch)
        assert ss.digest(step.model) == expected


@pytest.mark.parametrize("name", AFTER_THE_LOOP)
def test_using_gradients_after_the_loop_is_an_error(run, name):
    step, loader = simple()
    with pytest.raises(RuntimeError, match=AFTER_THE_LOOP[name][1]):
        loop(step, next(iter(loader)), after=AFTER_THE_LOOP[name][0])


@pytest.mark.parametrize("set_to_none", [True, False])
def test_harmless_habits_change_nothing(set_to_none):
    expected = right_digest()
    with ss.init(seed=1, device="cpu"):
        step, loader = simple()
        for batch in loader.repeat(steps=6):
            for number, micro_batch in enumerate(step.micro_batches(batch)):
                step.optimizer.zero_grad(set_to_none)
                step.backward(loss_of(step, micro_batch))
                if number == len(batch) - 1:
                    break
            step.update()
            step.optimizer.step()
        assert ss.digest(step.model) == expected
        loop(step, next(iter(loader)), after=lambda step: step.optimizer.zero_grad(set_to_none))


def leave_some_out():
    with ss.init(device="cpu"):
        model = nn.Linear(1, 1, bias=False)
        step = ss.Step(model, optim.SGD(model.parameters()))
        for x in step.micro_batches(
            next(iter(ss.Loader(torch.arange(4.0)[:, None], batch_size=4, micro_batches=4)))
        ):
            step.backward(ss.Loss(0, 0) if x == 3 else model(x).mean())
        result = step.update()
        return result.count, result.grad_norm


def test_a_micro_batch_can_be_left_out():
    assert agreed_on(2, leave_some_out) == (3, pytest.approx(1))


def slip_on_one_process(name):
    with ss.init(device="cpu", timeout=60) as run:
        step, loader = simple()
        for batch in loader:
            (SLIPS[name][0] if run.rank == 1 and batch.step == 1 else loop)(step, batch)


def test_a_slip_on_one_process_ends_them_all():
    outputs = errors_on(2, slip_on_one_process, "break", env={"SAMESTEP_EXCHANGE": "backend"})
    assert "break" in outputs[1]
    assert "rank 1" in outputs[0].lower()


def test_the_body_runs_under_autocast_and_the_rest_does_not(run):
    step, loader = simple(precision="bf16")
    seen = []
    step.model[0].weight.register_hook(lambda _: seen.append(torch.is_autocast_enabled("cpu")))
    for own_autocast in (False, True):
        for micro_batch in step.micro_batches(next(iter(loader))):
            with torch.autocast("cpu") if own_autocast else nullcontext():
                assert step.model(micro_batch[0]).dtype == torch.bfloat16
                step.backward(loss_of(step, micro_batch))
        assert not torch.is_autocast_enabled("cpu")
        step.update()
    assert seen == [False] * 8


def test_what_the_body_writes_after_backward_is_kept(run):
    step, loader = simple()
    step.model.register_buffer("steps", torch.zeros(()))
    for batch in loader.repeat(steps=6):
        for micro_batch in step.micro_batches(batch):
            step.backward(loss_of(step, micro_batch))
            step.model.steps += 1
        step.update()
    assert step.model.steps == 6


def test_state_in_the_loops_variables_is_refused(run):
    step, loader = simple()
    centre = torch.zeros(4)
    with pytest.raises(ss.PromiseError, match="Passes change centre,"):
        for batch in loader.repeat(steps=2):
            for x, _ in step.micro_batches(batch):
                outputs = step.model(x)
                centre = (centre + outputs.detach().mean(0)) / 2
                step.backward((outputs - centre).square().mean())
            step.update()


def test_a_loop_may_pair_a_second_loaders_micro_batches_by_hand(run):
    def by_iterator(step, first, second):
        others = iter(second)
        for micro_batch in step.micro_batches(first):
            step.backward(loss_of(step, micro_batch) + loss_of(step, next(others)))

    def by_index(step, first, second):
        others, at = list(second), 0
        for micro_batch in step.micro_batches(first):
            step.backward(loss_of(step, micro_batch) + loss_of(step, others[at]))
            at += 1  # noqa: SIM113

    def by_zip(step, first, second):
        for micro_batch, other in zip(step.micro_batches(first), second, strict=True):
            step.backward(loss_of(step, micro_batch) + loss_of(step, other))

    digests = set()
    for pair in (by_iterator, by_index, by_zip):
        torch.manual_seed(0)
        step, _ = simple()
        loaders = (ss.Loader(points(), batch_size=16, micro_batches=4, seed=seed) for seed in (1, 2))
        for batches in zip(*(loader.repeat(steps=19) for loader in loaders), strict=True):
            pair(step, *batches)
            step.update()
        digests.add(ss.digest(step.model))
    assert len(digests) == 1


def test_a_rerun_leaves_the_loops_variables_as_they_were(run):
    step, loader = simple()
    turns, losses, expected = 0, [], []
    for batch in loader.repeat(steps=19):
        noise = torch.randn(8, dtype=torch.float64)
        for x, _ in step.micro_batches(batch):
            noise = noise.float()
            loss = step.model(x + noise).square().mean()
            step.backward(loss)
            turns += 1
            losses.append(loss.item())
        assert loss.item() == losses[-1]
        step.update()
        expected += [None] * len(batch)
    assert turns == len(losses) == len(expected)


def test_an_iterator_around_the_loop_sees_each_micro_batch_once(run):
    step, loader = simple()
    for batch in loader.repeat(steps=2):
        weights = [1.0] * len(batch)
        for number, micro_batch in enumerate(step.micro_batches(batch)):
            step.backward(weights[number] * loss_of(step, micro_batch))
        step.update()
        assert len([step.backward(loss_of(step, each)) for each in step.micro_batches(batch)]) == 4
        step.update()


def test_the_scripts_own_locals_stay_as_they_were(run):
    def train(rate, steps):
        config = locals()
        step, loader = simple()
        for batch in loader.repeat(steps=steps):
            for micro_batch in step.micro_batches(batch):
                step.backward(rate * loss_of(step, micro_batch))
            step.update()
        return config

    assert train(0.5, 3) == {"rate": 0.5, "steps": 3}


def test_what_needs_a_loss_fn_says_so(run):
    step, loader = simple()
    with pytest.raises(TypeError, match="needs a loss_fn"):
        ss.Trainer(step, loader)
    with pytest.raises(ValueError, match="cannot serve a loop"):
        simple(reduction="ddp")
    with pytest.raises(ValueError, match="cannot serve a loop"):
        simple(reduction="ddp", loss_fn=WORKLOADS["mlp"][2])[0].micro_batches(next(iter(loader)))


def test_a_watched_step_keeps_no_large_tensor_of_the_loop_alive(run):
    step, loader = simple()
    outputs = []
    for x, _ in step.micro_batches(next(iter(loader))):
        hidden = step.model(x).repeat(1, 2**15)
        outputs.append(weakref.ref(hidden))
        step.backward(hidden.mean())
    step.update()
    del hidden
    assert [output() for output in outputs] == [None] * 4


def gan(steps, folder):
    with ss.init(device="cpu"):
        artist, critic = nn.Linear(8, 8), mlp()
        first, second = (ss.Step(model, optim.SGD(model.parameters(), 0.1)) for model in (critic, artist))
        loader = ss.Loader(points(), batch_size=16, micro_batches=2)
        with ss.Checkpoints(folder, first, second, loader):
            for batch in loader.repeat(steps=steps):
                for step, sign in ((first, 1), (second, -1)):
                    for x, _ in step.micro_batches(batch):
                        step.backward(sign * critic(artist(x)).tanh().mean())
                    step.update()
        return ss.digest(artist), ss.digest(critic)


def test_two_steps_resume_without_an_alarm(tmp_path):
    gan(2, tmp_path / "cut")
    assert agreed_on(2, gan, 5, tmp_path / "cut") == gan(5, tmp_path / "whole")


def gan_with_late_updates(late):
    with ss.init(device="cpu") as run:
        artist, critic, drawn = nn.Linear(8, 8), mlp(), []
        steps = [ss.Step(model, optim.SGD(model.parameters(), 0.1)) for model in (critic, artist)]
        twins = copy.deepcopy((critic, artist))
        for batch in ss.Loader(points(), batch_size=16, micro_batches=2).repeat(steps=1 if late else 6):
            for step, sign in zip(steps, (1, -1), strict=True):
                for x, _ in step.micro_batches(batch):
                    drawn.append((sign, noise := torch.randn_like(x)))
                    step.backward(sign * critic(artist(noise)).tanh().mean())
                run.barrier()
            for step in steps:
                step.update()
        if late:
            assert len({noise.sum().item() for _, noise in drawn}) == 4
            for twin, model, own in zip(twins, (critic, artist), (1, -1), strict=True):
                loss = (
                    own * twins[0](twins[1](torch.cat([n for sign, n in drawn if sign == own]))).tanh().mean()
                )
                gradients = torch.autograd.grad(loss, list(twin.parameters()))
                for then, now, gradient in zip(twin.parameters(), model.parameters(), gradients, strict=True):
                    torch.testing.assert_close(now, then - 0.1 * gradient)
        return ss.digest(artist), ss.digest(critic)


def test_both_loops_and_then_both_updates():
    gan_with_late_updates(True)
    assert agreed_on(2, gan_with_late_updates, False) == gan_with_late_updates(False)
