"""Other loops than the usual one: each has the same weights on any number of processes, or is refused."""

import os
import pickle
import signal
from itertools import chain

import pytest
import torch
from accelerate.utils import DeepSpeedPlugin, ProjectConfiguration
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

import samestep as ss
from support.accelerate_cases import Average, distance, network, samples, start, usual_loop, weights
from support.processes import outcomes_on, run_on, samestep


def build(*, count=1, random=True, data=None, scale=None, **options):
    accelerator = start(**options)
    if scale:  # As mixed_precision="fp16" sets it up on a GPU.
        accelerator.scaler, accelerator.native_amp = (
            torch.amp.GradScaler("cpu", scale, growth_interval=2),
            True,
        )
        accelerator.state._mixed_precision = "fp16"
    models = [network(random=random) for _ in range(count)]
    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in models]
    loader = DataLoader(samples(40), 4, shuffle=random) if data is None else data
    *prepared, loader = accelerator.prepare(*models, *optimizers, loader)
    return accelerator, prepared[:count], prepared[count:], loader


def update(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def two_models_one_loss(**options):
    accelerator, (first, second), optimizers, loader = build(count=2, **options)
    for x, _ in loader:
        with accelerator.accumulate(first, second):
            accelerator.backward(functional.mse_loss(second(first(x)), x))
            if accelerator.sync_gradients:
                accelerator.clip_grad_value_(first.parameters(), 0.01)
                torch.nn.utils.clip_grad_norm_(second.parameters(), 0.1)
            update(*optimizers)
    return first, second


def a_backward_for_each_model(random=True, **options):
    accelerator, models, optimizers, loader = build(count=2, random=False, **options)
    for x, _ in loader:
        with accelerator.accumulate(*models):
            for model, optimizer in zip(models, optimizers, strict=True):
                noise = torch.randn_like(x) if random else 0
                accelerator.backward(functional.mse_loss(model(x + noise), x))
                update(optimizer)
    return models


def one_graph_twice(**options):
    accelerator, (model,), optimizers, loader = build(**options)
    for x, _ in loader:
        with accelerator.accumulate(model):
            output = model(x)
            accelerator.backward(functional.mse_loss(output, x), retain_graph=True)
            accelerator.backward(output.abs().mean())
            update(*optimizers)
    return (model,)


def models_that_take_turns(**options):
    accelerator, models, optimizers, loader = build(count=2, **options)
    steps = 0
    for x, _ in loader:
        with accelerator.accumulate(*models):
            for number, model in enumerate(models):
                model.requires_grad_(number == steps % 2)
            accelerator.backward(functional.mse_loss(models[1](models[0](x)), x))
            update(optimizers[steps % 2])
        steps += accelerator.sync_gradients
    return models


def zero_grad_first(**options):
    accelerator, (model,), (optimizer,), loader = build(**options)
    next(iter(loader))  # A look at the data uses none of it up.
    for x, _ in loader:
        optimizer.zero_grad()
        accelerator.backward(functional.mse_loss(model(x), x))
        optimizer.step()
    return (model,)


def two_loaders(random=True, **options):
    accelerator, (model,), optimizers, loader = build(random=random, **options)
    other = accelerator.prepare(DataLoader(samples(40, 1), 4, shuffle=random))
    for (x, _), (y, _) in zip(loader, other, strict=False):
        with accelerator.accumulate(model):
            accelerator.backward(functional.mse_loss(model(x), y))
            update(*optimizers)
    return (model,)


def held_out_batch_in_each_turn(random=True, **options):
    accelerator, (model,), (optimizer,), loader = build(random=random, **options)
    steps = torch.optim.lr_scheduler.ExponentialLR(optimizer.optimizer, 0.9)
    chained = torch.optim.lr_scheduler.ChainedScheduler([steps])
    held_out, scheduler = accelerator.prepare(DataLoader(samples(400, 1), 4), chained)
    with torch.no_grad():
        next(batches := iter(held_out))
    for x, _ in loader:
        next(batches)
        with accelerator.accumulate(model):
            accelerator.backward(functional.mse_loss(model(x), x))
            update(optimizer)
            scheduler.step()
    return (model,)


class Stream(IterableDataset):
    def __iter__(self):
        return (samples(38)[at] for at in range(38))


def endless_stream(**options):
    accelerator, (model,), optimizers, loader = build(data=DataLoader(Stream(), 4), **options)

    def cycle():
        while True:
            yield from loader

    steps, batches = 0, cycle()
    while steps < 7:
        x, _ = next(batches)
        with accelerator.accumulate(model):
            accelerator.backward(functional.mse_loss(model(x), x))
            update(*optimizers)
        steps += accelerator.sync_gradients
    return (model,)


HABITS = [
    two_models_one_loss,
    a_backward_for_each_model,
    one_graph_twice,
    models_that_take_turns,
    two_loaders,
    endless_stream,
]


def all_habits(habits, **options):
    return {habit.__name__: nn.ModuleList(habit(**options)) for habit in habits}


def digests():
    return {
        name: ss.digest(each)
        for name, each in all_habits(
            [*HABITS, zero_grad_first, held_out_batch_in_each_turn], micro_batches=4
        ).items()
    }


@pytest.mark.slow
def test_each_habit_has_the_same_weights_on_any_number_of_processes():
    (expected,) = run_on(1, digests)
    assert run_on(3, digests) == [expected] * 3
    assert run_on(4, digests) == [expected] * 4


def plain_weights(**options):
    return {
        name: weights(each)
        for name, each in all_habits(HABITS, random=False, gradient_accumulation_steps=4, **options).items()
    }


@pytest.mark.slow
def test_each_habit_has_the_weights_of_the_stock_accumulation():
    (stock,), (ours, _) = run_on(1, plain_weights, stock=True), run_on(2, plain_weights, micro_batches=4)
    assert {name: far for name in stock if (far := distance(ours[name], stock[name])) > 1e-6} == {}


def scaled(scale, clips_always=False, **options):
    accelerator, (model,), optimizers, loader = build(
        scale=scale, random=False, gradient_accumulation_steps=2, **options
    )
    skips = []
    for x, _ in chain(loader, loader):
        with accelerator.accumulate(model):
            accelerator.backward(functional.mse_loss(model(x), x))
            if accelerator.sync_gradients or clips_always:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            update(*optimizers)
        skips += [accelerator.optimizer_step_was_skipped] * accelerator.sync_gradients
    return weights(model), skips, accelerator.scaler.get_scale()


@pytest.mark.slow
def test_the_scripts_scaler_sees_overflows_and_scaled_gradients():
    (alone,), (together, _) = (run_on(size, scaled, 2.0**20, True, micro_batches=2) for size in (1, 2))
    assert alone == together and 0 < sum(alone[1]) < 10
    (stock,), (ours,) = run_on(1, scaled, 64.0, stock=True), run_on(1, scaled, 64.0)
    assert distance(ours[0], stock[0]) < 1e-4 and ours[1:] == stock[1:]


def gan(**options):
    accelerator, (generator, critic), (for_generator, for_critic), loader = build(
        count=2, random=False, **options
    )
    for x, _ in loader:
        for_critic.zero_grad()
        accelerator.backward(critic(generator(x.flip(1)).detach()).tanh().mean() - critic(x).tanh().mean())
        for_critic.step()
        for_generator.zero_grad()
        accelerator.backward(-critic(generator(x.flip(1))).tanh().mean())
        for_generator.step()
    return weights(generator, critic)


@pytest.mark.slow
def test_a_gan_with_a_process_for_each_micro_batch_is_the_stock_run():
    assert distance(run_on(2, gan, micro_batches=2)[0], run_on(2, gan, stock=True)[0]) < 1e-6


def faulty(fault):
    accelerator, (model,), (optimizer,), loader = build(
        micro_batches=2 if fault == "decay" else 4, random=fault == "buffers"
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for number, (x, index) in enumerate(loader):
        output = model(x)
        if fault == "negatives":
            output = output @ accelerator.gather(output.detach()).T
        if fault == "collective":
            torch.distributed.all_reduce(x)
        if fault == "left out" and 0 in index:
            continue
        if fault == "stray":
            output.sum().backward(retain_graph=True)
        accelerator.backward(output.square().mean())
        if fault == "buffers":
            accelerator.backward(model(x).square().mean())
        if fault != "counting" or number % 8 == 7:
            update(optimizer)
        if fault == "scheduler":
            scheduler.step()
        if fault == "decay":
            model[0].weight.data.mul_(0.99)


FAULTS = {
    "decay": "[parameter-writes] The loop changes parameters",
    "negatives": "[collective] A pass trains on what accelerator.gather gave it",
    "collective": "[collective] A pass calls all_reduce",
    "left out": "has gone past a micro-batch",
    "stray": "another backward than accelerator.backward",
    "buffers": "[alternating-updates] The loop changes buffers",
    "counting": "[own-count] The loop adds up gradients",
    "scheduler": "[own-count] The loop changes the learning rate",
    "gan": "[alternating-updates] The loop runs a model after its optimizer's step",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_would_follow_the_processes_is_refused(fault):
    ss.init().close()
    with pytest.raises((ss.PromiseError, RuntimeError)) as caught, ss.init():
        gan(micro_batches=2) if fault == "gan" else faulty(fault)
    assert FAULTS[fault] in str(caught.value)


def test_a_refusal_reaches_the_process_that_has_only_one_micro_batch():
    assert all(FAULTS["gan"] in each.error for each in outcomes_on(2, gan, micro_batches=3))


def test_a_fresh_run_on_several_processes_needs_its_micro_batches():
    for each in outcomes_on(2, usual_loop, accumulation=3):
        assert "[micro-batches]" in each.error and "Accelerator(..., micro_batches=6)" in each.error


@pytest.mark.parametrize(
    ("options", "variables", "words"),
    [
        ({"deepspeed_plugin": DeepSpeedPlugin.__new__(DeepSpeedPlugin)}, {}, "DeepSpeed"),
        ({}, {"ACCELERATE_USE_FSDP": "true"}, "samestep.shard"),
        ({"mixed_precision": "fp8"}, {}, "bf16"),
    ],
)
def test_a_setting_that_cannot_keep_the_promise_is_refused_at_the_start(
    monkeypatch, options, variables, words
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=words):
        start(**options)


def test_a_resume_keeps_the_micro_batches_and_may_trade_accumulation_for_processes(tmp_path):
    folder = str(tmp_path)
    (expected,) = run_on(1, usual_loop, folder, accumulation=4)
    same = run_on(2, usual_loop, folder, 2, accumulation=4)[0]
    # The short last step weighs as under the stock layout, so only a run without one can change layouts.
    (even,) = run_on(1, usual_loop, f"{folder}/even", accumulation=4, count=80)
    traded = run_on(
        2, usual_loop, f"{folder}/even", 2, accumulation=2, count=80, project_dir=f"{folder}/even"
    )[0]
    assert (same.digest, traded.digest) == (expected.digest, even.digest)
    (late,) = outcomes_on(1, usual_loop, f"{folder}/even", 2, accumulation=2, count=80)
    assert "Pass Accelerator(..., micro_batches=4)" in late.error


def saving(folder, *, dies_in=None, resumes=False, same_folder=False):
    """It saves after each batch, so also in the middle of steps, and its hooks keep one of two models."""
    configuration = ProjectConfiguration(folder, automatic_checkpoint_naming=not same_folder, total_limit=2)
    accelerator, models, optimizers, loader = build(count=2, micro_batches=2, project_config=configuration)
    accelerator.register_for_checkpointing(average := Average(models[0]))
    place, saves = f"{folder}/latest" if same_folder else None, []

    def save_hook(_, states, output):
        torch.save(states.pop(), f"{output}/second.pt")
        saves.append(output)
        if len(saves) == dies_in:
            os.kill(os.getpid(), signal.SIGKILL)

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(
        lambda own, path: own.pop().load_state_dict(torch.load(f"{path}/second.pt"))
    )
    if resumes:
        accelerator.load_state(place)
    for x, _ in loader:
        accelerator.backward(functional.mse_loss(models[1](models[0](x)), x))
        update(*optimizers)
        if accelerator.sync_gradients:
            average.update(models[0])
        accelerator.save_state(place)
    return ss.digest(nn.ModuleList(models)), [each.tolist() for each in average.values]


@pytest.mark.parametrize("same_folder", [False, True])
def test_a_kill_inside_a_save_leaves_the_save_before_it(tmp_path, same_folder):
    (expected,) = run_on(1, saving, str(tmp_path / "unbroken"))
    folder = str(tmp_path / "killed")
    assert outcomes_on(1, saving, folder, dies_in=6, same_folder=same_folder)[0].status == -signal.SIGKILL
    assert run_on(2, saving, folder, resumes=True, same_folder=same_folder) == [expected] * 2
    assert len(os.listdir(f"{folder}/latest/record" if same_folder else f"{folder}/checkpoints")) >= 2
    assert same_folder or len(os.listdir(f"{folder}/checkpoints")) == 2


def test_a_damaged_folder_is_refused_and_inspect_shows_it(tmp_path):
    run_on(1, usual_loop, str(tmp_path))
    path = tmp_path / "checkpoint-30" / "optimizer.bin"
    path.write_bytes(path.read_bytes()[:-1])
    shown = samestep("inspect", tmp_path)
    assert shown.returncode == 1 and shown.stdout.count(" whole") == 29 and " damaged" in shown.stdout
    assert "The record ends at step 29" in shown.stdout
    assert (
        "optimizer.bin does not match its checksum" in outcomes_on(1, usual_loop, str(tmp_path), 30)[0].error
    )


@pytest.mark.slow
def test_folders_go_from_the_stock_accelerator_to_ours_and_back(tmp_path):
    options = {"random": False, "count": 80}
    for name, first, second in [("a", {"stock": True}, {}), ("b", {}, {"stock": True})]:
        (whole,) = run_on(1, usual_loop, str(tmp_path / name), **options, **first)
        (resumed,) = run_on(1, usual_loop, str(tmp_path / name), 3, **options, **second)
        assert distance(whole.weights, resumed.weights) < 1e-6


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_registered_objects_file_cannot_run_code(tmp_path):
    run_on(1, usual_loop, str(tmp_path), stock=True)
    torch.save(
        {"values": Touches(str(tmp_path / "ran"))}, tmp_path / "checkpoint-3" / "custom_checkpoint_0.pkl"
    )
    assert "Weights only load failed" in outcomes_on(1, usual_loop, str(tmp_path), 3)[0].error
    assert not (tmp_path / "ran").exists()


def numbers():
    accelerator = start(micro_batches=8, gradient_accumulation_steps=2)
    count = accelerator.num_processes
    real = (
        count == 2,
        len([None] * accelerator.num_processes),
        list(range(7))[accelerator.process_index :: count],
    )
    return real, (10 * count, 0.5 * accelerator.num_processes, accelerator.num_processes * 3, 10 / count)


def test_num_processes_is_the_real_number_but_sizes_a_run_as_the_stock_layout_would():
    assert run_on(2, numbers)[1] == ((True, 2, [1, 3, 5]), (40, 2.0, 12, 2.5))


def sized_by_processes(deals):
    accelerator = start(micro_batches=4)

    def dealt():
        return 8 // accelerator.num_processes + 0 * accelerator.process_index

    loader = DataLoader(samples(16), dealt() if deals else 8 // accelerator.num_processes)
    _, loader = accelerator.prepare(network(random=False), loader)
    return len(next(iter(loader))[0]), dealt()


def test_a_batch_size_that_is_divided_by_the_processes_does_not_follow_them():
    assert run_on(2, sized_by_processes, False)[0] == (2, 4)
    assert all("[own-count]" in each.error for each in outcomes_on(2, sized_by_processes, True))


def gathering():
    accelerator, (model,), optimizers, loader = build(micro_batches=4)
    rows, means = [], []
    for x, index in loader:
        accelerator.backward(loss := model(x).square().mean())
        update(*optimizers)
        ragged = index[:, None].repeat(1, 1 + int(index[0]) % 5)
        rows += accelerator.gather(accelerator.pad_across_processes(ragged, 1, -1, True)).tolist()
        if accelerator.sync_gradients:
            means.append(accelerator.gather(loss.repeat(4)).mean().item())
    assert all(set(row) <= {-1, row[-1]} for row in rows) and any(-1 in row for row in rows) == (
        accelerator.state.num_processes > 1
    )
    return sorted(row[-1] for row in rows), means


def test_a_step_gathers_ragged_rows_and_a_loss_that_is_gathered_once_is_the_whole_steps():
    (alone,) = run_on(1, gathering)
    assert run_on(2, gathering) == [alone] * 2 and alone[0] == list(range(40))


def evaluating():
    accelerator, _, _, loader = build(micro_batches=2)
    other = pickle.loads(pickle.dumps(accelerator)).prepare(DataLoader(samples(8), 4))
    with torch.no_grad():
        return [
            [accelerator.gather_for_metrics(index).tolist() for _, index in loader if list(other)]
            for _ in range(2)
        ]


def test_evaluations_nest_and_a_shuffled_one_changes_its_order():
    first, second = ([*chain(*each)] for each in run_on(2, evaluating)[1])
    assert first != second and sorted(first) == sorted(second) == list(range(40))


def tracked(folder):
    accelerator = start(log_with="tensorboard", project_dir=folder)
    accelerator.init_trackers("run")
    model, loader = accelerator.prepare(network(random=False), DataLoader(samples(8), 4))
    for number, (x, _) in enumerate(loader):
        accelerator.backward(loss := model(x).square().mean())
        accelerator.log({"loss": accelerator.reduce(loss, "mean").item()}, step=number)
    accelerator.end_training()


@pytest.mark.slow
def test_trackers_take_what_a_gather_gives(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_on(2, tracked, str(tmp_path), env={"SAMESTEP_MICRO_BATCHES": "2"})
    assert len(EventAccumulator(str(tmp_path / "run")).Reload().Scalars("loss")) == 1
