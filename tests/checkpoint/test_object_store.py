"""Checkpoints behind a URL, against an S3 server on loopback."""

import pytest
from torch import nn

import samestep as ss
from samestep.checkpoint.convert.export import export
from samestep.checkpoint.save.step_record import read_record
from samestep.checkpoint.store.folder import Folder
from samestep.errors import CheckpointError
from samestep.weights.plain import load_weights
from support.processes import agreed_on
from support.servers import s3  # noqa: F401
from support.workloads import Language, build


def train(url, until):
    with ss.init(seed=5, device="cpu"):
        step, loader = build("language")
        with ss.Checkpoints(url, step, loader, every=2, keep=2) as checkpoints:
            for batch in loader.repeat(steps=until):
                step(batch)
                checkpoints.maybe_save()
        return checkpoints.resumed_from, ss.digest(step.model)


def keys(s3):  # noqa: F811
    return [entry["Key"] for entry in s3.client.list_objects_v2(Bucket=s3.bucket)["Contents"]]


def test_resumes_on_another_size_past_damage_and_an_unfinished_save(s3, tmp_path):  # noqa: F811
    url, (_, unbroken) = f"{s3.url}/run", train(tmp_path, 7)
    agreed_on(2, train, url, 5)
    for key in ("5/part-00001.safetensors", "6/part-00003.safetensors", "6/manifest.json.partial"):
        s3.client.put_object(Bucket=s3.bucket, Key=f"run/step-00000000{key}", Body=b"cut")
    assert agreed_on(1, train, url, 7) == (4, unbroken)
    assert [key for key in keys(s3) if "/step-" in key] == [
        f"run/step-00000000{step}/{name}"
        for step in (6, 7)
        for name in ("manifest.json", "part-00000.safetensors")
    ]
    assert [entry["step"] for entry in read_record(Folder(url))] == [0, 1, 2, 3, 4, 4, 5, 6]

    export(url, f"{s3.url}/model.safetensors", None, None, pytest.fail)
    (model := Language()).load_state_dict(load_weights(f"{s3.url}/model.safetensors"))
    assert ss.digest(model) == unbroken


def test_the_manifest_is_written_last_and_pruning_follows_it(s3, run):  # noqa: F811
    with ss.Checkpoints(f"{s3.url}/run", nn.Linear(1, 1), every=1, keep=1) as checkpoints:
        checkpoints.maybe_save()
        checkpoints.wait()
        requests = []
        events = checkpoints._options.folder._files.s3.meta.events
        events.register("before-send", lambda request, **_: requests.append((request.method, request.url)))
        checkpoints.maybe_save()
        checkpoints.wait()
        changes = [
            f"{method} {url.partition('step-00000000')[2]}"
            for method, url in requests
            if method in ("PUT", "DELETE")
        ]
    order = [
        "PUT 2/part-00000.safetensors",
        "PUT 2/manifest.json",
        "DELETE 1/manifest.json",
        "DELETE 1/part-00000.safetensors",
    ]
    assert [change for change in changes if change in order] == order


def take_over(url):
    with ss.init(device="cpu"):
        ss.Checkpoints(url, nn.Linear(1, 1))


def test_the_earlier_of_two_jobs_stops_before_it_writes(s3, run):  # noqa: F811
    earlier = ss.Checkpoints(f"{s3.url}/run", nn.Linear(1, 1))
    agreed_on(1, take_over, f"{s3.url}/run")
    with pytest.raises(CheckpointError, match=r"Another job .* is using s3://"):
        earlier.close()
    assert not any("/step-" in key for key in keys(s3))


def test_a_missing_bucket_is_an_error_at_once(s3, run):  # noqa: F811
    with pytest.raises(CheckpointError, match=r"Cannot use s3://absent/run: .*bucket"):
        ss.Checkpoints("s3://absent/run", nn.Linear(1, 1))
