"""The user's optimizer and weights are the truth: each case ends as it does in a plain loop."""

import copy
import itertools
import pickle
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import samestep as ss
from samestep.step.step import parts_of
from support import optimizers as kinds
from support.optimizers import Slopes, ones, quarters, slope_loss, use_small_chunks
from support.processes import agreed_on, errors_on, run_on
from support.warned import promise_warnings, refusal_of

CUT, STEPS = 3, 7
SIZES = (150, 2, 1)  # The first is cut into chunks.


def sgd(parameters):
    return optim.SGD(parameters, lr=0.25, momentum=0.5)


def two_groups(parameters):
    first, *rest = parameters
    return optim.SGD([{"params": rest}, {"params": [first], "lr": 0.0}], lr=0.25, momentum=0.5)


def all_but_the_last(parameters):
    return sgd(list(parameters)[:-1])


def hooked(parameters):
    return add_hooks(sgd(parameters := list(parameters)), parameters)


def add_hooks(optimizer, parameters):
    """They look across the gradients, and edit every weight."""

    def normalise(*_):
        parameters[0].grad.mul_(parameters[2].grad)

    def spread(*_):
        parameters[1].data.add_(parameters[0].data[-1])

    optimizer.register_step_pre_hook(normalise)
    optimizer.register_step_post_hook(spread)
    return optimizer


def at(*steps):
    """An edit for the end of these steps."""
    return lambda edit: lambda step, *arguments: step in steps and edit(*arguments)


@at(1, 4)
def clamp(optimizer, weights):
    for weight in weights:
        weight.data.clamp_(max=0.5)


@at(1, 4)
def replace_data(optimizer, weights):
    for weight in weights:
        weight.data = torch.full_like(weight, 3)


@at(1, 4)
def clear_state(optimizer, weights):
    optimizer.state.clear()


@at(1, 4)
def drop_entries(optimizer, weights):
    del optimizer.state[weights[0]]
    optimizer.state.pop(weights[1])
    optimizer.state[weights[2]] = {}


@at(2, 4)
def edit_entries(optimizer, weights):
    optimizer.state[weights[0]]["momentum_buffer"][60:70] *= 4
    optimizer.state[weights[1]]["momentum_buffer"].zero_()
    optimizer.state[weights[2]]["momentum_buffer"] = torch.ones_like(weights[2])


@at(1, 4)
def edit_every_value(optimizer, weights):
    for state in optimizer.state.values():
        state["momentum_buffer"].neg_()


@at(1, 4)
def swap_groups(optimizer, weights):
    moving, resting = (group["params"] for group in optimizer.param_groups)
    moving[0], resting[0] = resting[0], moving[0]


def remove_and_return(step, optimizer, weights):
    if step in (1, 4):
        optimizer.param_groups[0]["params"] = weights[1:] if step == 1 else weights


@at(1)
def add_a_group(optimizer, weights):
    optimizer.add_param_group({"params": weights[-1:], "lr": 1.0})


def freeze_and_thaw(step, optimizer, weights):
    if step in (1, 4):
        weights[0].requires_grad_(step == 4)


@at(0, 2, 6)
def sync(optimizer, weights):
    optimizer.sync()


def evaluate(step, optimizer, weights):
    optimizer.eval()
    if step < STEPS - 1:
        optimizer.train()


@at(1, 4)
def reload(optimizer, weights):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def nothing(*_):
    pass


CASES = {
    "clamp": (sgd, clamp),
    "replace .data": (sgd, replace_data),
    "clear state": (sgd, clear_state),
    "drop entries": (sgd, drop_entries),
    "edit entries": (sgd, edit_entries),
    "edit every value": (sgd, edit_every_value),
    "move between groups": (two_groups, swap_groups),
    "remove and return": (sgd, remove_and_return),
    "add a group": (all_but_the_last, add_a_group),
    "freeze and thaw": (sgd, freeze_and_thaw),
    "hooks": (hooked, clamp),
    "late hooks": (sgd, at(4)(add_hooks)),
    "subclass, clamp": (kinds.Momentum, clamp),
    "subclass, clear state": (kinds.Momentum, clear_state),
    "subclass, reload": (kinds.Momentum, reload),
    "subclass, remove and return": (kinds.Momentum, remove_and_return),
    "wrapper": (kinds.Wrapper, nothing),
    "lookahead": (kinds.Lookahead, sync),
    "schedule-free": (kinds.ScheduleFree, evaluate),
    "scattered": (kinds.Scattered, nothing),
    "sealed": (kinds.Sealed, nothing),
    "aliasing": (kinds.Aliasing, nothing),
}
DTYPES = (torch.float32, torch.bfloat16)


def plain_loop(name, dtype):
    """In fp32, as master weights are, and then rounded."""
    make, edit = CASES[name]
    model = Slopes(sizes=SIZES)
    optimizer = make(model.parameters())
    for step in range(STEPS):
        model.zero_grad()
        model((torch.arange(64.0) % 7)[4 * step : 4 * step + 4]).backward()
        optimizer.step()
        edit(step, optimizer, list(model.weights))
    return model.to(dtype).values()


def train(folder, *ends, allow=(), **options):
    use_small_chunks()
    found = {}
    with promise_warnings() as told, ss.init(device="cpu", allow=allow):
        for until, (name, (make, edit)), dtype in itertools.product(ends, CASES.items(), DTYPES):
            model, loader = Slopes(dtype, SIZES), quarters()
            step = ss.Step(model, optimizer := make(model.parameters()), slope_loss, **options)
            with ss.Checkpoints(folder / f"{name} {dtype}", step, loader):
                for batch in loader.repeat(steps=until):
                    step(batch)
                    edit(batch.step, optimizer, list(model.weights))
            found[name, dtype] = model.values()
    return found, told


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    return run_on(2, train, tmp_path_factory.mktemp("cut"), CUT, STEPS)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_it_ends_as_a_plain_loop_on_two_processes_and_across_a_resume(resumed, name, dtype):
    assert [(found[name, dtype], told) for found, told in resumed] == [(plain_loop(name, dtype), [])] * 2


@pytest.mark.slow
@pytest.mark.parametrize("legs", [[(1, STEPS)], [(2, CUT), (3, STEPS)], [(3, CUT), (1, STEPS)]], ids=str)
def test_it_ends_so_on_any_processes(tmp_path, legs):
    expected = {case: plain_loop(*case) for case in itertools.product(CASES, DTYPES)}
    assert [agreed_on(size, train, tmp_path, until) for size, until in legs][-1] == (expected, [])


def under_ddp(folder):
    for name in set(CASES) - {"wrapper", "lookahead", "schedule-free", "subclass, clamp", "sealed"}:
        del CASES[name]
    return train(folder, CUT, STEPS, allow=["ddp-partial-batch"], reduction="ddp")[0]


def test_unknown_optimizers_under_ddp(tmp_path):
    for case, values in agreed_on(2, under_ddp, tmp_path).items():
        assert values == plain_loop(*case), case


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [optim.SGD, type("Unknown", (optim.SGD,), {})])
def test_a_clamp_through_data_holds(run, kind, dtype):
    model = Slopes(dtype, [1])
    step = ss.Step(model, kind(model.parameters(), lr=1), slope_loss)
    for batch in ones().repeat(steps=4):
        step(batch)
        if batch.step == 1:
            model.weights[0].data.clamp_(max=0.5)
    assert model.values() == [[2.5]]


@pytest.mark.parametrize("kind", [optim.Adam, type("Unknown", (optim.Adam,), {})])
def test_its_own_state_dict_rounds_nothing_of_half_weights(run, kind):
    def moments(reloads):
        model = Slopes(torch.bfloat16)
        step = ss.Step(model, optimizer := kind(model.parameters()), slope_loss)
        for batch in quarters().repeat(steps=3):
            step(batch)
            if reloads:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return optimizer.state[model.weights[0]]["exp_avg_sq"].tolist()

    assert moments(reloads=True) == moments(reloads=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("make", [sgd, kinds.Momentum, kinds.ScheduleFree])
def test_a_copy_has_the_whole_state_and_is_its_own(run, make, dtype, duplicate):
    model = Slopes(dtype, [2**22 + 1, 2])
    step = ss.Step(model, optimizer := make(model.parameters()), slope_loss)
    first, second = itertools.islice(ones(), 2)
    step(first)
    twin, copied = duplicate((model, optimizer))
    assert {id(key) for key in copied.state} == set(map(id, twin.parameters()))
    step(second)
    ss.Step(twin, copied, slope_loss)(second)
    assert ss.digest(twin) == ss.digest(model)


@pytest.mark.parametrize("make", [kinds.Lookahead, kinds.Scattered, kinds.Wrapper])
@pytest.mark.parametrize("back_to", [0, 2])
def test_going_back_to_an_earlier_state(run, make, back_to):
    model, batches = Slopes(), list(quarters().repeat(steps=6))
    step = ss.Step(model, make(model.parameters()), slope_loss)
    for batch in batches:
        if batch.step == back_to:
            state = copy.deepcopy(step.state_dict())
        step(batch)
    expected = model.values()
    step.load_state_dict(state)
    for batch in batches[back_to:]:
        step(batch)
    assert model.values() == expected


def test_a_parameter_that_moves_to_another_optimizer(run):
    model = Slopes()
    optimizers = [sgd(model.weights[:2]), optim.SGD(model.weights[2:], lr=4)]
    step = ss.Step(model, optimizers, slope_loss)
    for batch in ones().repeat(steps=2):
        step(batch)
        if batch.step == 0:
            optimizers[1].param_groups[0]["params"].append(optimizers[0].param_groups[0]["params"].pop())
    assert model.values()[1:] == [[4.25, 4.25], [8.0]]
    assert list(step.state_dict()["optimizer_state"]) == ["weights.0"]


def recast_and_resize():
    use_small_chunks()
    found = []
    with ss.init(device="cpu"):
        for make in (sgd, kinds.Momentum):
            model = Slopes(torch.bfloat16, SIZES)
            step = ss.Step(model, optimizer := make(model.parameters()), slope_loss)
            optimizer.param_groups[0]["lr"] = 1 + 2**-10
            for batch in ones().repeat(steps=2):
                step(batch)
                if batch.step == 0:
                    model.float()
                    model.weights[2].data = torch.zeros(2)
                    del optimizer.state[model.weights[2]]
            found.append([set(values) for values in model.values()])
    return found


def test_a_parameter_that_gets_another_type_or_shape():
    rate = 1 + 2**-10  # Which bf16 rounds to 1.
    assert agreed_on(2, recast_and_resize) == [[{1 + 1.5 * rate}, {1 + 1.5 * rate}, {rate}]] * 2


class Opaque(kinds.Momentum):
    def step(self, closure=None):
        self.counter = getattr(self, "counter", None) or itertools.count()
        super().step()


class Syncing(kinds.Momentum):
    def step(self, closure=None):
        dist.all_reduce(torch.zeros(1))
        super().step()


class Resetting(kinds.Momentum):
    def undo(self):
        for parameter, state in self.state.items():
            parameter.data.add_(state["momentum_buffer"])


def resize(optimizer, weight):
    weight.data = torch.zeros(200)


def what_cannot_be_right(folder):
    """By the words of each refusal: the refusal, and the steps that were saved."""
    use_small_chunks()
    slips = {
        "holds a count at optimizer.counter": (Opaque, {}, nothing),
        "Syncing calls a torch.distributed collective": (Syncing, {}, nothing),
        "undo() changed weights": (Resetting, {"shard_optimizer": True}, lambda o, _: o.undo()),
        "that another process holds": (sgd, {}, lambda o, w: o.state[w]["momentum_buffer"].sum().item()),
        "A copy of the optimizer holds only": (sgd, {}, lambda optimizer, _: copy.deepcopy(optimizer)),
        "has changed its size": (sgd, {}, resize),
    }

    def train(folder, make, options, slip):
        model, loader = Slopes(sizes=SIZES), ones()
        step = ss.Step(model, optimizer := make(model.parameters()), slope_loss, **options)
        with ss.Checkpoints(folder, step, loader, every=1) as saves:
            for batch in loader.repeat(steps=3):
                step(batch)
                if batch.step == 0:
                    slip(optimizer, model.weights[0])
                saves.maybe_save()

    found = {}
    with ss.init(device="cpu"):
        for number, (words, case) in enumerate(slips.items()):
            refusal = refusal_of(train, folder / str(number), *case)
            found[words] = refusal, len(list(folder.glob(f"{number}/step-*")))
    return found


def test_what_cannot_be_made_right_is_refused_before_it_is_saved(tmp_path):
    for words, (refusal, saves) in agreed_on(2, what_cannot_be_right, tmp_path).items():
        assert words in refusal
        assert saves == 0


def hook_late(ranks):
    """Two Steps share the optimizer, and its hook changes nothing."""
    with ss.init(device="cpu") as run:
        model = Slopes()
        optimizer = sgd(model.parameters())
        steps = [ss.Step(model, optimizer, slope_loss) for _ in range(2)]
        for batch in ones().repeat(steps=3):
            if batch.step == 1 and run.rank in ranks:
                optimizer.register_step_post_hook(nothing)
            for step in steps:
                step(batch)
        return model.values()


def test_a_late_hook_must_come_on_every_process():
    assert agreed_on(2, hook_late, [0, 1]) == hook_late([])
    assert all("a new step hook" in output for output in errors_on(2, hook_late, [0]))


def vouched_for(folder, until):
    found = []
    with promise_warnings() as told, ss.init(device="cpu"):
        for kind, dtype in itertools.product((kinds.Momentum, kinds.Wrapper), DTYPES):
            model, loader = Slopes(dtype), quarters()
            step = ss.Step(model, optimizer := kind(model.parameters()), slope_loss, shard_optimizer=True)
            with ss.Checkpoints(folder / f"{kind.__name__} {dtype}", step, loader):
                for batch in loader.repeat(steps=until):
                    step(batch)
            found.append((model.values(), len(getattr(optimizer, "inner", optimizer).state)))
    return found, told


def test_a_vouched_optimizer_is_sharded_unless_it_wraps_another(tmp_path):
    expected, _ = agreed_on(1, vouched_for, tmp_path / "unbroken", 5)
    run_on(2, vouched_for, tmp_path / "cut", 2)
    found, told = agreed_on(3, vouched_for, tmp_path / "cut", 5)
    assert [values for values, _ in found] == [values for values, _ in expected]
    assert ([entries for _, entries in found], told) == ([1, 1, 3, 3], [])


def kernel_choices():
    """What torch decides by, in each call: the types in the list, and whether all have momentum."""
    seen = set()

    def look(params, d_p_list, momentum_buffer_list, *, foreach, **_):
        if params:
            seen.add((foreach, len({buffer is None for buffer in momentum_buffer_list})))
        momentum_buffer_list[:] = map(torch.zeros_like, params)

    with ss.init(device="cpu"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["torch.optim.sgd"], "sgd", look)
        model = Slopes(sizes=[4, 4, 4, 4])
        model.weights[0] = type("Special", (nn.Parameter,), {})(torch.zeros(4))
        model.weights[3].requires_grad_(False)
        step = ss.Step(model, optimizer := sgd(model.parameters()), slope_loss)
        for batch in ones().repeat(steps=2):
            step(batch)
            model.weights[3].requires_grad_(True)
    return seen, optimizer.param_groups[0]["foreach"]


def test_no_choice_of_kernel_follows_ownership():
    assert agreed_on(2, kernel_choices) == ({(False, 1)}, None)


def test_a_fused_kernel_follows_a_change_of_memory_format(run):
    def weights(formats):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 2, 2)
        step = ss.Step(model, optim.Adam(model.parameters(), fused=True), lambda m, x: (m.weight * x).sum())
        for batch in ss.Loader(torch.arange(24.0).view(2, 3, 2, 2) - 9, batch_size=1, micro_batches=1):
            model.to(memory_format=formats[batch.step])
            step(batch)
        return model.weight.tolist()

    assert weights([torch.contiguous_format, torch.channels_last]) == weights([torch.contiguous_format] * 2)


def test_the_scripts_own_step_is_refused_only_when_asked(run):
    model = Slopes()
    step = ss.Step(model, optimizer := kinds.Lookahead(model.parameters()), slope_loss)
    parts_of(step).optimizers.refuse_own_steps = True
    with pytest.raises(RuntimeError, match=r"Call step.update\(\)"):
        optimizer.step()
    step(next(iter(ones())))
    parts_of(step).optimizers.refuse_own_steps = False
    optimizer.step()
    assert model.values()[2] == [0.25]


RELEASED = Path(__file__).parents[1] / "data/checkpoint-v1-optimizers"


def as_released(folder, until, **options):
    """The updates are too small for bf16 alone, so the masters count."""
    with ss.init(device="cpu"):
        steps, loader = [], quarters()
        for make in (partial(optim.SGD, lr=2**-9, momentum=0.5), kinds.Momentum):
            model = Slopes(torch.bfloat16)
            nn.init.ones_(model.weights[0])
            scheduler = optim.lr_scheduler.StepLR(optimizer := make(model.parameters()), 2, 0.5)
            steps.append(ss.Step(model, optimizer, slope_loss, scheduler=scheduler))
        with ss.Checkpoints(folder, *steps, loader, keep=1, **options) as checkpoints:
            for batch in loader.repeat(steps=until):
                for step in steps:
                    step(batch)
        masters = [step.state_dict()["optimizer_state"]["weights.0"]["master"][0].item() for step in steps]
        return checkpoints.resumed_from, masters


@pytest.mark.filterwarnings("ignore:Bits may differ")
@pytest.mark.parametrize("options", [{}, {"allow_changes": ["schedule"]}])
def test_the_releases_checkpoint_resumes_whole(tmp_path, options):
    """The fixture is the release's `as_released(folder, 3)` on 2 processes. Never write it again."""
    shutil.copytree(RELEASED, tmp_path / "old")
    assert agreed_on(2, as_released, tmp_path / "old", 8, **options) == (3, [1.0302295684814453] * 2)
