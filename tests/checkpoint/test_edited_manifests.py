"""A manifest with a right checksum can name only plain values, its own files and its optimizer's classes."""

import hashlib
import json
import shutil
import struct

import numpy as np
import pytest

import samestep as ss
from support import optimizers as kinds
from support.box import Box
from support.optimizers import Slopes, ones, slope_loss


def train(folder):
    with ss.init(device="cpu"):
        model, loader = Slopes(), ones()
        step = ss.Step(model, kinds.Scattered(model.parameters()), slope_loss)
        with ss.Checkpoints(folder, step, loader, Box(np.ma.array([1, 2**40]))) as checkpoints:
            for batch in loader.repeat(steps=1):
                step(batch)
        return checkpoints.resumed_from


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.fixture
def slot(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run") / "step-000000001"


def edit(slot, old, new):
    text = (slot / "manifest.json").read_text()
    assert old in text
    document = json.loads(text.replace(old, new))
    del document["sha256"]
    checksum = hashlib.sha256(json.dumps(document, separators=(",", ":")).encode()).hexdigest()
    (slot / "manifest.json").write_text(json.dumps(document | {"sha256": checksum}))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"dtype":"<i8"', '"dtype":"O"', "an array of dtype O"),
        ('"dtype":"<i8"', '"dtype":"<i4,O"', "an array of dtype"),
        ('"dtype":"<i8"', '"dtype":[["a","O"]]', "not as samestep writes it"),
        ('"shape":[2]', '"shape":[200]', "not as samestep writes it"),
        ('"$":"masked"', '"$":"eval"', "not as samestep writes it"),
        ('"part-00000.safetensors"', '"../part-00000.safetensors"', "names the file"),
        ('"processes":1', '"processes":0', "not one for each process"),
        ('"step":1,"saved_at"', '"step":"1","saved_at"', "its step is no int"),
        ('"random":', '"other":', "a field is missing"),
        ('"losses":', '"losses":null,"other":', "of the wrong kind"),
        ('"Tally"', '"Sealed"', "Sealed, which the optimizer's code does not make"),
    ],
)
def test_it_is_refused_and_stays(slot, old, new, words):
    shutil.copy(slot / "part-00000.safetensors", slot.parent)
    edit(slot, old, new)
    with pytest.raises(ss.CheckpointError, match=words):
        train(slot.parent)
    assert (slot / "manifest.json").exists()


def test_an_edit_that_is_in_order_resumes(slot):
    edit(slot, '"dtype":"<i8"', '"dtype":"<u8"')
    assert train(slot.parent) == 1


def test_a_tensor_cannot_reach_past_its_place(slot):
    data = (part := slot / "part-00000.safetensors").read_bytes()
    assert data.index(b'"shape":[3]') < struct.unpack("<Q", data[:8])[0]
    part.write_bytes(data.replace(b'"shape":[3]', b'"shape":[9]'))
    edit(slot, hashlib.sha256(data).hexdigest(), hashlib.sha256(part.read_bytes()).hexdigest())
    with pytest.raises(ss.CheckpointError, match="does not fit its place"):
        train(slot.parent)
