"""Plain weight files, against the safetensors library."""

import safetensors.torch
import torch

from samestep.weights.layout import DTYPES, as_bytes
from samestep.weights.plain import load_weights, read_header, save_weights


def described(tensors):
    return {name: (each.dtype, each.shape, as_bytes(each).tolist()) for name, each in tensors.items()}


def test_each_reads_what_the_other_writes_in_every_type(tmp_path):
    data = torch.arange(48, dtype=torch.uint8).view(2, 24) % 2
    tensors = {str(kind): data.view(kind).clone() for kind in DTYPES}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3)}
    save_weights(tensors, tmp_path / "ours", step="3")
    safetensors.torch.save_file(tensors, tmp_path / "theirs", {"step": "3"})
    assert described(safetensors.torch.load_file(tmp_path / "ours")) == described(tensors)
    assert described(load_weights(tmp_path / "theirs")) == described(tensors)
    assert read_header(tmp_path / "theirs") == (set(tensors), {"step": "3"})
