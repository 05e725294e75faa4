"""However the loop is left, what is saved resumes to the bits of an unbroken run."""

import signal
import sys
import warnings
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import pytest
from torch.optim.swa_utils import AveragedModel

import samestep as ss
from samestep import hooks
from samestep.errors import CheckpointError
from support.processes import agreed_on, run_on
from support.workloads import build

AT, STEPS = 5, 8


@contextmanager
def on_alarm(handler):
    earlier = signal.signal(signal.SIGALRM, handler)  # pytest-timeout's.
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, earlier)


def ring(checkpoints=None):
    signal.raise_signal(signal.SIGALRM)


def leave(checkpoints=None):
    sys.exit(0)


def train(folder, place=None, act=ring, *, averaged=True, around=nullcontext):
    """Acts at a place in step 5. Saves are due at steps 4 and 8."""
    with ss.init(seed=5, device="cpu"):
        step, loader = build("mlp")
        average = AveragedModel(step.model)

        def reach(here):
            if (here, batch.step) == (place, AT):
                act(checkpoints)

        step.model.register_forward_hook(lambda *_: reach("forward"))
        step.optimizer.register_step_post_hook(lambda *_: reach("update"))
        checkpoints = ss.Checkpoints(folder, step, loader, *[average] * averaged, every=4)
        with checkpoints, around(checkpoints):
            for batch in loader.repeat(steps=STEPS):
                reach("top")
                step(batch)
                reach("between")
                average.update_parameters(step.model)
                checkpoints.maybe_save()
                reach("bottom")
        return checkpoints.resumed_from, ss.digest(step.model), averaged and ss.digest(average)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))[1:]


def forgets_its_arguments(number, frame):
    del number, frame
    sys.exit()


class Timer:
    def __call__(self, number, frame):
        leave()


@pytest.mark.parametrize(
    ("place", "handler"),
    [
        *((place, lambda *_: sys.exit()) for place in ("top", "forward", "update", "between", "bottom")),
        ("bottom", forgets_its_arguments),
        ("bottom", Timer()),
        ("bottom", partial(lambda status, number, frame: sys.exit(status), 0)),
    ],
)
def test_an_exit_from_a_handler_saves_nothing_and_says_so(tmp_path, unbroken, place, handler):
    says_so = pytest.warns(UserWarning, match="signal handler.*signals=.*Step 4 stays")
    with on_alarm(handler), says_so, pytest.raises(SystemExit):
        train(tmp_path, place)
    assert train(tmp_path) == (4, *unbroken)


def ring_everywhere(folder, place):
    with on_alarm(lambda *_: sys.exit()):
        train(folder, place)


def test_an_exit_from_a_handler_on_every_process(tmp_path, unbroken):
    run_on(2, ring_everywhere, tmp_path, "between")
    _, *two = agreed_on(2, train, tmp_path)
    assert tuple(two) == unbroken


@pytest.mark.parametrize(
    ("place", "resumed"), [("top", 5), ("forward", 4), ("update", 4), ("between", 4), ("bottom", 6)]
)
def test_a_plain_exit_saves_at_the_loops_boundary_only(tmp_path, unbroken, place, resumed):
    with warnings.catch_warnings(record=True) as said, pytest.raises(SystemExit):
        warnings.simplefilter("always")
        train(tmp_path, place, leave)
    assert any("is not saved" in str(warning.message) for warning in said) == (resumed == 4)
    assert train(tmp_path) == (resumed, *unbroken)


def test_with_nothing_else_to_save_the_end_of_a_step_is_whole(tmp_path, unbroken):
    with pytest.raises(SystemExit):
        train(tmp_path, "between", leave, averaged=False)
    assert train(tmp_path, averaged=False)[:2] == (6, unbroken[0])


def time_out(*_):
    raise TimeoutError


def finally_(name):
    @contextmanager
    def around(checkpoints):
        try:
            yield
        finally:
            getattr(checkpoints, name)()

    return around


@pytest.mark.parametrize(
    ("place", "around"),
    [
        ("update", lambda _: suppress(TimeoutError)),
        ("between", finally_("close")),
        ("between", finally_("save")),
    ],
)
def test_catching_a_handlers_error_saves_no_half_step_either(tmp_path, unbroken, place, around):
    with on_alarm(time_out), pytest.warns(UserWarning, match="is not saved"), suppress(TimeoutError):
        train(tmp_path, place, around=around)
    assert train(tmp_path) == (4, *unbroken)


def test_a_loop_inside_an_except_block_saves_as_ever(tmp_path, unbroken):
    try:
        with on_alarm(time_out):
            ring()
    except TimeoutError:
        with pytest.raises(SystemExit):
            train(tmp_path, "bottom", leave)
    assert train(tmp_path) == (6, *unbroken)


def test_a_save_from_a_handler_waits_for_the_end_of_the_step(tmp_path, unbroken):
    def act(checkpoints):
        with on_alarm(lambda *_: checkpoints.save()):
            ring()

    train(tmp_path, "between", act)
    (tmp_path / "step-000000008").rename(tmp_path / "away")
    assert train(tmp_path) == (6, *unbroken)


@pytest.mark.parametrize("call", ["save", "maybe_save"])
def test_a_save_inside_a_step_is_refused(tmp_path, call):
    with pytest.raises(CheckpointError, match=rf"{call}\(\) was called inside a step.*step\.update\(\)"):
        train(tmp_path, "forward", lambda checkpoints: getattr(checkpoints, call)())


def test_a_step_that_was_given_up_does_not_stop_saving(tmp_path, run):
    step, loader = build("mlp")
    with ss.Checkpoints(tmp_path, step, loader, every=1) as checkpoints:
        batches = iter(loader)
        with step.model.register_forward_hook(time_out), pytest.raises(TimeoutError):
            step(next(batches))
        checkpoints.maybe_save()
        step(next(batches))
        assert checkpoints.maybe_save()


class Leaves(ss.Hook):
    priority = ss.Priority.HIGHEST
    at = None

    def after_train_iter(self, trainer):
        if trainer.iter == self.at:
            sys.exit(0)


def fit(folder, at=None):
    with ss.init(seed=5, device="cpu"):
        leaves, average = Leaves(), hooks.EMAHook()
        leaves.at = at
        saving = hooks.CheckpointHook(folder, 4, by_epoch=False)
        ss.Trainer(*build("mlp"), hooks=[leaves, average, saving], progress=False).fit(steps=STEPS)
        return [tensor.tolist() for tensor in average.average.values()]


def test_an_exit_from_a_hook_does_not_save_the_other_hooks_a_step_behind(tmp_path):
    with pytest.warns(UserWarning, match=r"trainer\.stop\(\)"), pytest.raises(SystemExit):
        fit(tmp_path / "cut", AT)
    assert fit(tmp_path / "cut") == fit(tmp_path / "unbroken") != []
