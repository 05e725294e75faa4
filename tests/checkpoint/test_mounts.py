"""Checkpoints and exports on what users really have: a copied folder, an interrupted upload, a mount."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import samestep as ss
from samestep import storage
from samestep.checkpoint.store import lease
from samestep.errors import CheckpointError
from samestep.weights.plain import load_weights, save_weights
from support.processes import Job
from support.servers import s3  # noqa: F401
from support.workloads import build

TRY_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'ab'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def copy_fork_and_stay(root):
    with ss.init(device="cpu"), ss.Checkpoints(root / "run", nn.Linear(1, 1)):
        shutil.copytree(root / "run", root / "backup")
        if os.fork() == 0:
            (root / f"child-{os.getpid()}").touch()
            time.sleep(120)
            os._exit(0)
        time.sleep(120)


def test_the_lock_outlasts_a_copy_of_the_folder_and_not_the_job(tmp_path, run, monkeypatch):
    with Job(1, copy_fork_and_stay, tmp_path) as first:
        while not (found := list(tmp_path.glob("child-*"))):
            assert first.processes[0].is_alive(), first.output(0)
            time.sleep(0.02)
        child = psutil.Process(int(found[0].name.removeprefix("child-")))
        try:
            with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="Another job"):
                patch.setattr(lease, "PATIENCE", 0.1)
                ss.Checkpoints(tmp_path / "run", nn.Linear(1, 1))
            as_released = [sys.executable, "-c", TRY_LOCK, tmp_path / "run/.samestep-lock"]
            assert b"BlockingIOError" in subprocess.run(as_released, capture_output=True).stderr
            first.processes[0].kill()
            ss.Checkpoints(tmp_path / "run", nn.Linear(1, 1)).close()
            assert child.status() != psutil.STATUS_ZOMBIE
        finally:
            child.kill()


@pytest.mark.parametrize("store", ["s3", "memory", "file"])
def test_an_interrupted_export_leaves_the_previous_file(request, tmp_path, monkeypatch, store):
    bucket = request.getfixturevalue("s3") if store == "s3" else None
    url = f"{bucket.url if bucket else f'{store}://{tmp_path}'}/model.safetensors"
    save_weights({"weight": torch.ones(3)}, url)

    # A job in the background starts with SIGINT ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )

    def interrupt(source, target=None, _=None):
        if target is not None:
            target.blocksize = 5 * 2**20  # So that a part has been sent.
            target.write(source.read(6 * 2**20))
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfileobj", interrupt)
        patch.setattr(storage, "sync", interrupt)
        save_weights({"weight": torch.zeros(2**21)}, url)
    gc.collect()
    assert load_weights(url)["weight"].tolist() == [1, 1, 1]
    assert not bucket or "Uploads" not in bucket.client.list_multipart_uploads(Bucket=bucket.bucket)


def test_a_save_leaves_no_earlier_line_of_the_record_in_an_open_file(tmp_path, run):
    """Which gcsfuse would lose with the host."""
    step, loader = build("mlp")
    with ss.Checkpoints(tmp_path, step, loader, every=2) as checkpoints:
        for batch in loader.repeat(steps=3):
            step(batch)
            checkpoints.maybe_save()
            checkpoints.wait()
        still_open = {Path(file.path) for file in psutil.Process().open_files()}
        closed = set(tmp_path.glob("record/*")) - still_open
        assert sum(len(path.read_text().splitlines()) for path in closed) == 2


def test_a_mount_without_rename_is_refused_at_the_start_each_time(tmp_path, run, monkeypatch):
    """As Mountpoint for S3 is by default: files are written once, and never renamed or deleted."""
    plain_open = Path.open

    def refuse(code):
        raise OSError(code, os.strerror(code))

    def open_once(path, mode="r", *arguments, **options):
        if "r" not in mode and path.exists():
            refuse(errno.EPERM)
        return plain_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_once)
    monkeypatch.setattr(Path, "replace", lambda *_: refuse(errno.ENOSYS))
    monkeypatch.setattr(Path, "unlink", lambda *_, **__: refuse(errno.EPERM))
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"cannot rename a file.*Mountpoint.*s3:// URL"):
            ss.Checkpoints(tmp_path, nn.Linear(1, 1))


def test_escape_sequences_in_a_folders_name_are_spelled_out(tmp_path, run):
    place = tmp_path / "\x1b[2J\n"
    with ss.Checkpoints(place, nn.Linear(1, 1), every=1) as checkpoints:
        checkpoints.maybe_save()
        checkpoints.maybe_save()
    for path in place.glob("step-000000002*/part-*"):
        path.unlink()
    with pytest.warns(UserWarning, match=r"\\x1b\[2J\\n") as warned:
        ss.Checkpoints(place, nn.Linear(1, 1)).close()
    with pytest.raises(CheckpointError, match=r"\\x1b\[2J\\n") as caught:
        ss.Checkpoints(place, nn.Linear(1, 1), resume=False)
    assert f"{warned[0].message}{caught.value}".isprintable()
