"""`Scaler` in one process: the reference traces, GradScaler's results, and misuse."""

import copy
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import samestep as ss
from samestep.scaler.gradients import _multiply_and_check_apart

CASES = json.loads((Path(__file__).parents[1] / "data/scaler_cases.json").read_text())["cases"]
INF, NAN = float("inf"), float("nan")


def sgd(*parameters):
    return torch.optim.SGD(parameters, lr=1.0)


def ones(dtype=torch.float32, size=3):
    return nn.Parameter(torch.ones(size, dtype=dtype))


def started(*args, **kwargs):
    """For tests that set gradients by hand."""
    scaler = ss.Scaler(*args, **kwargs)
    scaler.scale(torch.ones(()))
    return scaler


def trace(scaler, overflows):
    """The scale after each step. A step must move the weight unless it overflowed."""
    weight, scales = ones(), []
    optimizer = sgd(weight)
    for overflow in overflows:
        before = weight.clone()
        optimizer.zero_grad()
        scaler.scale(weight.sum() * (INF if overflow else 0.25)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.allclose(weight, before - (0 if overflow else 0.25), atol=1e-5)
        scales.append(scaler.get_scale())
    return scales


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_traces_with_a_resume_at_any_step(case):
    overflows = case["overflow"]
    whole = trace(ss.Scaler(**case["settings"]), overflows)
    tolerance = 1e-5 if case["name"] == "fleet_defaults" else 0  # Paddle rounds 0.8 to float32 first.
    assert whole == pytest.approx(case["scale_after"], rel=tolerance, abs=0)
    for cut in range(len(overflows)):
        first, second = ss.Scaler(**case["settings"]), ss.Scaler()
        trace(first, overflows[:cut])
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert trace(second, overflows[cut:]) == whole[cut:]


@given(st.floats(1, 1e6), st.floats(1.1, 4), st.floats(0.2, 0.9), st.integers(1, 4), st.lists(st.booleans()))
def test_follows_grad_scaler_and_trades_state_with_it(scale, growth, backoff, interval, overflows):
    ours, theirs = ss.Scaler(scale, growth, backoff, interval), torch.amp.GradScaler("cpu")
    theirs.load_state_dict(ours.state_dict())
    assert trace(ours, overflows) == trace(theirs, overflows)
    heir = ss.Scaler()
    heir.load_state_dict(theirs.state_dict())
    assert heir.state_dict() == ours.state_dict()


def test_has_every_method_of_grad_scaler():
    assert {name for name in dir(torch.amp.GradScaler) if name[0] != "_"} <= set(dir(ss.Scaler))
    scaler = ss.Scaler(8)
    scaler.set_growth_factor(4.0)
    scaler.set_backoff_factor(0.25)
    scaler.set_growth_interval(1)
    assert (scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()) == (
        4,
        0.25,
        1,
    )
    assert trace(scaler, [False, True]) == [32, 8]
    scaler.update(torch.tensor([2.0]))
    one = torch.ones(())
    assert scaler.scale([one, (one, one)]) == [2, (2, 2)]
    assert pickle.loads(pickle.dumps(scaler)).state_dict() == scaler.state_dict()


def test_fp16_training_has_grad_scalers_bits():
    def train(model, scaler):
        optimizer = torch.optim.AdamW(model.parameters())
        for inputs in torch.randn(12, 4, 8, generator=torch.Generator().manual_seed(0)):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(inputs).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        return ss.digest(model), scaler.get_scale()

    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    digest, scale = train(copy.deepcopy(model), ss.Scaler(2.0**22))
    assert digest != ss.digest(model) and scale < 2.0**22
    assert (digest, scale) == train(model, torch.amp.GradScaler("cpu", 2.0**22))


def test_fixed_scale_floor_and_ceiling():
    assert trace(ss.Scaler(8, growth_interval=1, dynamic=False), [True, False]) == [8, 8]
    bounded = ss.Scaler(8, growth_interval=1, min_scale=3, max_scale=20)
    assert trace(bounded, [False] * 3 + [True] * 4) == [16, 20, 20, 10, 5, 3, 3]
    assert trace(ss.Scaler(), [True] * 200)[-1] == 2.0**-126


def test_disabled_passes_through():
    scaler, weight = ss.Scaler(enabled=False), ones()
    scaler.scale(weight.sum() * INF).backward()
    scaler.step(optimizer := sgd(weight))
    assert weight.isinf().all() and not scaler.overflowed(optimizer)
    scaler.update()
    assert (scaler.get_scale(), scaler.state_dict(), scaler.is_enabled()) == (1, {}, False)


DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


@pytest.mark.parametrize("bad", [None, *range(len(DTYPES))])
def test_every_dtype_in_every_group_with_one_call_each(bad):
    groups = [[ones(dtype) for dtype in DTYPES] for _ in range(2)]
    for weight in groups[0] + groups[1]:
        weight.grad = torch.full_like(weight, 8)
    if bad is not None:
        groups[1][bad].grad[1] = NAN
    scaler, optimizer = started(4), sgd({"params": [*groups[0], ones()]}, {"params": groups[1]})
    with torch.profiler.profile() as profile:
        scaler.step(optimizer)
    assert sum("non_finite_check_and_unscale" in event.name for event in profile.events()) == len(DTYPES)
    assert all((weight == (-1 if bad is None else 1)).all() for weight in groups[0] + groups[1])


@pytest.mark.parametrize("value", [3e38, INF, -INF, NAN])
def test_the_bf16_path_of_accelerators(value):
    gradients = [torch.tensor(values, dtype=torch.bfloat16) for values in ([8.0], [], [value, value])]
    assert bool(_multiply_and_check_apart(gradients, 0.25)) != math.isfinite(value)
    assert gradients[0] == 2


def test_main_grad_is_preferred():
    main, plain = ones(torch.float16), ones()
    main.grad, main.main_grad = torch.full_like(main, INF), torch.full((3,), 8.0)
    plain.grad, plain.main_grad = torch.full((3,), 12.0), None
    scaler, optimizer = started(4), sgd(main, plain)
    scaler.unscale_(optimizer)
    assert not scaler.overflowed(optimizer) and (main.main_grad == 2).all() and (plain.grad == 3).all()


@pytest.mark.parametrize(("scale", "overflows"), [(2.0**10, False), (2.0**15, True)])
def test_sparse_gradients_are_checked_after_their_duplicates_are_summed(scale, overflows):
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1, dtype=torch.float16), freeze=False, sparse=True)
    scaler = ss.Scaler(scale)
    scaler.scale(table(torch.tensor([1, 1, 2])).float().sum()).backward()
    scaler.step(sgd(table.weight))
    assert table.weight.flatten().tolist() == ([0, 0, 0] if overflows else [0, -2, -1])


def test_an_overflow_made_by_unscaling_is_caught():
    weight = ones(torch.float16)
    weight.grad = torch.full_like(weight, 60000)
    started(0.5).step(sgd(weight))
    assert (weight == 1).all()


@pytest.mark.parametrize("bad", [0, 1])
def test_each_optimizer_has_its_own_flag(bad):
    weights, scaler = [ones(), ones()], ss.Scaler(4)
    optimizers = [sgd(weight) for weight in weights]
    scaler.scale(weights[bad].sum() * NAN + weights[1 - bad].sum()).backward()
    for call in (scaler.unscale_, scaler.step):
        for optimizer in optimizers:
            call(optimizer)
    scaler.update()
    assert (weights[bad] == 1).all() and (weights[1 - bad] == 0).all() and scaler.get_scale() == 2


@pytest.mark.parametrize("second_backward", [False, True])
def test_a_parameter_of_two_optimizers_is_unscaled_once(second_backward):
    weight, scaler = ones(), ss.Scaler(4)
    scaler.scale(weight.sum()).backward()
    scaler.step(sgd(weight))
    if second_backward:
        weight.grad = None
        scaler.scale(weight.sum()).backward()
    scaler.step(sgd(weight))
    assert (weight == -1).all()


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (["unscale_", "unscale_"], r"unscale_\(\) has already been called"),
        (["step", "unscale_"], r"step\(\) has already been called"),
        (["step", "step"], r"step\(\) has already been called"),
        (["overflowed"], "belongs after"),
    ],
)
def test_calls_out_of_order_change_nothing(calls, message):
    weight, scaler = ones(), ss.Scaler(4)
    optimizer = sgd(weight)
    scaler.scale(weight.sum()).backward()
    for call in calls[:-1]:
        getattr(scaler, call)(optimizer)
    before = weight.tolist(), weight.grad.tolist()
    with pytest.raises(RuntimeError, match=message):
        getattr(scaler, calls[-1])(optimizer)
    assert (weight.tolist(), weight.grad.tolist()) == before


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: ss.Scaler("cuda"), "takes no device"),
        (lambda: ss.Scaler(0), "scale must be positive"),
        (lambda: ss.Scaler(NAN), "scale must be positive"),
        (lambda: ss.Scaler(1e39), "fit float32"),
        (lambda: ss.Scaler(growth_factor=1), "growth_factor must be finite and above 1"),
        (lambda: ss.Scaler(growth_factor="2"), "growth_factor must be a number"),
        (lambda: ss.Scaler(backoff_factor=0), "backoff_factor must lie between"),
        (lambda: ss.Scaler().set_backoff_factor(1), "backoff_factor must lie between"),
        (lambda: ss.Scaler(growth_interval=0.5), "growth_interval must be a whole number"),
        (lambda: ss.Scaler(backoff_after=0), "backoff_after must be at least 1"),
        (lambda: ss.Scaler(max_scale=1024), "65536, must lie between"),
        (lambda: ss.Scaler(group=[0, 1]), "must be a process group"),
        (lambda: ss.Scaler().scale("loss"), "takes a tensor"),
        (lambda: ss.Scaler().step(sgd(ones())), "No loss has been scaled"),
        (lambda: ss.Scaler().wait_for(None), "async_op=True"),
        (lambda: started().step(nn.Linear(1, 1)), "needs an optimizer, not Linear"),
        (lambda: started().step(sgd(ones()), lambda: 0), "closure"),
        (lambda: started().update(), r"update\(\) has no step"),
        (lambda: started().update(-1.0), "scale must be positive"),
        (lambda: ss.Scaler().load_state_dict({}), "lacks scale"),
        (lambda: ss.Scaler().load_state_dict(ss.Scaler().state_dict() | {"version": 2}), "Upgrade"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        misuse()
