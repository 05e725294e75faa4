"""Damage, changes and mistakes: each is named, and no checkpoint is lost."""

import json
import os
import resource
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.checkpoint.store import lease
from samestep.errors import CheckpointError
from support.processes import Job, agreed_on, outcomes_on, run_on
from support.workloads import build, classification_loss, course, mlp, points

PART, MANIFEST = "part-00000.safetensors", "manifest.json"


def train(
    folder,
    until,
    *,
    seed=7,
    threads=1,
    model=mlp,
    length=75,
    optimizer=torch.optim.AdamW,
    loader=(),
    **options,
):
    with ss.init(seed=seed, device="cpu", threads=threads):
        model = model()
        step = ss.Step(model, optimizer(model.parameters()), classification_loss)
        loader = ss.Loader(points(length), **{"batch_size": 16, "micro_batches": 4, **dict(loader)})
        with ss.Checkpoints(folder, step, loader, **{"every": 2, **options}) as checkpoints:
            for batch in loader.repeat(steps=until):
                step(batch)
                checkpoints.maybe_save()
        return checkpoints.resumed_from, ss.digest(model)


def listed(folder):
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in Path(folder).glob("step-*"))


def bytes_in(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("step-*/*")}


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated part": (PART, lambda path: os.truncate(path, 999), "has 999 bytes"),
    "altered tensor": (PART, lambda path: flip(path, -5), "does not match its checksum"),
    "altered header": (PART, lambda path: flip(path, 20), "does not match its checksum"),
    "missing part": (PART, Path.unlink, "is missing"),
    "truncated manifest": (MANIFEST, lambda path: os.truncate(path, 500), "is cut short"),
    "empty manifest": (MANIFEST, lambda path: os.truncate(path, 0), "is cut short"),
    "altered manifest": (
        MANIFEST,
        lambda path: path.write_text(path.read_text().replace('"updates":4', '"updates":3')),
        "does not match its checksum",
    ),
    "missing manifest": (MANIFEST, Path.unlink, "is missing"),
}


@pytest.mark.parametrize(("name", "damage", "said"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_and_the_previous_checkpoint_serves(tmp_path, name, damage, said):
    train(tmp_path / "run", 4)
    damage(tmp_path / "run/step-000000004" / name)
    with pytest.warns(UserWarning, match=f"earlier .*step-000000002, since .*step-000000004/{name} {said}"):
        assert train(tmp_path / "run", 6) == (2, train(tmp_path / "unbroken", 6)[1])
    assert listed(tmp_path / "run") == ["2", "4.1", "6"]


def test_damage_that_one_process_finds_moves_all_back(tmp_path):
    run_on(3, train, tmp_path / "run", 4)
    flip(tmp_path / "run/step-000000004/part-00001.safetensors", -1)
    assert agreed_on(2, train, tmp_path / "run", 6) == (2, train(tmp_path / "unbroken", 6)[1])


def test_a_damaged_checkpoint_does_not_push_out_a_whole_one(tmp_path):
    train(tmp_path, 6)
    flip(tmp_path / "step-000000006" / PART, -1)
    with pytest.warns(UserWarning, match="Resuming from the earlier"):
        train(tmp_path, 5, keep=1)
    assert listed(tmp_path) == ["5", "6"]


def test_with_every_checkpoint_damaged_the_run_does_not_start_again(tmp_path):
    train(tmp_path, 4)
    for part in tmp_path.glob(f"*/{PART}"):
        flip(part, -1)
    before = bytes_in(tmp_path)
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* is whole: .*000004.*000002"):
        train(tmp_path, 6)
    assert bytes_in(tmp_path) == before


def test_a_newer_format_is_refused(tmp_path):
    train(tmp_path, 4)
    path = tmp_path / "step-000000004" / MANIFEST
    path.write_text(json.dumps({"format": "samestep-checkpoint", "version": 2}))
    with pytest.raises(CheckpointError, match=r"format version 2.*up to version 1\. Upgrade"):
        train(tmp_path, 6)


def wider():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 5))


@pytest.mark.parametrize(
    ("change", "said", "name"),
    [
        ({"seed": 8}, "seed was 7 and is now 8", "seed"),
        ({"length": 70}, "dataset length was 75 and is now 70", "dataset length"),
        ({"loader": {"batch_size": 8}}, "batch_size was 16 and is now 8", "batch_size"),
        ({"loader": {"micro_batches": 2}}, "micro_batches was 4 and is now 2", "micro_batches"),
        (
            {"model": wider},
            "2.weight was float32 of shape (4, 32) and is now float32 of shape (5, 32)",
            "model",
        ),
        ({"optimizer": torch.optim.SGD}, "optimizers was AdamW and is now SGD", "optimizers"),
    ],
)
def test_another_run_is_refused_unless_the_change_is_allowed(tmp_path, change, said, name):
    train(tmp_path, 4)
    before = bytes_in(tmp_path)
    with pytest.raises(CheckpointError) as refusal:
        train(tmp_path, 6, **change)
    assert said in str(refusal.value)
    assert f"allow_changes={[name]}" in str(refusal.value)
    assert bytes_in(tmp_path) == before
    assert train(tmp_path, 6, allow_changes=[name], **change)[0] == 4
    assert train(tmp_path, 7, **change)[0] == 6


def test_a_changed_model_keeps_what_still_fits(tmp_path, run):
    old, loader = build("mlp")
    with ss.Checkpoints(tmp_path, old, loader):
        course(old, loader, 2)
    model = wider()
    head = model[2].weight.clone()
    new = ss.Step(model, optimizer := torch.optim.AdamW(model.parameters()), classification_loss,
                  scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))  # fmt: skip
    ss.Checkpoints(tmp_path, new, loader, allow_changes=["model", "schedule"]).close()
    assert torch.equal(model[0].weight, old.model[0].weight)
    assert torch.equal(model[2].weight, head)
    assert list(new.state_dict()["optimizer_state"]) == ["0.bias", "0.weight"]


def test_a_new_object_is_refused_unless_allowed(tmp_path, run):
    step, loader = build("mlp")
    ss.Checkpoints(tmp_path, step, loader).close()
    with pytest.raises(CheckpointError, match="holds Step, Loader, and this run lists Step, Loader, Linear"):
        ss.Checkpoints(tmp_path, step, loader, nn.Linear(1, 1))
    with ss.Checkpoints(tmp_path, loader, nn.Linear(1, 1), step, allow_changes=["objects"]) as checkpoints:
        assert checkpoints.resumed_from == 0


def test_another_thread_count_or_torch_build_warns(tmp_path, monkeypatch):
    train(tmp_path, 2)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.warns(UserWarning, match=r"Bits may differ.*is now 2\.99\.0; threads was 1 and is now 2"):
        train(tmp_path, 2, threads=2)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(False)


def test_resume_false_refuses_a_folder_in_use(tmp_path):
    assert train(tmp_path, 3, resume=False)[0] is None
    with pytest.raises(CheckpointError, match=r"resume=False, but .* already has a checkpoint of step 3"):
        train(tmp_path, 3, resume=False)


def hold(folder):
    with ss.init(device="cpu"):
        step, loader = build("mlp", workers=1)
        with ss.Checkpoints(folder, step, loader):
            step(next(iter(loader)))
            (folder / "ready").touch()
            time.sleep(300)


def test_a_second_job_is_turned_away_until_the_first_dies(tmp_path):
    with Job(1, hold, tmp_path) as first:
        while not (tmp_path / "ready").exists():
            assert first.processes[0].is_alive(), first.output(0)
            time.sleep(0.02)
        with pytest.raises(CheckpointError, match=rf"Another job \(process {first.processes[0].pid} on"):
            train(tmp_path, 2)
    assert train(tmp_path, 2)[0] is None


def test_two_checkpoints_of_one_process_cannot_share_a_folder(tmp_path, run):
    with ss.Checkpoints(tmp_path, nn.Linear(1, 1)), pytest.raises(CheckpointError, match="This script"):
        ss.Checkpoints(tmp_path / ".", nn.Linear(1, 1))


def test_checkpoints_that_gave_way_do_not_pretend_to_save(tmp_path, run):
    earlier, _ = (ss.Checkpoints(tmp_path, nn.Linear(1, 1)) for _ in range(2))
    with pytest.raises(CheckpointError, match="build no other on the same folder"):
        earlier.close()


def run_a_cell(folder, *ends):
    found = []
    with ss.init(device="cpu"):
        for until in ends:
            step, loader = build("mlp")
            checkpoints = ss.Checkpoints(folder, step, loader, every=2)
            for batch in loader.repeat(steps=until):
                step(batch)
                checkpoints.maybe_save()
            found.append(checkpoints.resumed_from)
        return found, ss.digest(step.model)


def test_a_notebooks_cell_that_runs_again_resumes(tmp_path):
    assert agreed_on(2, run_a_cell, tmp_path / "a", 3, 5) == ([None, 2], run_a_cell(tmp_path / "b", 5)[1])


def train_on_local_disks(root):
    pytest.MonkeyPatch().setattr(lease, "PATIENCE", 0.01)
    (disk := root / os.environ["SAMESTEP_HOST"]).mkdir(exist_ok=True)
    os.chdir(disk)
    train("run", 2)


def test_a_folder_that_only_some_hosts_see(tmp_path):
    for outcome in outcomes_on(3, train_on_local_disks, tmp_path, hosts="aab"):
        assert "Not every process sees the same run: rank 2 (on b) cannot read" in outcome.error


def see_the_folder_late(root):
    """As under NFS's cache: host b learns of the folder only after more than one host's patience."""
    pytest.MonkeyPatch().setattr(lease, "PATIENCE", 0.5)
    if os.environ["SAMESTEP_HOST"] == "a":
        return train(root / "run", 2)

    def show():
        while not (root / "run/.samestep-owner").exists():
            time.sleep(0.02)
        time.sleep(1)
        (root / "view").symlink_to(root / "run")

    threading.Thread(target=show, daemon=True).start()
    return train(root / "view", 2)


def test_another_host_gets_time_to_see_the_folder(tmp_path):
    assert agreed_on(2, see_the_folder_late, tmp_path, hosts="ab")[0] is None


def test_pruning_deletes_only_what_was_written(tmp_path):
    folder = tmp_path / "run"
    train(folder, 4)
    (folder / "step-000000002").rename(tmp_path / "archived")
    (folder / "step-000000002").symlink_to(tmp_path / "archived")
    theirs = [
        folder / name
        for name in (
            "notes",
            "step-000000004/notes",
            "step-000000001",
            "step-3/" + PART,
            "step-000000004-best/" + MANIFEST,
        )
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    train(folder, 9, keep=1)
    train(folder, 10, keep=1)
    assert [path.read_text() for path in theirs] == ["mine"] * len(theirs)
    assert os.listdir(folder / "step-000000004") == ["notes"]
    assert sorted(os.listdir(tmp_path / "archived")) == [MANIFEST, PART]
    assert not list(folder.glob("step-00000000[689]"))


def fail_to_write(folder):
    """Rank 1 may write no large file after step 2. Returns the step that raised, and the error."""
    with ss.init(seed=7, device="cpu") as run:
        step, loader = build("mlp")
        try:
            with ss.Checkpoints(folder, step, loader, every=2, keep=1) as checkpoints:
                for batch in loader.repeat(steps=20):
                    if batch.step == 3 and run.rank == 1:
                        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
                    step(batch)
                    checkpoints.maybe_save()
                    checkpoints._saver._writer.join()  # A step that outlasts the write.
        except CheckpointError as error:
            return batch.step, str(error)


def test_a_save_that_fails_on_one_process_raises_on_all_at_the_next_step(tmp_path):
    step, error = agreed_on(2, fail_to_write, tmp_path)
    assert step == 4
    assert "step-000000004 failed: OSError: [Errno 27] File too large" in error
    assert listed(tmp_path) == ["2"]


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("Mounting a small disk needs root.")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_loses_no_checkpoint(small_disk):
    folder, ballast = small_disk / "run", small_disk / "ballast"
    train(folder, 4, keep=1)
    before, space = bytes_in(folder), os.statvfs(small_disk)
    ballast.write_bytes(bytes(space.f_bavail * space.f_frsize - 12288))
    with pytest.raises(CheckpointError, match="No space left on device"):
        train(folder, 9, keep=1)
    assert bytes_in(folder) == before
    ballast.unlink()
    assert train(folder, 9, keep=1) == (4, train(small_disk / "unbroken", 9)[1])


@pytest.mark.parametrize(
    ("options", "kind", "said"),
    [
        ({"every": 0}, ValueError, "every must be at least 1"),
        ({"every": 2.5}, TypeError, "every must be a whole number"),
        ({"keep": 0}, ValueError, "keep must be at least 1"),
        ({"minutes": -1}, ValueError, "minutes must be a positive number"),
        ({"resume": "latest"}, TypeError, "resume must be True or False"),
    ],
)
def test_bad_options(tmp_path, options, kind, said):
    with pytest.raises(kind, match=said):
        train(tmp_path, 1, **options)


def test_bad_arguments(tmp_path, run):
    step, loader = build("mlp")
    with pytest.raises(TypeError, match="takes a folder or URL first"):
        ss.Checkpoints(step, loader)
    with pytest.raises(TypeError, match="cannot save a int"):
        ss.Checkpoints(tmp_path, step, loader, 100)
    with pytest.raises(TypeError, match="nothing to save"):
        ss.Checkpoints(tmp_path)
    with pytest.raises(CheckpointError, match="Cannot use nope://user@run"):
        ss.Checkpoints("nope://user:secret@run", step, loader)
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"Cannot use .*file"):
        ss.Checkpoints(tmp_path / "file", step, loader)
    checkpoints = ss.Checkpoints(tmp_path, step)
    checkpoints.close()
    with pytest.raises(CheckpointError, match="are closed"):
        checkpoints.maybe_save()
