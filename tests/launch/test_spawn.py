"""`spawn`, with real processes. The notebook is a script given to `python -c`, or a real kernel."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import samestep as ss
from support.marks import slow
from support.processes import PATIENCE

CELL = """
import os, time, torch, samestep as ss

WIDTH = 8

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(4, WIDTH), torch.nn.Dropout(0.2), torch.nn.Linear(WIDTH, 1))

data = torch.linspace(-1, 1, 256).view(64, 4)

@ss.register_hook
class FromACell(ss.Hook):
    pass

def train(steps, folder=None, fails=None):
    with ss.init(seed=1, device="cpu") as run:
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        step = ss.Step(model, optimizer, lambda model, x: model(x).square().mean(), scheduler=scheduler)
        loader = ss.Loader(data, batch_size=16, micro_batches=4)
        ss.Trainer(step, loader, hooks=[{"type": "FromACell"}])
        with ss.Checkpoints(folder or f"runs/{run.world_size}", step, loader) as checkpoints:
            for batch in loader.repeat(steps=steps):
                step(batch)
                if batch.step == 2:
                    os.write(1, f"rank {run.rank} trains\\n".encode())
                    if run.rank == fails:
                        raise KeyError("no such label")
                checkpoints.maybe_save()
        return model
"""


def notebook(code, folder):
    command = [sys.executable, "-c", CELL + code]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


FAILING = """
try:
    ss.spawn(train, 6, processes=2, fails=1)
except KeyError as error:
    print(*error.__notes__)
"""


@pytest.mark.parametrize("after_an_error", [False, slow(True)])
def test_it_returns_the_bits_of_one_process(tmp_path, after_an_error):
    code = f"""
alone = train(6)  # So autograd has run here, which a fork would not survive.
{FAILING if after_an_error else ""}
model = ss.spawn(train, 6, processes=2)
assert type(model) is Net and ss.digest(model) == ss.digest(alone)
WIDTH = 3
assert Net()[0].out_features == 3, "the class no longer sees the notebook's variables"
"""
    with notebook(code, tmp_path) as process:
        out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, out + err
    assert out.count("rank 1 trains") == 1 + after_an_error
    assert ("On rank 1:\nTraceback" in out and "no such label" in out) == after_an_error
    assert "2 processes, device cpu" in err


@pytest.mark.slow
def test_an_interrupt_saves_and_ends_the_processes(tmp_path):
    with notebook("ss.spawn(train, 10**9, 'run', processes=2)", tmp_path) as process:
        try:
            assert "trains" in process.stdout.readline()
            children = psutil.Process(process.pid).children()
            sockets = [
                each for one in (psutil.Process(process.pid), *children) for each in one.net_connections()
            ]
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert err.rstrip().endswith("KeyboardInterrupt")
    assert len(children) == 2 and not any(child.is_running() for child in children)
    assert list(tmp_path.glob("run/step-*/manifest.json"))


@pytest.mark.slow
def test_a_second_interrupt_kills_them(tmp_path):
    code = """
def stubborn():
    import signal
    signal.signal(signal.SIGINT, lambda *_: os.write(1, b"ignored\\n"))
    os.write(1, b"ready\\n")
    time.sleep(3600)
ss.spawn(stubborn, processes=1)
"""
    with notebook(code, tmp_path) as process:
        try:
            for line in ("ready\n", "ignored\n"):
                assert process.stdout.readline() == line
                (child,) = psutil.Process(process.pid).children()
                process.send_signal(signal.SIGINT)
            process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert not child.is_running()


@pytest.mark.slow
def test_a_death_is_named_and_the_others_are_ended():
    def die():
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        ss.init(device="cpu")

    before = psutil.Process().children()
    with pytest.raises(ss.JobError, match="Rank 1 was ended by signal 9"):
        ss.spawn(die, processes=2)
    assert psutil.Process().children() == before


@pytest.mark.slow
def test_an_error_that_cannot_be_copied_keeps_its_traceback():
    def fail():
        raise ValueError("with a lock", threading.Lock())

    with pytest.raises(ss.JobError, match=r"(?s)On rank 0.*ValueError.*with a lock"):
        ss.spawn(fail, processes=1)


def test_mistakes_are_refused_before_a_process_starts():
    with pytest.raises(ValueError, match="processes"):
        ss.spawn(print, processes=0)
    with pytest.raises(TypeError, match="Pass train, not train"):
        ss.spawn(None, processes=1)
    with pytest.raises(TypeError, match="inside the function"):
        ss.spawn(print, threading.Lock(), processes=1)


@pytest.mark.slow
def test_in_a_real_kernel(tmp_path):
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell, new_notebook

    cells = [
        CELL,
        "alone = ss.digest(train(8))",
        "ss.spawn(train, 4, 'cut', processes=2)",
        "ss.spawn(train, 8, processes=2, fails=0)",
        "ss.digest(ss.spawn(train, 8, 'cut', processes=3)) == alone",
    ]
    book = new_notebook(cells=list(map(new_code_cell, cells)))
    NotebookClient(book, timeout=int(PATIENCE), allow_errors=True).execute(cwd=tmp_path)
    _, _, first, failed, resumed = (cell.outputs for cell in book.cells)
    assert "rank 1 trains" in "".join(output.get("text", "") for output in first)
    assert failed[-1].ename == "KeyError"
    assert 'raise KeyError("no such label")' in "".join(failed[-1].traceback)
    assert resumed[-1].get("data") == {"text/plain": "True"}, resumed
